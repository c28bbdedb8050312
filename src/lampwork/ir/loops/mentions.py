"""All that a statement mentions, down to its sizes. Passes need only `words_of`."""

from __future__ import annotations

from collections.abc import Iterable

from lampwork.ir.expr import Expr
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.loops.program import (
    Assign,
    Call,
    Compress,
    Define,
    Draw,
    Exit,
    If,
    ListEdit,
    ListRead,
    ListRef,
    ListResult,
    Place,
    Release,
    Result,
    Sort,
    Statement,
    Target,
    TensorResult,
    While,
)

Mention = Expr | Buffer | ListRef


def inputs_of(statement: Statement) -> list[Mention]:
    """What a statement needs, apart from its loops and its nested blocks."""
    match statement:
        case Define():
            own = statement.buffer
            return [*own.shape, *own.strides, *statement.shape, *statement.strides]
        case Sort():
            count = [] if statement.count is None else [statement.count]
            return [statement.order, statement.keys, statement.rows, statement.length, *count]
        case Compress():
            return [statement.positions, statement.mask, statement.length]
        case Draw():
            return [statement.buffer, statement.count, statement.generator]
        case Assign():
            return _within(statement.words)
        case If() | While():
            return [statement.condition]
        case ListEdit():
            return [statement.items, statement.index, *_within(statement.words)]
        case ListRead():
            return [statement.items, *([] if statement.index is None else [statement.index])]
        case Exit():
            return _within(statement.results)
        case Call():
            return [statement.handle, *_within([*statement.operands, *statement.watched])]
        case Release():
            return [statement.held]
    return []


def targets_of(statement: Statement) -> list[Target]:
    """The variables and references that a statement sets."""
    if isinstance(statement, While):
        return [] if statement.stopped is None else [statement.stopped]
    return statement.targets if isinstance(statement, (Assign, ListRead, Call)) else []


def _within(values: Iterable[Result | Place]) -> list[Mention]:
    found: list[Mention] = []
    for value in values:
        match value:
            case Place():
                found += [value.buffer, value.offset]
            case TensorResult():
                found += _within([value.place, value.role, *value.shape, *value.strides])
            case ListResult():
                found.append(value.items)
            case _:
                found.append(value)
    return found
