"""The operators of FX graphs that take other graphs, and what each becomes.

One that is not listed here is called in Python on its own subgraphs, as torch would call it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.python import prelude_control
from lampwork.frontend.python.calls import call_known, call_python
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import BOOL

# Among its arguments, each subgraph is a constant that holds a `Function`.
Lowering = Callable[[Builder, Sequence[Value], Keywords], Value]


def _call(builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    subgraph, *operands = args
    return call_known(builder, builder.known(subgraph), operands)


def _invoke(builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    subgraph, _identifier, *operands = args
    return _call(builder, [subgraph, *operands], named)


def _restated(function: object, builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    return call_known(builder, function, args)


def _in_grad_mode(builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    mode, *call = args
    before = builder.emit("aten::is_grad_enabled", type=BOOL)
    builder.node("aten::set_grad_enabled", mode)
    result = _call(builder, call, named)
    builder.node("aten::set_grad_enabled", before)
    return result


def _in_autocast(builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    block = builder.emit(Kind.ENTER_AUTOCAST, *args[:4])
    result = _call(builder, args[4:], named)
    builder.node(Kind.EXIT_AUTOCAST, block)
    return result


def _checkpointed(builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    """Torch's own operator leaves the random state to its compilers, so it cannot be called.

    A policy for what to keep is dropped, since it changes only the memory that is used.
    """
    options = {"use_reentrant": builder.constant(False)}
    options |= {name: named[name] for name in ("preserve_rng_state", "early_stop") if name in named}
    return builder.choose(
        builder.emit("aten::is_grad_enabled", type=BOOL),
        lambda: call_python(builder, checkpoint, args, options),
        lambda: _call(builder, args, named),
    )


LOWERINGS: dict[str | None, Lowering] = {
    "higher_order::cond": partial(_restated, torch.cond),
    "higher_order::while_loop": partial(_restated, prelude_control.while_loop),
    "higher_order::scan": partial(_restated, prelude_control.scan),
    "higher_order::map_impl": partial(_restated, prelude_control.map_rows),
    "higher_order::wrap": _call,
    "higher_order::invoke_subgraph": _invoke,
    "higher_order::wrap_with_set_grad_enabled": _in_grad_mode,
    "higher_order::wrap_with_autocast": _in_autocast,
    "higher_order::tag_activation_checkpoint": _checkpointed,
    "higher_order::wrap_activation_checkpoint": _checkpointed,
}
