"""Writes statements again for other buffers, much sooner than they were first worked out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

from lampwork.errors import Source
from lampwork.ir.expr import INDEX, Binder, Expr, Var, interned, post_order, rebuild
from lampwork.ir.expr.buffers import Access, Buffer
from lampwork.ir.loops.outlines import parts_of
from lampwork.ir.loops.program import Define, Kernel, Piece, Statement, Store, Update
from lampwork.ir.loops.schedule import CpuSchedule

_FIELDS = {
    record: [field.name for field in fields(record)]
    for record in (Define, Piece, Update, Kernel, Store, CpuSchedule)
}

Renaming = dict[Any, Any]  # Of buffers and expressions.


class Stencil:
    """Of definitions, updates and kernels, which must not be changed while it is in use."""

    def __init__(self, statements: Sequence[Statement], first_own: int | None = None) -> None:
        """Each copy has new axes for those whose serial is `first_own` or more. Definitions need
        them, since fusion puts one inside another. Kernels can share theirs."""
        assert all(type(statement) in _FIELDS for statement in statements)
        self._statements = statements
        self._made = {s.buffer: s.buffer.copy() for s in statements if isinstance(s, Define)}
        changing: set[Expr] = set()
        for x in post_order(_expressions(statements), parts_of):
            is_own = isinstance(x, Var) and first_own is not None and x.serial >= first_own
            if is_own or x.has_access or not changing.isdisjoint(parts_of(x)):
                changing.add(x)
        # Copies are made in the same order, which a polynomial's normal form depends on.
        self._changing = sorted(changing, key=attrgetter("serial"))

    def copy(self, buffers: dict[Buffer, Buffer], sources: Sequence[Source]) -> list[Statement]:
        """The temporaries that it defines are new, and are added to `buffers`."""
        buffers |= {buffer: as_made.copy() for buffer, as_made in self._made.items()}
        new: Renaming = dict(buffers)
        for x in self._changing:
            new[x] = _renamed(x, new)
        copies = [_copied(statement, new) for statement in self._statements]
        for statement in copies:
            if isinstance(statement, Kernel):
                statement.sources = [*sources]
            else:
                statement.source = sources[0] if sources else None
        return copies


def _expressions(thing: Any) -> Iterator[Expr]:
    if isinstance(thing, Expr):
        yield thing
    elif isinstance(thing, (tuple, list, dict)):
        for item in thing.items() if isinstance(thing, dict) else thing:
            yield from _expressions(item)
    else:
        for name in _FIELDS.get(type(thing), ()):
            yield from _expressions(getattr(thing, name))


def _renamed(x: Expr, new: Renaming) -> Expr:
    if isinstance(x, Var):
        variable = Var(x.name, x.dtype, x.hint, (x.low, x.high))
        variable.extent = new.get(x.extent, x.extent)
        return variable
    args = tuple(map(new.get, x.args, x.args))
    if isinstance(x, Access):
        payload = (new[x.buffer], *x.payload[1:])
    elif isinstance(x, Binder):
        payload = (tuple(map(new.get, x.axes, x.axes)), *x.payload[1:])
    elif x.dtype is INDEX:
        return rebuild(x, args)
    else:
        payload = x.payload
    return interned(type(x), x.op, x.dtype, args, *payload)


def _copied(thing: Any, new: Renaming) -> Any:
    kind = type(thing)
    if isinstance(thing, Expr):
        return new.get(thing, thing)
    if kind is tuple or kind is list:
        return kind([_copied(item, new) for item in thing])
    if kind is Buffer:
        return new[thing]
    if kind is dict:
        return dict(_copied([*thing.items()], new))
    if kind not in _FIELDS:
        return thing
    copy = object.__new__(kind)  # Its constructor would fill in fields that are meant to be empty.
    for name in _FIELDS[kind]:
        object.__setattr__(copy, name, _copied(getattr(thing, name), new))
    return copy
