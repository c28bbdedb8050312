"""What lowering one function takes: a builder, a scope and a dialect.

The functions of `expressions` and `statements` lower the syntax that Python and TorchScript's
archives share. They ask the dialect about the rest.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Generic, NoReturn, Protocol, Self, TypeVar

from lampwork.errors import Source
from lampwork.frontend.lowering.builder import Builder
from lampwork.frontend.lowering.iterations import Iteration
from lampwork.frontend.lowering.scope import Scope
from lampwork.ir.graph import Value

# The value for the `as` of a `with`, and a function that emits the end of the block.
Entered = tuple[Value, Callable[[], object]]


class Dialect(Protocol):
    """What a language means by its names, calls and objects."""

    def expression(self, compiler: Compiler[Self], node: ast.expr) -> Value:
        """Lower its own syntax, and pass the rest to `expressions.lower`."""

    def statement(self, compiler: Compiler[Self], node: ast.stmt) -> None:
        """Lower its own syntax, and pass the rest to `statements.lower`."""

    def operator(self, compiler: Compiler[Self], kind: str, left: Value, right: Value) -> Value:
        """An operator that is written between its operands."""

    def bind(self, compiler: Compiler[Self], name: str, value: Value) -> None:
        """Assign to a variable."""

    def member(self, compiler: Compiler[Self], owner: Value, name: str) -> Value: ...

    def set_member(
        self, compiler: Compiler[Self], owner: Value, name: str, value: Value
    ) -> None: ...

    def iteration(self, compiler: Compiler[Self], node: ast.expr) -> Iteration:
        """What a `for` goes through."""

    def enter(self, compiler: Compiler[Self], manager: ast.expr) -> Entered:
        """Start a `with`."""

    def under(
        self, compiler: Compiler[Self], test: ast.expr, outcome: bool
    ) -> AbstractContextManager[None]:
        """The setting in which the side of an `if` for this outcome is lowered."""


D = TypeVar("D", bound=Dialect)


@dataclass(frozen=True, slots=True)
class Text:
    """The source that a syntax tree was parsed from. Its first line is line `offset + 1`."""

    file: str
    lines: Sequence[str]
    offset: int = 0


class Compiler(Generic[D]):
    def __init__(self, builder: Builder, dialect: D, text: Text | None) -> None:
        """Nodes lowered without a `text` take the location of whatever calls them."""
        self.builder = builder
        self.scope = Scope(builder)
        self.dialect = dialect
        self.text = text

    @contextmanager
    def at(self, node: ast.expr | ast.stmt | ast.pattern) -> Iterator[None]:
        """Give the nodes and the errors that are made meanwhile this location."""
        builder = self.builder
        outer = builder.source
        if text := self.text:
            line = text.lines[node.lineno - 1].rstrip()
            end = (node.end_col_offset or 0) if node.end_lineno == node.lineno else len(line)
            number, function = node.lineno + text.offset, builder.graph.name
            builder.source = Source(text.file, number, function, line, node.col_offset, end)
        try:
            yield
        finally:
            builder.source = outer

    def expression(self, node: ast.expr) -> Value:
        with self.at(node):
            return self.dialect.expression(self, node)

    def statement(self, node: ast.stmt) -> None:
        with self.at(node):
            self.dialect.statement(self, node)

    def unsupported(self, node: ast.AST) -> NoReturn:
        kind = type(node).__name__
        what, remedy = _UNSUPPORTED.get(kind, (f"this syntax ({kind})", _EAGER))
        self.builder.refuse(f"{what} is not supported in compiled code", remedy)


_EAGER = "Move it to a function marked @torch.jit.ignore, which runs in Python."
_UNSUPPORTED = {
    "Yield": ("`yield`", "Build a list and return it."),
    "YieldFrom": ("`yield from`", "Build a list and return it."),
    "ClassDef": ("a class definition", "Define the class outside the function."),
}
