"""The loop program as text, for `explain` and for debugging."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from lampwork.ir.expr import Binder, Const, Expr, Op, Polynomial, Reduce, Var, post_order
from lampwork.ir.loops.buffers import Access, Buffer, Load
from lampwork.ir.loops.program import (
    Assign,
    Call,
    Define,
    Exit,
    If,
    Kernel,
    ListEdit,
    ListRead,
    ListRef,
    ListResult,
    Place,
    Release,
    Sort,
    Statement,
    TensorResult,
    Update,
    While,
)

_INFIX = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.FLOORDIV: "//", Op.MOD: "%", Op.AND: "&",
    Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>", Op.LT: "<", Op.LE: "<=", Op.EQ: "==",
}  # fmt: skip
_LONGEST_INLINE = 60


class _Printer:
    def __init__(self) -> None:
        self.names: dict[object, str] = {}
        self.counts: Counter[str] = Counter()

    def name(self, thing: object) -> str:
        if thing not in self.names:
            stem = "list" if isinstance(thing, ListRef) else "v"
            if isinstance(thing, Buffer):
                stem = thing.origin.name.lower()
            elif isinstance(thing, Var):
                stem = thing.name
            self.names[thing] = f"{stem}{self.counts[stem]}"
            self.counts[stem] += 1
        return self.names[thing]

    def expressions(self, roots: Iterable[Expr]) -> tuple[list[str], list[str]]:
        """Lines that name each long subexpression, and the text of each root."""
        roots, lines = list(roots), []
        text: dict[Expr, str] = {}
        for x in post_order(roots):
            text[x] = self.one(x, [text[arg] for arg in x.args])
            if len(text[x]) > _LONGEST_INLINE and x not in roots:
                lines.append(f"{self.name(x)} = {text[x]}")
                text[x] = self.name(x)
        return lines, [text[root] for root in roots]

    def inline(self, x: Expr) -> str:
        lines, (text,) = self.expressions([x])
        return f"{text} where {'; '.join(lines)}" if lines else text

    def one(self, x: Expr, args: list[str]) -> str:
        match x:
            case Const():
                return f"{x.value:.8g}" if isinstance(x.value, float) else str(x.value)
            case Var():
                return self.name(x)
            case Polynomial():
                atoms = dict(zip(x.args, args, strict=True))
                terms = [
                    "*".join([str(k)] * (k != 1 or not monomial) + [atoms[a] for a in monomial])
                    for monomial, k in x.summands
                ]
                return f"({' + '.join(terms)})"
            case Load():
                return f"{self.name(x.buffer)}[{args[0]}]"
            case Access():
                return f"&{self.name(x.buffer)}"
            case Binder():
                loops = zip(x.axes, args[1:], strict=True)
                ranges = ", ".join(f"{self.name(k)} < {extent}" for k, extent in loops)
                return f"{x.kind if isinstance(x, Reduce) else x.op}({ranges}: {args[0]})"
            case Expr(op=Op.CAST):
                return f"{x.dtype.name.lower()}({args[0]})"
        if x.op in _INFIX:
            return f"({args[0]} {_INFIX[x.op]} {args[1]})"
        return f"{x.op}({', '.join(args)})"

    def word(self, word: object) -> str:
        match word:
            case Expr():
                return self.inline(word)
            case Place():
                return f"{self.name(word.buffer)} + {self.inline(word.offset)}"
            case TensorResult():
                return f"{self.word(word.place)} as [{self.words(word.shape)}]"
            case ListResult():
                return self.name(word.items)
        return self.name(word)

    def words(self, words: Iterable[object]) -> str:
        return ", ".join(map(self.word, words))

    def loops(self, axes: Iterable[Var]) -> str:
        return ", ".join(f"{self.name(a)} < {self.inline(a.extent)}" for a in axes) or "one point"

    def block(self, block: list[Statement]) -> Iterator[str]:
        for statement in block:
            yield from (f"  {line}" for line in self.statement(statement))

    def statement(self, s: Statement) -> Iterator[str]:
        match s:
            case Kernel():
                notes = [f"{lanes} lanes of {self.name(a)}" for a, lanes in s.lanes.items()]
                notes += [f"threads share {self.words(s.axes[: s.parallel])}"] * bool(s.parallel)
                yield f"for {self.loops(s.axes)}:" + (f"  # {', '.join(notes)}" if notes else "")
                lines, roots = self.expressions(s.roots())
                yield from (f"  {line}" for line in lines)
                for n, store in enumerate(s.stores):
                    yield f"  {self.name(store.buffer)}[{roots[2 * n]}] = {roots[2 * n + 1]}"
            case Define():
                yield f"{self.name(s.buffer)} = {s.buffer.dtype}[{self.words(s.buffer.shape)}]"
                yield from (f"  for {self.loops(p.axes)}: {self.inline(p.body)}" for p in s.pieces)
            case Update():
                target = f"{self.name(s.buffer)}[{self.inline(s.address)}]"
                yield f"for {self.loops(s.axes)}: {target} = {self.inline(s.value)}"
            case Sort():
                yield f"{self.name(s.order)} = order of {self.name(s.keys)}"
            case Assign() if s.targets:
                yield f"{self.words(s.targets)} = {self.words(s.words)}"
            case If():
                yield f"if {self.inline(s.condition)}:"
                yield from self.block(s.then)
                yield from ["else:", *self.block(s.otherwise)] if s.otherwise else ()
            case While():
                yield f"while {self.inline(s.condition)}:"
                yield from self.block(s.body)
            case ListEdit():
                yield f"{self.name(s.items)}.{s.action}({self.words([s.index, *s.words])})"
            case ListRead():
                part = "length" if s.index is None else f"at({self.inline(s.index)})"
                yield f"{self.words(s.targets)} = {self.name(s.items)}.{part}"
            case Exit():
                yield f"exit {s.code}: {self.words(s.results)}"
            case Call():
                yield f"{self.words(s.targets)} = host call {s.code}({self.words(s.operands)})"
            case Release():
                yield f"release {self.name(s.held)}"


def print_expr(x: Expr) -> str:
    return _Printer().inline(x)


def print_block(block: list[Statement]) -> str:
    printer = _Printer()
    return "\n".join(line for statement in block for line in printer.statement(statement))
