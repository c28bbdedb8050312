"""Reads the expressions in a loop program's text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    BOOL,
    INDEX,
    SIGNATURES,
    Expr,
    Number,
    Op,
    Reduction,
    Var,
    apply,
    axis,
    below,
    bitcast,
    cast,
    const,
    reduce,
    row,
    row_element,
    running,
    select,
    widening_dot,
)
from lampwork.ir.expr.buffers import Buffer, address_of, load, load_word
from lampwork.ir.expr.printer import COMPARISON, INFIX, Named
from lampwork.ir.expr.reductions import WIDENED
from lampwork.ir.expr.typing_rules import name_of, operand_fault
from lampwork.ir.scanner import Scanner

Thing = TypeVar("Thing")
# A number as written has no dtype until it meets an operand that has one.
Term = Expr | Number

DEEPEST_NESTING = 100
# A sum is brought to its normal form after each term, which takes time for a long one.
_MOST_OPERATORS = 1000
# A size beyond this can come only from squaring a constant again and again.
_MOST_INDEX_BITS = 4096

WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LET_NAME = re.compile(r"\$[0-9]{1,9}(?![0-9])")
_INTEGER = re.compile(r"-?[0-9]{1,300}(?![\w.])")
_REAL = re.compile(r"(?:[0-9]{1,300}(?:\.[0-9]*+)?(?:[eE][-+]?[0-9]{1,4})?|inf|nan)(?![\w.])")
_OPERATOR = re.compile(r"<<|>>|<=|==|//|[-+*/%&|^<]")
_INFIX = {symbol: (op, binding) for op, (symbol, binding) in INFIX.items()}
_TIGHTEST = max(binding for _, binding in INFIX.values())
_TRUTHS = {"true": True, "false": False}
_DTYPES = {name_of(dtype): dtype for dtype in DType if dtype.is_native}
_REDUCTIONS = {str(kind): kind for kind in Reduction}
_FUNCTIONS = {str(op): op for op in (*SIGNATURES, Op.SELECT, Op.BELOW, Op.ELEMENT)}
_COMBINERS = {str(kind.combines): kind.combines for kind in Reduction}


class ExpressionParser(Scanner):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        self.names: dict[str, Named] = {}
        self._lets: dict[str, Expr] = {}
        self._depth = 0

    @contextmanager
    def nested(self) -> Iterator[None]:
        if self._depth >= DEEPEST_NESTING:
            self.fail(f"blocks and brackets may be nested at most {DEEPEST_NESTING} deep")
        self._depth += 1
        yield
        self._depth -= 1

    def next_word(self) -> str:
        found = WORD.match(self.text, self.position)
        return found[0] if found else ""

    def keyword(self, word: str) -> bool:
        return self.next_word() == word and self.accept(word)

    def expect_keyword(self, word: str) -> None:
        if not self.keyword(word):
            self.expected(f"`{word}`")

    def one_of(self, choices: Mapping[str, Thing], what: str) -> Thing:
        if (word := self.next_word()) not in choices:
            self.expected(what)
        self.accept(word)
        return choices[word]

    def listed(self, item: Callable[[], Thing], brackets: str = "()") -> list[Thing]:
        self.expect(brackets[0])
        return self.items(item, brackets[1])

    def integer(self) -> int:
        return int(self.read(_INTEGER, "a whole number"))

    def natural(self) -> int:
        start, number = self.position, self.integer()
        if not 0 <= number <= INDEX.limits[1]:
            self.fail("this number must be from 0 up to 2**63", start)
        return number

    def dtype(self) -> DType:
        return self.one_of(_DTYPES, "a dtype, such as float32")

    def new_name(self) -> str:
        start, name = self.position, self.read(WORD, "a name")
        if name in self.names or name in (*_TRUTHS, "inf", "nan", "axis", "let"):
            self.fail(f"the name `{name}` is taken", start)
        return name

    def named(self, kinds: type[Thing] | tuple[type[Thing], ...], what: str) -> Thing:
        start, name = self.position, self.read(WORD, what)
        if name not in self.names:
            self.fail(f"`{name}` has not been declared", start)
        if not isinstance(thing := self.names[name], kinds):
            self.fail(f"`{name}` is not {what}", start)
        return thing

    def bounds(self) -> tuple[int, int] | None:
        start = self.position
        if not self.keyword("in"):
            return None
        ends = self.listed(self.integer, "[]")
        if len(ends) != 2 or ends[0] > ends[1]:
            self.fail("bounds are [least, greatest]", start)
        return ends[0], ends[1]

    def axis(self) -> Var:
        """`i < n`. An axis that is declared again must have the same extent."""
        start, known = self.position, self.names.get(self.next_word())
        name = self.read(WORD, "an axis") if isinstance(known, Var) else self.new_name()
        self.expect("<")
        variable = axis(self.index(), name)
        if variable.extent.is_const and variable.extent.low < 0:
            self.fail("an extent cannot be negative", start)
        variable.low, variable.high = self.bounds() or (variable.low, variable.high)
        if not isinstance(known, Var):
            self.names[name] = known = variable
        elif (known.extent, known.low, known.high) != (
            variable.extent,
            variable.low,
            variable.high,
        ):
            self.fail(f"`{name}` was declared with another extent", start)
        return known

    def declarations(self) -> None:
        """Any `axis` and `let` lines."""
        while self.next_word() in ("axis", "let"):
            if self.keyword("axis"):
                self.axis()
            else:
                self.accept("let")
                name = self.read(_LET_NAME, "a name such as $1")
                self.expect("=")
                self._lets[name] = self.expression()

    def expression(self, dtype: DType | None = None) -> Expr:
        """A number alone takes `dtype`."""
        start = self.position
        return self._typed(self._term(), dtype, start)

    def index(self) -> Expr:
        start, x = self.position, self.expression(INDEX)
        if x.dtype is not INDEX:
            self.fail(f"expected an index, found {name_of(x.dtype)}", start)
        return x

    def _typed(self, x: Term, dtype: DType | None, start: int) -> Expr:
        if isinstance(x, Expr):
            return x
        if isinstance(x, bool):
            return const(x, BOOL)
        if isinstance(x, float) and not (dtype or INDEX).is_floating:
            self.fail(f"{x} needs a dtype here: write float32({x})", start)
        return const(x, INDEX if dtype is None or dtype is BOOL else dtype)

    def _term(self, loosest: int = COMPARISON) -> Term:
        """Operands with operators between them that bind at least this tightly."""
        with self.nested():
            left = self._prefixed()
        for _ in range(_MOST_OPERATORS):
            start, symbol = self.position, _OPERATOR.match(self.text, self.position)
            if symbol is None or _INFIX[symbol[0]][1] < loosest:
                return left
            op, binding = _INFIX[self.read(_OPERATOR, "an operator")]
            with self.nested():
                left = self._operation(op, [left, self._term(binding + 1)], start)
        self.fail(f"an expression may have at most {_MOST_OPERATORS} operators in a row")

    def _prefixed(self) -> Term:
        start = self.position
        if self.accept("~"):
            return self._operation(Op.NOT, [self._term(_TIGHTEST + 1)], start)
        if not self.accept("-"):
            return self._atom()
        x = self._term(_TIGHTEST + 1)
        if isinstance(x, Expr) and not x.dtype.is_floating:
            return self._operation(Op.SUB, [0, x], start)
        return self._operation(Op.NEG, [x], start) if isinstance(x, Expr | bool) else -x

    def _atom(self) -> Term:
        start = self.position
        if self.accept("("):
            inner = self._term()
            self.expect(")")
            return inner
        if number := self.match(_REAL):
            return int(number[0]) if number[0].isdigit() else float(number[0])
        if let := self.match(_LET_NAME):
            if let[0] not in self._lets:
                self.fail(f"`{let[0]}` has no `let`", start)
            return self._lets[let[0]]
        if (word := self.next_word()) in _TRUTHS:
            return self.one_of(_TRUTHS, "true or false")
        if word and self.text.startswith("(", start + len(word)):
            self.accept(f"{word}(")
            return self._call(word, start)
        if word and self.text.startswith("[", start + len(word)):
            return self._load()
        return self.named(Var, "a value")

    def _load(self) -> Expr:
        buffer = self.named(Buffer, "a buffer")
        self.expect("[")
        address = self.index()
        if self.keyword("after"):
            return load(buffer, address, *self.items(lambda: self.named(Var, "an axis"), "]"))
        self.expect("]")
        return load(buffer, address)

    def _call(self, name: str, start: int) -> Expr:
        """What follows `name(`."""
        # `min(k: ...)` is a reduction, and `min(a, b)` is not.
        if name == "row" or (name in _REDUCTIONS and (name not in _FUNCTIONS or self._binds())):
            return self._binder(name, start)
        if name in _FUNCTIONS:
            return self._operation(_FUNCTIONS[name], self.items(self._term, ")"), start)
        if name == "address":
            x: Expr = address_of(self.named(Buffer, "a buffer"))
            self.expect(")")
            return x
        if name == "word":
            buffer = self.named(Buffer, "a buffer")
            self.expect(",")
            x = load_word(buffer, self.index())
            self.expect(")")
            return x
        if name in _DTYPES:
            operands = [self._typed(x, _DTYPES[name], start) for x in self.items(self._term, ")")]
            return cast(self._checked(Op.CAST, operands, start)[0], _DTYPES[name])
        if name == "running":
            combines = self.one_of(_COMBINERS, "add, mul, min or max")
            value, along = self._rest(Op.RUNNING, start)
            return running(combines, value, along)
        if name == "bitcast":
            dtype = self.dtype()
            return bitcast(self._rest(Op.BITCAST, start)[0], dtype)
        if name == "widening_dot":
            narrow = self.one_of(
                {name_of(dtype): dtype for dtype in WIDENED}, "bfloat16, int8 or uint8"
            )
            a, b = self._rest(Op.WIDENING_DOT, start)
            return widening_dot(narrow, a, b)
        self.fail(f"there is no operation `{name}`", start)

    def _binds(self) -> bool:
        """Whether a colon comes before the bracket that is open is closed."""
        depth = 0
        for mark in _MARKS.finditer(self.text, self.position):
            depth += {"(": 1, ")": -1}.get(mark[0], 0)
            if depth < 0 or (mark[0] == ":" and depth == 0):
                return depth == 0
        return False

    def _rest(self, op: Op, start: int) -> Sequence[Expr]:
        self.expect(",")
        return self._checked(op, self.items(self.expression, ")"), start)

    def _binder(self, name: str, start: int) -> Expr:
        def loop() -> tuple[Var, Expr]:
            variable = self.named(Var, "an axis")
            return variable, self.index() if self.accept("<") else variable.extent

        loops, body = self.items(loop, ":"), self.expression()
        axes, extents = [variable for variable, _ in loops], [extent for _, extent in loops]
        self._checked(Op.ROW if name == "row" else Op.REDUCE, [body, *extents], start)
        if name == "row":
            self.expect(",")
            x: Expr = row(body, axes[0], extents[0], self.natural())
        else:
            x = reduce(_REDUCTIONS[name], body, axes, extents)
        self.expect(")")
        return x

    def _checked(self, op: Op, operands: Sequence[Expr], start: int) -> Sequence[Expr]:
        if fault := operand_fault(op, operands):
            self.fail(fault, start)
        return operands

    def _operation(self, op: Op, terms: Sequence[Term], start: int) -> Expr:
        peers = terms[1:] if op in (Op.SELECT, Op.ELEMENT) else terms
        dtype = next((x.dtype for x in peers if isinstance(x, Expr)), None)
        args = self._checked(op, [self._typed(x, dtype, start) for x in terms], start)
        build = _CONSTRUCTORS.get(op)
        x = build(*args) if build else apply(op, *args)
        if max(-x.low, x.high).bit_length() > _MOST_INDEX_BITS:
            self.fail(f"an index may have at most {_MOST_INDEX_BITS} bits", start)
        return x


_MARKS = re.compile(r"#[^\n]*|[():]")
_CONSTRUCTORS: dict[Op, Callable[..., Expr]] = {
    Op.SELECT: select,
    Op.BELOW: below,
    Op.ELEMENT: row_element,
}
