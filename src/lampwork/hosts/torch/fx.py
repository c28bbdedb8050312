"""What the FX importer and exported programs need of torch that torch does not make public."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd import forward_ad
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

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


class ExportedSignature:
    """How an exported program takes its arguments and gives its results."""

    def __init__(self, program: ExportedProgram, module: fx.GraphModule) -> None:
        self._module = module
        self._takes, self._gives = program.call_spec.in_spec, program.call_spec.out_spec
        count = self._takes.num_leaves
        self._example = pytree.tree_unflatten(range(count), self._takes)
        self._is_flat = self._takes == pytree.tree_structure(((0,) * count, {}))

    def flattened(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        """The inputs of the module's graph. Raises TypeError for a call of another structure."""
        is_flat = self._is_flat and not kwargs and len(args) == self._takes.num_leaves
        if is_flat and all(isinstance(x, torch.Tensor) for x in args):
            return [*args]
        call = tuple(args), dict(kwargs)
        try:
            return _leaves_like(self._example, call)
        except ValueError:
            given = pytree.tree_structure(call)
            raise TypeError(f"the program takes {self._takes}, but was given {given}") from None

    def check(self, leaves: Sequence[object]) -> None:
        """Raise whatever torch's own module would raise before it computes anything."""
        args, kwargs = pytree.tree_unflatten(leaves, self._takes)
        for hook in self._module._forward_pre_hooks.values():
            hook(self._module, args, kwargs)
        if guards := getattr(self._module, GUARDS_MODULE, None):
            guards(*leaves)

    def results(self, leaves: Sequence[object]) -> Any:
        return pytree.tree_unflatten(leaves, self._gives)


def _leaves_like(example: object, value: object) -> list[object]:
    """The leaves of `value`, with those of each dict in the order of the example's keys."""
    if type(example) is tuple and isinstance(value, torch.Size):
        value = tuple(value)
    if type(example) is dict and isinstance(value, dict) and {*value} == {*example}:
        value = {key: value[key] for key in example}
    (wanted, kind), (children, own) = _opened(example), _opened(value)
    if own != kind:
        raise ValueError
    if kind.is_leaf():
        return [value]
    return [leaf for part in map(_leaves_like, wanted, children) for leaf in part]


def _opened(value: object) -> tuple[list[object], pytree.TreeSpec]:
    children, kind = pytree.tree_flatten(value, is_leaf=lambda part: part is not value)
    return children, kind
