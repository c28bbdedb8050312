"""What the FX importer and exported programs need of torch that torch does not make public."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch.autograd import forward_ad
from torch.export import ExportedProgram

from lampwork.ir.kinds import Kind

# Functions that stand in FX graphs, with the kind of node that each is.
PRIVATE_BUILTINS = {
    torch._C._autograd._get_data_attr: Kind.DATA,
    torch._C._set_grad_enabled: "aten::set_grad_enabled",
    torch.amp.autocast_mode._enter_autocast: Kind.ENTER_AUTOCAST,
    torch.amp.autocast_mode._exit_autocast: Kind.EXIT_AUTOCAST,
}
# By name, since they have moved between versions of torch.
_PUBLIC_FORMS: dict[str, Callable[..., object]] = {
    **{f"_sym_{name}": function for name, function in vars(math).items() if callable(function)},
    # A graph turns forward mode on without telling Python, where native code looks for it.
    "_enter_dual_level": forward_ad.enter_dual_level,
    "_exit_dual_level": lambda level: forward_ad.exit_dual_level(level=level),
}
GUARDS_MODULE = "_guards_fn"  # The part of an exported module that checks its inputs.


def operator_name(target: object) -> str | None:
    """Such as "aten::add" or "higher_order::cond". None for any other callable."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target._schema.name)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order::{target.name()}"
    return None


def public_form(target: Callable[..., object]) -> Callable[..., object]:
    """The documented function that does what a private one in a graph does."""
    is_torchs = str(getattr(target, "__module__", "")).partition(".")[0] == "torch"
    return _PUBLIC_FORMS.get(getattr(target, "__name__", ""), target) if is_torchs else target


def guards_of(program: ExportedProgram) -> Sequence[str]:
    """What the exporter assumed about the inputs' sizes, as Python expressions."""
    return [*program._guards_code]


def expression_of(number: torch.SymInt) -> str:
    return str(number.node.expr)
