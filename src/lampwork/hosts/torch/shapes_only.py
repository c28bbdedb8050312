"""Runs torch's operators on tensors that have shapes and dtypes, and no data."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

from lampwork.hosts.torch import operators
from lampwork.hosts.torch.schemas import schemas
from lampwork.hosts.torch.values import to_torch
from lampwork.ir.containers import map_leaves, parts
from lampwork.ir.dtypes import CPU, Device
from lampwork.ir.kinds import Kind
from lampwork.ir.types import TensorType

_ON_THE_CPU = {Kind.DEVICE: CPU, "prim::is_cpu": True, "prim::is_meta": False}
_FACTS = (Kind.DTYPE, Kind.LAYOUT, "prim::is_cuda", "prim::is_nested", "prim::is_sparse")


def without_data(value: object) -> object:
    """For a tensor or its type, a tensor on torch's `meta` device."""
    if isinstance(value, TensorType):
        dtype = to_torch(value.dtype)
        return torch.empty_strided(value.sizes, value.strides, dtype=dtype, device="meta")
    if isinstance(value, torch.Tensor):
        return value if value.is_meta else value.detach().to("meta")
    return Device("meta") if isinstance(value, Device) else value


def run(kind: str, args: Sequence[object], named: Mapping[str, object], unknown: object) -> object:
    """What the operator would give on the CPU, or `unknown` if that depends on more than shapes."""
    if kind in _ON_THE_CPU:
        return _ON_THE_CPU[kind]
    if kind not in _FACTS and not (kind.startswith("aten::") and schemas(kind)):
        return unknown
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return operators.run(kind, *map_leaves((args, named), without_data))
    except Exception:  # It needs the data, or it has no form without them.
        return unknown


class _Reads(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.tracked: dict[int, torch.Tensor] = {}

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        for x in parts([args, kwargs]):
            if isinstance(x, torch.Tensor) and not isinstance(x, FakeTensor) and x.requires_grad:
                self.tracked[id(x)] = x
        return function(*args, **(kwargs or {}))


def tracked_tensors_read_by(run: Callable[[], object]) -> list[torch.Tensor]:
    """Those that require grad. Nothing is computed, written or drawn."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv  # It imports SymPy.

    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    # It stops where it would need the data, and so does torch's own `cond`.
    with suppress(Exception), torch.no_grad(), mode, (reads := _Reads()):
        run()
    return list(reads.tracked.values())
