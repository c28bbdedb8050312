"""Expressions as text. The text depends on the names in an expression, and not on the order in
which its parts were made, so printing what has been parsed gives the same text again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from hashlib import blake2b
from typing import NamedTuple, Protocol

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    BOOL,
    INDEX,
    SIGNATURES,
    ZERO,
    Binder,
    Const,
    Expr,
    Monomial,
    Op,
    Polynomial,
    Reduce,
    Row,
    Running,
    Var,
    WideningDot,
    axis,
    post_order,
)
from lampwork.ir.expr.buffers import Access, Buffer, Load, Origin
from lampwork.ir.expr.typing_rules import name_of

# Each operator, and how tightly it binds. The order is Python's.
INFIX = {
    Op.LT: ("<", 1), Op.LE: ("<=", 1), Op.EQ: ("==", 1), Op.OR: ("|", 2), Op.XOR: ("^", 3),
    Op.AND: ("&", 4), Op.SHL: ("<<", 5), Op.SHR: (">>", 5), Op.ADD: ("+", 6), Op.SUB: ("-", 6),
    Op.MUL: ("*", 7), Op.DIV: ("/", 7), Op.FLOORDIV: ("//", 7), Op.MOD: ("%", 7),
}  # fmt: skip
COMPARISON, _SUM, _PRODUCT, _PREFIX, _ATOM = 1, 6, 7, 8, 9
# A longer part of an expression gets a line of its own.
_LONGEST_INLINE = 60
_STEMS = {
    Origin.ARGUMENT: "arg",
    Origin.CONSTANT: "weight",
    Origin.TEMPORARY: "t",
    Origin.REFERENCE: "ref",
}


class Named(Protocol):
    """A variable, a buffer, or a list of the loop program."""

    @property
    def name(self) -> str: ...


class _Text(NamedTuple):
    text: str
    binding: int = _ATOM

    def at_least(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


class ExpressionPrinter:
    """`lines` collects the `let` and `axis` lines that must come before what has been printed."""

    def __init__(self) -> None:
        self.names: dict[Named, str] = {}
        self.axes: set[Var] = set()  # Those that have been declared.
        self.lines: list[str] = []
        self._taken: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._keys: dict[Expr, str] = {}
        self._texts: dict[Expr, _Text] = {}
        self._lets = 0

    def start_statement(self) -> None:
        """Each statement has its own `let` lines, so that it can be read alone."""
        self._texts, self._lets = {}, 0

    def take_lines(self) -> list[str]:
        lines, self.lines = self.lines, []
        return lines

    def name(self, thing: Named) -> str:
        if thing not in self.names:
            name = thing.name
            stem = name or (_STEMS[thing.origin] if isinstance(thing, Buffer) else "list")
            while not name or name in self._taken:
                name = f"{stem}{self._counts[stem] + bool(thing.name)}"
                self._counts[stem] += 1
            self.names[thing] = name
            self._taken.add(name)
        return self.names[thing]

    def range_of(self, variable: Var, undeclared: Collection[Var] = ()) -> str:
        """`i < n`, which declares an axis. No `let` can come before the `undeclared` ones."""
        self.axes.add(variable)
        text = f"{self.name(variable)} < {self._text(variable.extent, undeclared).at_least(_SUM)}"
        usual = axis(variable.extent)
        is_usual = (variable.low, variable.high) == (usual.low, usual.high)
        return text if is_usual else f"{text} in [{variable.low}, {variable.high}]"

    def expression(self, x: Expr) -> str:
        return self._text(x).text

    def declared(self, variable: Var) -> str:
        """The name of an axis that no loop header declares."""
        if variable not in self.axes:
            declaration = f"axis {self.range_of(variable)}"
            self.lines.append(declaration)
        return self.name(variable)

    def _text(self, root: Expr, undeclared: Collection[Var] = ()) -> _Text:
        texts = self._texts
        for x in post_order([root], lambda x: () if x in self._keys else x.args):
            if x not in self._keys:
                self._keys[x] = self._key(x)
        for x in post_order([root], lambda x: () if x in texts else self._operands(x)):
            if x not in texts:
                for arg in self._operands(x):
                    if len(texts[arg].text) > _LONGEST_INLINE and arg.free.isdisjoint(undeclared):
                        self._lets += 1
                        self.lines.append(f"let ${self._lets} = {texts[arg].text}")
                        texts[arg] = _Text(f"${self._lets}")
                texts[x] = self._node(x)
        return texts[root]

    def _key(self, x: Expr) -> str:
        """What to sort by. Variables come first, and constants last."""
        if isinstance(x, Var):
            return f"0{self.name(x)}"
        own: list[object] = [x.op, x.dtype, *(self._keys[arg] for arg in self._operands(x))]
        if isinstance(x, Polynomial):
            own += [([self._keys[a] for a in atoms], n) for atoms, n in self._summands(x)]
        elif isinstance(x, Access):
            own.append(self.name(x.buffer))
        elif isinstance(x, Binder):
            own += [*map(self.name, x.axes), *x.payload[1:]]
        else:
            own += x.payload
        return f"{1 + x.is_const}{blake2b(repr(own).encode(), digest_size=8).hexdigest()}"

    def _operands(self, x: Expr) -> Sequence[Expr]:
        is_unordered = x.op is Op.POLYNOMIAL or (x.op is Op.EQ and x.args[0].dtype is INDEX)
        return sorted(x.args, key=self._keys.__getitem__) if is_unordered else x.args

    def _summands(self, x: Polynomial) -> list[tuple[Monomial, int]]:
        """The largest steps first, and the constant last."""
        key = self._keys.__getitem__
        summands = [(tuple(sorted(atoms, key=key)), n) for atoms, n in x.summands]
        return sorted(summands, key=lambda s: (-len(s[0]), -abs(s[1]), [*map(key, s[0])]))

    def _node(self, x: Expr) -> _Text:
        if isinstance(x, Const):
            return _typed_constant(x)
        if isinstance(x, Var):
            return _Text(self.name(x) if x.extent is ZERO else self.declared(x))
        if isinstance(x, Polynomial):
            return self._polynomial(x)
        args = self._arguments(x)
        if x.op in INFIX:
            symbol, binding = INFIX[x.op]
            # Few remember how the operations on bits bind, so those get brackets.
            left = binding if binding >= _SUM or x.args[0].op is x.op else _SUM
            left, right = max(left, COMPARISON + 1), max(binding + 1, _SUM)
            return _Text(f"{args[0].at_least(left)} {symbol} {args[1].at_least(right)}", binding)
        if x.op is Op.NOT or (x.op is Op.NEG and x.dtype.is_floating):
            return _Text(f"{'~' if x.op is Op.NOT else '-'}{args[0].at_least(_ATOM)}", _PREFIX)
        return _Text(self._call(x, args))

    def _arguments(self, x: Expr) -> list[_Text]:
        """A constant needs no dtype beside an operand that shows it."""
        operands = self._operands(x)
        peers = operands[1:] if x.op is Op.SELECT else operands if x.op in SIGNATURES else ()
        is_shown = not all(peer.is_const for peer in peers)
        return [
            _number(arg) if is_shown and isinstance(arg, Const) else self._texts[arg]
            for arg in operands
        ]

    def _call(self, x: Expr, args: Sequence[_Text]) -> str:
        listed = ", ".join(arg.text for arg in args)
        match x:
            case Load() if x.is_word:
                return f"word({self.name(x.buffer)}, {args[0].text})"
            case Load():
                after = f" after {', '.join(arg.text for arg in args[1:])}" if x.after else ""
                return f"{self.name(x.buffer)}[{args[0].text}{after}]"
            case Access():
                return f"address({self.name(x.buffer)})"
            case Binder():
                loops = ", ".join(
                    self.declared(a) + ("" if extent is a.extent else f" < {text.at_least(_SUM)}")
                    for a, extent, text in zip(x.axes, x.extents, args[1:], strict=True)
                )
                kind = x.kind if isinstance(x, Reduce) else x.op
                room = f", {x.capacity}" if isinstance(x, Row) else ""
                return f"{kind}({loops}: {args[0].text}{room})"
            case Running():
                return f"running({x.combines}, {listed})"
            case WideningDot():
                return f"widening_dot({name_of(x.narrow)}, {listed})"
        if x.op is Op.BITCAST:
            return f"bitcast({name_of(x.dtype)}, {listed})"
        return f"{name_of(x.dtype) if x.op is Op.CAST else x.op}({listed})"

    def _polynomial(self, x: Polynomial) -> _Text:
        text = ""
        for atoms, scale in self._summands(x):
            factors = [self._texts[atom].at_least(_ATOM) for atom in atoms]
            if abs(scale) != 1 or not factors:
                factors.insert(0, str(abs(scale)))
            if text:
                text += " - " if scale < 0 else " + "
            elif scale < 0:
                text = "-"
            text += "*".join(factors)
        return _Text(text, _SUM if len(x.summands) > 1 else _PRODUCT)


def number_text(value: float, dtype: DType) -> str:
    """The fewest digits that give the same number back."""
    if dtype is BOOL:
        return "true" if value else "false"
    return str(dtype.numpy.type(value)) if dtype.is_floating else str(int(value))


def _number(x: Const) -> _Text:
    text = number_text(x.value, x.dtype)
    return _Text(text, _PREFIX if text[0] == "-" else _ATOM)


def _typed_constant(x: Const) -> _Text:
    is_plain = x.dtype in (INDEX, BOOL)
    return _number(x) if is_plain else _Text(f"{name_of(x.dtype)}({_number(x).text})")


def print_expr(x: Expr) -> str:
    printer = ExpressionPrinter()
    text = printer.expression(x)
    return f"{text} where {'; '.join(printer.lines)}" if printer.lines else text
