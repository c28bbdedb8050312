"""The state of one native call that calls back to the host."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from lampwork.ir.graph import Node
from lampwork.ops.symbolic.host_calls import Site
from lampwork.runtime.fallback.errors import add_location

Row = tuple[Any, ...]
Made = tuple[Node, Any]  # A call's node, and what it gave or raised.


class Resumer(Protocol):
    """The interpreter, which gives the program's outputs once native code has left at `site`."""

    def resume(self, site: Site, operands: Row, result: object, live: Row) -> Any:
        """Run the rest of the program."""

    def restart(self, site: Site, arguments: Row, made: Sequence[Made]) -> Any:
        """Run all of it, but for the calls that have been made."""


class CallTable(NamedTuple):
    """What all the calls of one variant share."""

    # By code. Each takes the `HostCalls` and the row of operands that native code has made.
    functions: dict[int, Callable[[HostCalls, Row], Row | None]]
    resumer: Resumer
    # Runs the variant's guards again. It gives the objects that they find, or None if one fails.
    find_again: Callable[..., Row | None] | None


class HostCalls:
    """Native code calls this with `(code, *operands)`. None makes it leave by that code's exit."""

    __slots__ = (
        "arguments",
        "error",
        "found",
        "grad_mode",
        "made",
        "operands",
        "result",
        "row",
        "table",
    )
    operands: Row  # These three are of the latest call.
    result: Any
    row: Row
    grad_mode: bool  # As the latest call left it, if the program had set it.

    def __init__(self, table: CallTable, arguments: Row, found: Row) -> None:
        self.table, self.arguments, self.found = table, arguments, found
        self.error: BaseException | None = None
        self.made: tuple[Made, ...] = ()  # At the sites that restart.

    def __call__(self, row: Row) -> Row | None:
        return self.table.functions[row[0]](self, row)

    def finds_the_same(self) -> bool:
        """Whether all that the code was compiled for, and all that it has read, is as it was."""
        assert self.table.find_again is not None
        found = self.table.find_again(*self.arguments)
        return found is not None and all(map(operator.is_, found, self.found))

    def leave(self, site: Site, live: Row) -> Any:
        """The callee has raised, or has done what native code did not expect."""
        if site.restarts:
            raised = () if self.error is None else ((site.node, self.error),)
            self.error = None
            return self.table.resumer.restart(site, self.arguments, self.made + raised)
        if self.error is None:
            if site.grad_mode is not None:
                site = replace(site, grad_mode=self.grad_mode)
            return self.table.resumer.resume(site, self.operands, self.result, live)
        error, self.error = self.error, None
        if isinstance(error, Exception):
            add_location(error, site.refusal.source)
        try:
            raise error
        finally:
            del error  # Its traceback holds this frame.


def layouts(tensors: Sequence[Any]) -> list[object]:
    return [(x.shape, x.stride(), x.requires_grad) for x in tensors]
