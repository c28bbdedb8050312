"""The operators of FX graphs that take other graphs, and what each becomes.

Those that need no torch are in `exported/control.py`. One that is in neither place is called in
Python on its own subgraphs, as torch would call it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch.utils.checkpoint import checkpoint

from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.python.calls import call_known, call_python
from lampwork.ir.graph import Value
from lampwork.ir.types import BOOL

# Among its arguments, each subgraph is a constant that holds a `Function`.
Lowering = Callable[[Builder, Sequence[Value], Keywords], Value]


def _call(builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    subgraph, *operands = args
    return call_known(builder, builder.known(subgraph), operands)


def _cond(builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    """As in a script, where even an operand that neither side reads gets a gradient."""
    return call_known(builder, torch.cond, args)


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
    "higher_order::cond": _cond,
    "higher_order::tag_activation_checkpoint": _checkpointed,
    "higher_order::wrap_activation_checkpoint": _checkpointed,
}
