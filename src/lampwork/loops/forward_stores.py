"""Turns writes in place into new temporaries, which fusion can see through.

A temporary that nothing else refers to yet is simply replaced by its new contents. Other memory is
written back once, just before anything could notice: a check, a branch, a loop or the exit.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from lampwork.ir.expr import ONE, ZERO, Expr, axis, rewrite
from lampwork.ir.expr.buffers import Access, Buffer, Origin, load
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import (
    TINY,
    Assign,
    Call,
    Compress,
    Define,
    Draw,
    Exit,
    If,
    ListEdit,
    Piece,
    Place,
    Program,
    Result,
    Sort,
    Statement,
    TensorResult,
    Update,
    While,
    buffers_read,
    nested_blocks,
)
from lampwork.loops.analysis.affine import (
    coefficient,
    delinearise,
    is_packed,
    linearise,
    memory_order,
    packed_strides,
)
from lampwork.loops.analysis.aliases import Aliases
from lampwork.loops.analysis.assumptions import assume
from lampwork.loops.analysis.cost import points


def forward_stores(program: Program) -> None:
    program.body = _forwarded(program.body, Aliases(program))


def _forwarded(
    block: list[Statement], aliases: Aliases, outer: dict[Buffer, Buffer] | None = None
) -> list[Statement]:
    renamed = dict(outer or {})
    private: set[Buffer] = set()
    shareable: set[Buffer] = set()  # Those of them that a reference will stand for, in time.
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
            contents = []
            if buffer in private:
                contents = _whole(update) or _part(update)
            elif aliases.is_alone(buffer) and is_packed(buffer.shape, buffer.strides):
                contents = _whole(update)
            if contents:
                renamed[buffer] = contents[-1].buffer
                if buffer not in private:
                    unwritten[buffer] = contents[-1]
                result += contents
                continue
            statement.unshared = buffer in private
            write_back([buffer] if buffer in unwritten else [])
        elif isinstance(statement, Define):
            private.add(statement.buffer)
            if statement.buffer.shared:
                shareable.add(statement.buffer)
        else:
            # What ends a block gives new values to variables that a delayed write may need.
            if not isinstance(statement, Assign) or statement is block[-1]:
                write_back(list(unwritten))
            else:
                write_back([buffer for buffer in buffers_read(statement) if buffer in unwritten])
            handed_on = (
                shareable
                if _goes_on_inside(statement)
                else shareable & buffers_read(statement).keys()
            )
            private -= handed_on
            shareable = shareable - handed_on if handed_on else shareable
        statement = _rename(statement, renamed)
        for nested in nested_blocks(statement):
            nested[:] = _forwarded(nested, aliases, renamed)
        result.append(statement)
    write_back(list(unwritten))
    return result


def _goes_on_inside(statement: Statement) -> bool:
    return any(block and not isinstance(block[-1], Exit) for block in nested_blocks(statement))


def _home(
    outer: dict[Buffer, Buffer] | None, buffer: Buffer, renamed: dict[Buffer, Buffer]
) -> Buffer:
    if outer and buffer in outer:
        renamed[buffer] = outer[buffer]
    return renamed.get(buffer, buffer)


def _address(indices: tuple[Expr, ...], strides: tuple[Expr, ...]) -> Expr:
    return linearise([index if index.high or index.low else ZERO for index in indices], strides)


def _successor(buffer: Buffer) -> Buffer:
    return replace(buffer, origin=Origin.TEMPORARY)


def _whole(update: Update) -> list[Define]:
    """The new contents of a buffer, if its every element is written."""
    shape = tuple(variable.extent for variable in update.axes)
    strides = tuple(
        step for a in update.axes if (step := coefficient(update.address, a)) is not None
    )
    covers = len(strides) == len(shape) and prod(shape, start=ONE) is update.buffer.size
    if (
        update.ordered
        or not covers
        or not is_packed(shape, strides)
        or _address(update.axes, strides) is not update.address
    ):
        return []
    contents = Define(
        _successor(update.buffer), [Piece(update.axes, update.value)], 0, update.source
    )
    contents.shape, contents.strides = shape, strides
    return [contents]


def _part(update: Update) -> list[Define]:
    """The new contents of a buffer, if a box is written that is much of it or spans a tiny dim.

    The box is widened to the whole one dim at a time, by concatenating what was there before.
    """
    buffer = update.buffer
    indices = None if update.ordered else delinearise(update.address, buffer.shape, buffer.strides)
    if indices is None:
        return []
    axes = [next((a for a in update.axes if a in index.free), axis(1)) for index in indices]
    starts = [
        index - a if a in index.free else index for index, a in zip(indices, axes, strict=True)
    ]
    is_box = len(set(axes)) == len(axes) and all(a.extent is ONE or a in axes for a in update.axes)
    order = memory_order(buffer.shape, buffer.strides)
    partial = [dim for dim in reversed(order) if axes[dim].extent is not buffer.shape[dim]]
    tiny = len(partial) == 1 and buffer.shape[partial[0]].high <= TINY
    if not is_box or not all(start.is_const for start in starts):
        return []
    is_worthwhile = tiny or 2 * points(axes) >= hint(buffer.size)
    if not is_worthwhile or not all(assume(a.extent >= 1) for a in axes):
        return []
    defines, body = [], update.value
    for dim in partial:
        first, stop = starts[dim], starts[dim] + axes[dim].extent
        pieces = [Piece(tuple(axes), body)]
        for position, start, end in ((0, ZERO, first), (2, stop, buffer.shape[dim])):
            if start is not end:
                axes[dim], starts[dim] = axis(end - start), start
                old = _address(
                    tuple(a + s for a, s in zip(axes, starts, strict=True)), buffer.strides
                )
                pieces.insert(position, Piece(tuple(axes), load(buffer, old)))
        axes[dim], starts[dim] = axis(buffer.shape[dim]), ZERO
        shape = tuple(variable.extent for variable in axes)
        strides = packed_strides(shape, order)
        wider = Buffer(Origin.TEMPORARY, buffer.dtype, shape, strides, device=buffer.device)
        defines.append(
            Define(_successor(buffer) if dim == partial[-1] else wider, pieces, dim, update.source)
        )
        body = load(wider, _address(tuple(axes), wider.strides))
    return defines


def _rename(statement: Statement, renamed: dict[Buffer, Buffer]) -> Statement:
    if not renamed:
        return statement

    def rule(x: Expr) -> Expr:
        if isinstance(x, Access) and x.buffer in renamed:
            return x.of(renamed[x.buffer])
        return x

    def expr(x: Expr) -> Expr:
        return rewrite([x], rule)[0]

    def buffer(old: Buffer) -> Buffer:
        return renamed.get(old, old)

    def place(old: Place) -> Place:
        return Place(buffer(old.buffer), old.offset)

    def result(old: Result) -> Result:
        return replace(old, place=place(old.place)) if isinstance(old, TensorResult) else old

    match statement:
        case Define():
            statement.pieces = [Piece(piece.axes, expr(piece.body)) for piece in statement.pieces]
        case Update(target, _, address, value):
            return replace(
                statement, buffer=buffer(target), address=expr(address), value=expr(value)
            )
        case Sort():
            statement.order, statement.keys = buffer(statement.order), buffer(statement.keys)
        case Compress():
            statement.positions = buffer(statement.positions)
            statement.mask = buffer(statement.mask)
        case Draw():
            statement.buffer = buffer(statement.buffer)
        case Assign() | ListEdit():
            statement.words = [
                place(w) if isinstance(w, Place) else expr(w) for w in statement.words
            ]
        case If() | While():
            statement.condition = expr(statement.condition)
        case Exit():
            statement.results = list(map(result, statement.results))
        case Call():
            statement.operands = list(map(result, statement.operands))
            statement.watched = [replace(x, place=place(x.place)) for x in statement.watched]
    return statement
