"""Follows `torch.autocast`, and writes the casts that it asks for as nodes of the graph.

So the compiled code neither reads nor sets torch's mode, and later stages need not know of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from lampwork.ir.containers import map_leaves
from lampwork.ir.dtypes import DType
from lampwork.ir.kinds import Kind
from lampwork.ops.autocast import POLICIES, is_eligible
from lampwork.ops.symbolic import table
from lampwork.ops.symbolic.host_objects import NeverNative
from lampwork.ops.symbolic.values import Abstract, leaves
from lampwork.specialise.heap import opened
from lampwork.specialise.state import Autocast, State

KINDS = (Kind.ENTER_AUTOCAST, Kind.EXIT_AUTOCAST, Kind.IS_AUTOCAST_ENABLED, Kind.AUTOCAST_DTYPE)
_DEVICES = ("cpu", "cuda", "mps", "xpu")


def follow(state: State, kind: str, args: Sequence[Abstract]) -> Abstract:
    """Run a node of one of the `KINDS`."""
    if kind == Kind.EXIT_AUTOCAST:
        if not state.autocasts:
            raise NeverNative("its autocast was entered outside native code")
        state.autocasts = state.autocasts[:-1]
        return None
    device = args[0] if args else "cuda"
    if leaves(args) or device not in _DEVICES:
        raise NeverNative("it sets or reads autocast in a way that only torch can judge")
    if kind == Kind.IS_AUTOCAST_ENABLED:
        return _is_enabled(state, device)
    if kind == Kind.AUTOCAST_DTYPE:
        return _dtype(state, device)
    dtype, is_enabled = None if args[1] is None else DType(args[1]), bool(args[2])
    block = Autocast(device, dtype, is_enabled, state.top_node)
    if is_enabled and not (device == "cpu" and (dtype or _dtype(state, device)).is_half):
        raise NeverNative("torch may not support this autocast, and then warns")
    state.autocasts += (block,)
    return True


def _blocks(state: State, device: str) -> Iterator[Autocast]:
    return (block for block in reversed(state.autocasts) if block.device == device)


def _is_enabled(state: State, device: str) -> bool:
    innermost = next(_blocks(state, device), None)
    return innermost.is_enabled if innermost else state.caller.is_autocast_enabled(device)


def _dtype(state: State, device: str) -> DType:
    chosen = (block.dtype for block in _blocks(state, device) if block.dtype)
    return next(chosen, None) or state.caller.autocast_dtype(device)


def applies(state: State, kind: str, kwargs: Mapping[str, Abstract]) -> bool:
    is_listed = kind in POLICIES and kwargs.get("out") is None and bool(table.overloads(kind))
    return is_listed and not state.choices.is_specialised and _is_enabled(state, "cpu")


def cast_operands(
    state: State,
    kind: str,
    args: Sequence[Abstract],
    kwargs: Mapping[str, Abstract],
    apply: Callable[..., Abstract],
) -> tuple[list[Abstract], dict[str, Abstract]]:
    args = [opened(state, arg, deep=True) for arg in args]
    kwargs = {name: opened(state, arg, deep=True) for name, arg in kwargs.items()}
    dtype = POLICIES[kind](_dtype(state, "cpu"), *table.resolve(kind, args, kwargs)[1])

    def cast(x: Abstract) -> Abstract:
        return apply("aten::to", x, dtype) if dtype and is_eligible(x) else x

    return map_leaves(args, cast), map_leaves(kwargs, cast)


@contextmanager
def suspended(state: State) -> Iterator[None]:
    """The parts of an operator whose operands have been cast are not cast again."""
    outer = state.autocasts
    state.autocasts += (Autocast("cpu", None, False, state.top_node),)
    try:
        yield
    finally:
        state.autocasts = outer
