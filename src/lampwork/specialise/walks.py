"""Loops over sequences that might change length. Each is first taken for a counted loop, which is
far easier to unroll and to analyse, and is specialised again if its body proves that wrong."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from lampwork.ir.graph import Node
from lampwork.ir.kinds import Kind
from lampwork.ops.builtins.iteration import DICT_RESIZED, PLAIN_DICTS, paired, walked_by
from lampwork.ops.symbolic.emission import require
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.scalars import is_scalar, same
from lampwork.ops.symbolic.values import Abstract
from lampwork.specialise.containers import PythonError, stand_in
from lampwork.specialise.state import Restart, State

# Runs and records a builtin, given its kind and arguments.
Apply = Callable[..., Any]


def counted(
    state: State, loop: Node, args: Sequence[Abstract], env: dict[Abstract, Abstract], apply: Apply
) -> Sequence[Abstract]:
    """The loop's arguments, with a count for its condition if that may do. `env` remembers so."""
    env[loop] = None
    columns = None if loop in state.choices.open_loops else walked_by(loop, env)
    if columns is None:
        return args
    lengths = [_length(items, apply) for items, _ in columns]
    is_strict = env[loop.inputs[1].node.inputs[-1]]
    if is_strict and not all(same(length, lengths[0]) for length in lengths):
        return args
    env[loop] = [_version(*column, apply) for column in columns]
    return [apply(Kind.MIN, *lengths) if lengths[1:] else lengths[0], True, *args[2:]]


def has_item(
    state: State, node: Node, args: Sequence[Abstract], env: dict[Abstract, Abstract], apply: Apply
) -> Abstract:
    *operands, position, is_strict = args
    columns = paired(operands)
    for number, (items, origin) in enumerate(columns):
        if type(stand_in(origin)) in PLAIN_DICTS and _length(origin, apply) != _length(
            items, apply
        ):
            require(not number, "a dict changes size, which matters unless the `zip` has ended")
            raise PythonError(RuntimeError(DICT_RESIZED))
    if (loop := _continued_by(node)) and env.get(loop):
        versions = [_version(*column, apply) for column in columns]
        if all(map(same, versions, env[loop])):
            return True
        state.choices.open_loops.add(loop)
        raise Restart
    answers = [_reaches(*column, position, apply) for column in columns]
    if is_strict:
        return apply(Kind.ZIP_LENGTH, *answers)
    return reduce(partial(apply, "aten::__and__"), answers)


def _reaches(items: Abstract, origin: Abstract, position: Abstract, apply: Apply) -> Abstract:
    is_within = apply("aten::lt", position, _length(items, apply))
    if not is_scalar(items) or origin is None:
        return is_within
    is_left = apply("aten::le", apply("aten::sub", items, position), _length(origin, apply))
    return apply("aten::__and__", is_within, is_left)


def _continued_by(test: Node) -> Node | None:
    """The loop that a test may end. None for the test before a loop, which asks for item 0."""
    if test.inputs[-2].node.kind == Kind.CONSTANT:
        return None
    node: Node | None = test
    while node and node.kind != Kind.LOOP:
        node = node.block.owner if node.block else None
    return node


def _length(items: Abstract, apply: Apply) -> Abstract:
    return items if is_scalar(items) else apply("aten::len", items)


def _version(items: Abstract, origin: Abstract, apply: Apply) -> Abstract:
    """A number that stays the same while the column's length does."""
    items = origin if is_scalar(items) and origin is not None else items
    return items.resizings if isinstance(items, NativeList) else _length(items, apply)
