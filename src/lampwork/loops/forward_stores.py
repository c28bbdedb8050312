"""Turns writes in place into new temporaries, which fusion can see through.

A temporary that nothing else refers to yet is simply replaced by its new contents. Other memory is
written back once, just before anything could notice: a check, a branch, a loop or the exit.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from lampwork.ir.expr import ONE, ZERO, Expr, Var, axis, make, rewrite
from lampwork.ir.program import (
    TINY,
    Assign,
    Buffer,
    Define,
    Exit,
    If,
    ListEdit,
    Origin,
    Piece,
    Place,
    Sort,
    Statement,
    TensorResult,
    Update,
    While,
    buffers_read,
    buffers_written,
    load,
    nested_blocks,
    walk,
)
from lampwork.loops.affine import coefficient, delinearise, is_packed
from lampwork.loops.aliases import Aliases


def forward_stores(
    block: list[Statement], aliases: Aliases, outer: dict[Buffer, Buffer] | None = None
) -> list[Statement]:
    renamed = dict(outer or {})
    private: set[Buffer] = set()
    unwritten: dict[Buffer, Define] = {}
    result: list[Statement] = []

    def write_back(buffers: list[Buffer]) -> None:
        for buffer in buffers:
            latest = unwritten.pop(buffer)
            del renamed[buffer]
            home = _home(outer, buffer, renamed)
            axes = tuple(axis(size) for size in latest.shape)
            address = _address(axes, latest.strides)
            result.append(
                Update(home, axes, address, load(latest.buffer, address), (), latest.source)
            )

    for statement in block:
        if isinstance(statement, Update):
            buffer = statement.buffer
            update = _rename(statement, renamed)
            assert isinstance(update, Update)
            contents = None
            if buffer in private:
                contents = _whole(update) or _part(update)
            elif aliases.is_alone(buffer) and is_packed(buffer.shape, buffer.strides):
                contents = _whole(update)
            if contents is not None:
                renamed[buffer] = contents.buffer
                if buffer not in private:
                    unwritten[buffer] = contents
                result.append(contents)
                continue
            write_back([buffer] if buffer in unwritten else [])
        elif isinstance(statement, Define):
            private.add(statement.buffer)
        else:
            if not isinstance(statement, Assign):
                write_back(list(unwritten))
            else:
                write_back([buffer for buffer in buffers_read(statement) if buffer in unwritten])
            for inner in walk([statement]):
                private -= {b for b in (*buffers_read(inner), *buffers_written(inner)) if b.shared}
        statement = _rename(statement, renamed)
        for nested in nested_blocks(statement):
            nested[:] = forward_stores(nested, aliases, renamed)
        result.append(statement)
    write_back(list(unwritten))
    return result


def _home(
    outer: dict[Buffer, Buffer] | None, buffer: Buffer, renamed: dict[Buffer, Buffer]
) -> Buffer:
    if outer and buffer in outer:
        renamed[buffer] = outer[buffer]
    return renamed.get(buffer, buffer)


def _address(indices: tuple[Expr, ...], strides: tuple[Expr, ...]) -> Expr:
    pairs = zip(indices, strides, strict=True)
    return sum((index * stride for index, stride in pairs if index.high or index.low), ZERO)


def _successor(buffer: Buffer) -> Buffer:
    return replace(buffer, origin=Origin.TEMPORARY)


def _whole(update: Update) -> Define | None:
    """The new contents of a buffer whose every element is written."""
    shape = tuple(variable.extent for variable in update.axes)
    steps = [coefficient(update.address, variable) for variable in update.axes]
    strides = tuple(step for step in steps if step is not None)
    if (
        update.ordered
        or len(strides) < len(steps)
        or prod(shape, start=ONE) is not update.buffer.size
    ):
        return None
    if not is_packed(shape, strides) or _address(update.axes, strides) is not update.address:
        return None
    piece = Piece(update.axes, update.value)
    contents = Define(_successor(update.buffer), [piece], 0, update.source)
    contents.shape, contents.strides = shape, strides
    return contents


def _part(update: Update) -> Define | None:
    """The new contents of a buffer of which some entries along one tiny dim are written."""
    buffer = update.buffer
    indices = None if update.ordered else delinearise(update.address, buffer.shape, buffer.strides)
    if indices is None:
        return None
    axes: list[Var] = []
    starts: dict[int, int] = {}
    for dim, (index, size) in enumerate(zip(indices, buffer.shape, strict=True)):
        moving = [variable for variable in update.axes if variable in index.free]
        axes.append(moving[0] if moving else axis(1))
        start = index - moving[0] if moving else index
        if not start.is_const:
            return None
        if axes[-1].extent is not size:
            starts[dim] = start.data
    if len(starts) != 1 or any(a.extent is not ONE and a not in axes for a in update.axes):
        return None
    ((dim, first),) = starts.items()
    if not (buffer.shape[dim].high <= TINY and buffer.shape[dim].is_const):
        return None
    if len(set(axes)) < len(axes) or not axes[dim].extent.is_const:
        return None

    def kept(start: int, stop: int) -> list[Piece]:
        own = tuple(axis(stop - start) if a is axes[dim] else a for a in axes)
        address = _address(own, buffer.strides) + start * buffer.strides[dim]
        return [Piece(own, load(buffer, address))] if start < stop else []

    after = kept(first + axes[dim].extent.data, buffer.shape[dim].data)
    pieces = [*kept(0, first), Piece(tuple(axes), update.value), *after]
    return Define(_successor(buffer), pieces, dim, update.source)


def _rename(statement: Statement, renamed: dict[Buffer, Buffer]) -> Statement:
    if not renamed:
        return statement

    def rule(x: Expr) -> Expr:
        if x.op in ("load", "address") and x.data in renamed:
            return make(x.op, x.dtype, x.args, renamed[x.data])
        return x

    def expr(x: Expr) -> Expr:
        return rewrite([x], rule)[0]

    def buffer(old: Buffer) -> Buffer:
        return renamed.get(old, old)

    def place(old: Place) -> Place:
        return Place(buffer(old.buffer), old.offset)

    match statement:
        case Define():
            statement.pieces = [Piece(piece.axes, expr(piece.body)) for piece in statement.pieces]
        case Update(target, _, address, value):
            return replace(
                statement, buffer=buffer(target), address=expr(address), value=expr(value)
            )
        case Sort():
            statement.order, statement.keys = buffer(statement.order), buffer(statement.keys)
        case Assign() | ListEdit():
            statement.words = [
                place(w) if isinstance(w, Place) else expr(w) for w in statement.words
            ]
        case If() | While():
            statement.condition = expr(statement.condition)
        case Exit():
            statement.results = [
                replace(result, place=place(result.place))
                if isinstance(result, TensorResult)
                else result
                for result in statement.results
            ]
    return statement
