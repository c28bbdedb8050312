"""What a file holds in the place of a call that a compiled program leaves to Python.

These are the callees that TorchScript can save too, and the rest of `math` and `cmath`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from lampwork.formats.torchscript.code import library
from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.hosts.torch.torchscript import private_builtins
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.literals import DTYPES_BY_SPELLING
from lampwork.ops.builtins.scalars import LIBRARY_FUNCTIONS
from lampwork.ops.torch_size import Size

Substitute = Callable[[Builder, Sequence[Value], Keywords], Value]


def substitute_for(callee: object) -> Substitute | None:
    # Importing `torch.compile`'s machinery puts a wrapper in the place of this one.
    original = torch.random.manual_seed if callee is torch.manual_seed else callee
    return _SUBSTITUTES.get(id(original))


def _operator(kind: str, builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    return builder.emit(kind, *args, named=named)


def _from_library(name: str, builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    return builder.emit(Kind.LIBRARY_CALL, builder.constant(name), *args, named=named)


def _restated(name: str, builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    return library().restatement(name).call(builder, args, named)


def _infer_size(builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    return builder.emit(Kind.SIZE, builder.emit("aten::_infer_size", *args, named=named))


def _legacy_tensor(
    dtype: DType | None, builder: Builder, args: Sequence[Value], named: Keywords
) -> Value:
    """`torch.LongTensor` and its like. `torch.Tensor` has the default dtype."""
    is_shape = builder.operator(Kind.ISINSTANCE, args[0], builder.constant(Size)) if args else None
    inputs = [builder.tuple(args), builder.constant(dtype), is_shape or builder.constant(False)]
    return _restated("legacy_tensor", builder, inputs, named)


infer_size, unwrap_optional = private_builtins()
_LEGACY_CLASSES = {
    getattr(torch, f"{name}Tensor"): dtype
    for name, dtype in DTYPES_BY_SPELLING.items()
    if dtype.is_native
}
_BY_CALLEE: dict[object, Substitute] = {
    **{function: partial(_from_library, name) for name, function in LIBRARY_FUNCTIONS.items()},
    infer_size: _infer_size,
    unwrap_optional: partial(_restated, "unwrap_optional"),
    **{cls: partial(_legacy_tensor, dtype) for cls, dtype in _LEGACY_CLASSES.items()},
    torch.Tensor: partial(_legacy_tensor, None),
    complex: partial(_operator, "aten::Complex"),
    torch.random.manual_seed: partial(_operator, "aten::manual_seed"),
    torch.Generator: partial(_operator, "aten::Generator"),
    torch.autograd.profiler.record_function: partial(_restated, "new_record_function"),
}
# By identity, since a callee need not be hashable.
_SUBSTITUTES = {id(callee): substitute for callee, substitute in _BY_CALLEE.items()}
