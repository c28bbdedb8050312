"""What branches and loops share: the values and attributes that meet where paths do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from lampwork.ir.expr import Expr
from lampwork.ir.graph import Block
from lampwork.ir.loops.program import Assign, If
from lampwork.ops.symbolic.emission import emit
from lampwork.ops.symbolic.host_objects import Local
from lampwork.ops.symbolic.joins import UNDEFINED, Join, Mismatch
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract, leaf_key
from lampwork.specialise.contents import APPENDED, CONTENTS
from lampwork.specialise.state import Attribute, Path, State

Run = Callable[[Block, Sequence[Abstract]], list[Abstract]]
# Runs the whole rest of the program, given the outputs of the present node. It never returns.
Finish = Callable[[list[Abstract]], list[Abstract]]


def leave_if(state: State, test: Expr, path: Path) -> None:
    """Write a path that control never comes back from."""
    emit(If(test, path.statements))
    state.trace.learn(~test, is_checked=True)


def matched(join: Join, merged: Sequence[Abstract], values: Sequence[Abstract]) -> Assign:
    if (assignment := join.match(merged, values)) is None:
        raise Mismatch("a tensor is laid out differently on each path")
    return assignment


def changed_attributes(before: dict[Attribute, Abstract], *paths: Path) -> list[Attribute]:
    changes = (
        key
        for path in paths
        for key, new in path.attributes.items()
        if before.get(key, UNDEFINED) is not new
    )
    return list(dict.fromkeys(changes))


def value_on(
    state: State, attributes: dict[Attribute, Abstract], key: Attribute, start: int
) -> Abstract:
    """What a path leaves in an attribute that some path, begun after `start`, assigns."""
    owner, name = key
    if key not in attributes and name not in (CONTENTS, APPENDED):
        if isinstance(owner, Local):
            # One from an earlier graph has only the attributes that the caller may see there.
            is_missing = state.first_serial < owner.serial < start
        else:
            is_missing = not state.caller.has_attribute(owner, name)
        if is_missing:
            raise Mismatch(f"the attribute `{name}` is added on one path only")
    return state.read_attribute(attributes, key)


def take_attributes(state: State, keys: list[Attribute], merged: list[Abstract]) -> list[Abstract]:
    """Assign the last values to `keys`, and return the others."""
    count = len(merged) - len(keys)
    state.attributes.update(zip(keys, merged[count:], strict=True))
    return merged[:count]


def unnamed(
    state: State, merged: Sequence[Abstract], *others: Sequence[Abstract]
) -> list[tuple[Abstract, ...]]:
    """Each tensor or number in `merged` that the graph has no value for, and its counterparts."""

    def rows(first: Abstract, *rest: Abstract) -> Iterator[tuple[Abstract, ...]]:
        if isinstance(first, tuple):
            columns = [[x] * len(first) if x is UNDEFINED else x for x in rest]
            for row in zip(first, *columns, strict=True):
                yield from rows(*row)
        elif isinstance(first, (Tensor, Sym)) and state.recorder.find(first) is None:
            yield first, *rest

    found: dict[object, tuple[Abstract, ...]] = {}
    for row in rows(tuple(merged), *map(tuple, others)):
        pairs = zip(found.get(leaf_key(row[0]), row), row, strict=True)
        found[leaf_key(row[0])] = tuple(new if old is UNDEFINED else old for old, new in pairs)
    return list(found.values())
