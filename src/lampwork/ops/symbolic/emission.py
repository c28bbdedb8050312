"""The program that operator definitions are writing, and what they may assume about it.

A definition is ordinary Python run on symbols. When it branches on one, the answer is proved, or
taken from the call being compiled and recorded as a guard; failing both, it is not native.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from lampwork.errors import NotNative, Source
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    BOOL,
    FALSE,
    INDEX,
    TRUE,
    Const,
    Expr,
    Number,
    Op,
    Operand,
    Var,
    as_expr,
    const,
)
from lampwork.ir.hints import exact_hint, is_guardable

# A warm start uses symbols but writes no statement, and importing those takes a tenth of its time.
if TYPE_CHECKING:
    from lampwork.ir.expr.buffers import Buffer
    from lampwork.ir.loops.program import Exit, Program, Statement
    from lampwork.ops.symbolic.host_objects import HostObject

# Dims, ranks and lengths up to this are few enough for each to have its own code.
FEW = 4


@dataclass(frozen=True, eq=False, slots=True)
class Text:
    """A `str.format` template whose arguments may hold run-time numbers."""

    template: str
    arguments: tuple[Any, ...] = ()


class Failure(Exception):
    """The program is sure to raise `error` if it gets here."""

    def __init__(self, error: type[BaseException], text: Text) -> None:
        super().__init__(text.template)
        self.error, self.text = error, text

    @property
    def maker(self) -> object:
        """The program's function that gives the error or its message, where native code cannot."""
        first = self.text.arguments[0] if self.text.arguments else None
        return first if getattr(first, "how", "") in ("partial", "handled") else None


class NeedsConstant(NotNative):
    """Something that shapes the code depends on a number only known at run time."""


class Host(Protocol):
    """What a trace needs from whoever drives it."""

    def default_dtype(self) -> DType: ...

    def may_fix(self, symbol: Var) -> bool: ...

    def has_torch(self) -> bool: ...

    def encoding(self, weight: Buffer) -> tuple[str, int, dict[str, Any]] | None:
        """Of a constant at lower precision: which, the dim of its channels, and its parts."""

    def generator(self, formula: str, given: HostObject | None) -> Expr | None:
        """The address of the generator to draw from by this formula, or 0 for the host's own.
        None if native code would not draw what torch does."""

    def exit_for(self, failure: Failure) -> Exit: ...


class Trace:
    def __init__(self, host: Host, program: Program | None = None) -> None:
        from lampwork.ir.loops.program import Program

        self.host = host
        self.program = program or Program()
        self.block = self.program.body
        self.source: Source | None = None
        # What holds at this point, in the order learnt, and whether only because a check passed.
        self.facts: dict[Expr, bool] = {}
        # Numbers that are at least zero in the blocks being written, such as a loop's steps left.
        self._margins: list[Expr | None] = []
        # While a definition is being differentiated, what stands in for some of the operators.
        self.substitutes: Mapping[str, Callable[..., Any]] | None = None
        # While a definition's run is being recorded, each condition that it has asked about.
        self.verdicts: list[tuple[Expr, Expr]] | None = None
        self.reliance = 0  # How often a passed check has been relied on.
        self.has_lowered_layers = False
        # When each list was made whose elements turned out more varied than code had assumed.
        self.widened_lists: list[int] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def nested(self, assuming: Expr = TRUE) -> Iterator[list[Statement]]:
        """Write a new block. What is learnt inside it is forgotten afterwards."""
        outer, known = self.block, len(self.facts)
        self.block = []
        self.learn(assuming)
        self._margins.append(_margin(assuming))
        try:
            yield self.block
        finally:
            self.block = outer
            self._margins.pop()
            self.forget_after(known)

    def forget_after(self, count: int) -> None:
        while len(self.facts) > count:
            self.facts.popitem()

    def learn(self, condition: Expr, is_checked: bool = False) -> None:
        pending = [condition]
        while pending:
            if (fact := pending.pop()) not in self.facts:
                self.facts[fact] = is_checked
                pending += fact.args if fact.op is Op.AND else ()

    def simplify(self, condition: Expr) -> Expr:
        if condition.is_const:
            return condition
        answer = condition
        for fact, verdict in ((condition, TRUE), (~condition, FALSE)):
            if (fact in self.facts and not fact.is_const) or self._is_implied(fact):
                self.reliance += self.facts.get(fact, False)
                answer = verdict
                break
        if self.verdicts is not None:
            self.verdicts.append((condition, answer))
        return answer

    def _is_implied(self, condition: Expr) -> bool:
        """Whether it follows from what a block assumes, as `n - 1 - step >= 0` from `step < n`."""
        margins = [margin for margin in self._margins if margin is not None]
        if not margins:
            return False
        if condition.op is Op.AND:
            return all(map(self._is_implied, condition.args))
        wanted = _margin(condition)
        return wanted is not None and any((wanted - margin).low >= 0 for margin in margins)


def _margin(condition: Expr) -> Expr | None:
    """For a comparison of sizes, a number that is at least zero just when it holds."""
    if condition.op is Op.NOT:
        opposite = _margin(condition.args[0])
        return None if opposite is None else -1 - opposite
    is_order = condition.op is Op.LE and condition.args[0].dtype is INDEX
    return condition.args[1] - condition.args[0] if is_order else None


_current: ContextVar[Trace] = ContextVar("trace")
current = _current.get


def emit(statement: Statement) -> None:
    current().block.append(statement)


def default_dtype() -> DType:
    return current().host.default_dtype()


def settle(x: Expr) -> Number:
    """The value of `x`, which the compiled code may then rely on."""
    trace = current()
    if x.dtype is BOOL:
        x = trace.simplify(x)
    if isinstance(x, Const):
        return x.value
    if not is_guardable(x):
        raise NeedsConstant("it needs a constant where the value is only known at run time")
    value = exact_hint(x)
    if abs(value) > FEW:
        require_steady(x)
    guard = (x if value else ~x) if x.dtype is BOOL else x.eq(const(value, x.dtype))
    trace.program.guards.append(guard)
    trace.learn(guard)
    return value


def require_steady(x: Expr) -> None:
    """Code is about to be written for one value of `x`, which must not go on for ever."""
    verdicts = [current().host.may_fix(v) for v in sorted(x.free, key=lambda v: v.serial)]
    if not all(verdicts):
        raise NeedsConstant("it needs a constant for a size or a number that keeps changing")


def proven(condition: Operand) -> bool:
    """Whether the condition is sure to hold, without any new guard."""
    return current().simplify(as_expr(condition, BOOL)) is TRUE


def decided(condition: Operand) -> bool | None:
    """The condition's value, guarded if need be; None if it depends on data."""
    try:
        return bool(settle(as_expr(condition, BOOL)))
    except NotNative:
        return None


def fail(error: type[BaseException], template: str, *arguments: Any) -> NoReturn:
    """Raise `error` when the program gets here. Its type is eager's; its text is ours."""
    raise Failure(error, Text(template, arguments))


def check(condition: Operand, error: type[BaseException], template: str, *arguments: Any) -> None:
    """Raise `error` unless the condition holds, testing it at run time if it depends on data."""
    holds = decided(condition)
    if holds is None:
        trace, test = current(), as_expr(condition, BOOL)
        from lampwork.ir.loops.program import If

        emit(If(~test, [trace.host.exit_for(Failure(error, Text(template, arguments)))]))
        trace.learn(test, is_checked=True)
    elif not holds:
        fail(error, template, *arguments)


def require(condition: Any, reason: str) -> None:
    """Leave a rare case to torch, which then gives the answer or the error."""
    if not condition:
        raise NotNative(reason)


def prefer_torch(*, unless: Any, reason: str) -> None:
    """Leave a case to torch because it is faster there, but only where there is a torch."""
    if current().host.has_torch() and decided(unless) is False:
        raise NotNative(reason)
