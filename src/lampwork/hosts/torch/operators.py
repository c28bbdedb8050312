"""Runs one tensor operator on torch, through the same entry point that eager code would use."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from lampwork.hosts.torch import storages
from lampwork.hosts.torch.constants import from_torch
from lampwork.hosts.torch.schemas import (
    MEAN_REDUCTION,
    omits_reduction,
    operator_exists,
    packet,
    python_bindings,
    schemas,
)
from lampwork.hosts.torch.values import to_operand, to_torch
from lampwork.ir.dtypes import DType, Layout, MemoryFormat
from lampwork.ir.kinds import Kind
from lampwork.ir.schema import Schema, kind_of_constant
from lampwork.ops.builtins import scalars

Runner = Callable[..., Any]

_ENUMS: dict[str, Any] = {"ScalarType": DType, "Layout": Layout, "MemoryFormat": MemoryFormat}
_PLANS_KEPT = 8192


def _set_item(tensor: Any, index: Any, value: Any) -> Any:
    tensor[index] = value
    return tensor


def _size(tensor: Any, dim: int | None = None) -> Any:
    return list(tensor.shape) if dim is None else tensor.size(dim)


def _stride(tensor: Any, dim: int | None = None) -> Any:
    return list(tensor.stride()) if dim is None else tensor.stride(dim)


def _grad(
    outputs: object,
    inputs: object,
    grad_outputs: object = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> Any:
    arguments = (outputs, inputs, grad_outputs, retain_graph, create_graph)
    return list(torch.autograd.grad(*arguments, allow_unused=allow_unused))


def _attribute(name: str) -> Runner:
    return lambda tensor: from_torch(getattr(tensor, name))


def _number_to_tensor(number: object) -> Any:
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)


_ATTRIBUTES = (
    "dtype", "device", "layout", "data", "grad", "requires_grad", "is_cuda", "is_cpu", "is_xpu",
    "is_mps", "is_meta", "is_sparse", "is_sparse_csr", "is_quantized", "is_mkldnn", "is_nested",
)  # fmt: skip
_DIRECT: dict[str, Runner] = {
    **{f"prim::{name}": _attribute(name) for name in _ATTRIBUTES},
    "aten::is_leaf": _attribute("is_leaf"),
    "aten::grad": _grad,
    "aten::size": _size,
    "aten::stride": _stride,
    "aten::len": len,
    "aten::list": list,
    Kind.TUPLE: tuple,
    Kind.RANGE: range,
    Kind.REVERSED: lambda tensor: list(reversed(tensor)),
    Kind.UNPACK_STARRED: lambda t, i, n: (*t[:i], list(t[i : len(t) - n]), *t[len(t) - n :]),
    Kind.PRODUCT: lambda tensor: tensor.prod(0),
    "aten::sorted": sorted,
    "aten::__getitem__": operator.getitem,
    Kind.TUPLE_INDEX: operator.getitem,
    "aten::_set_item": _set_item,
    "aten::__contains__": operator.contains,
    "aten::tolist": torch.Tensor.tolist,
    Kind.TO_LIST: lambda tensor, *_: tensor.tolist(),
    "aten::ScalarImplicit": torch.Tensor.item,
    Kind.NUM_TO_TENSOR: _number_to_tensor,
    Kind.STORAGE_BYTES: storages.storage_bytes,
    Kind.CLEAR_STORAGE: storages.clear_storage,
    "aten::get_default_dtype": lambda: from_torch(torch.get_default_dtype()),
}
# With no further arguments these are Python's operators, which take a number on either side.
_PYTHON_OPERATORS: dict[str, Runner] = {
    kind: function
    for kind, function in (scalars.ARITHMETIC | scalars.AUGMENTED | scalars.COMPARISONS).items()
    if kind.removeprefix("aten::") not in (*scalars.MATH_FUNCTIONS, "round", "ScalarImplicit")
}


def can_run(kind: str) -> bool:
    return kind in _DIRECT or kind in _PYTHON_OPERATORS or operator_exists(kind)


def run(kind: str, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    args = [arg if isinstance(arg, torch.Tensor) else to_operand(arg) for arg in args]
    kwargs = {name: to_operand(value) for name, value in kwargs.items()} if kwargs else kwargs
    return runner(kind, args, kwargs)(*args, **kwargs)


def runner(kind: str, args: Sequence[object], kwargs: Mapping[str, object]) -> Runner:
    """The function that runs an operator on torch's values of these types."""
    if direct := _DIRECT.get(kind):
        return direct
    if len(args) <= 2 and not kwargs and kind in _PYTHON_OPERATORS:
        return _PYTHON_OPERATORS[kind]
    named = tuple((name, _kind_of(value)) for name, value in kwargs.items())
    plan = _plan(kind, tuple(map(_kind_of, args)), named)
    return plan.chosen or plan if isinstance(plan, _Candidates) else plan


def _kind_of(value: object) -> Any:
    """What choosing an overload depends on. A list is the tuple of its items' distinct kinds."""
    if isinstance(value, torch.Tensor):
        return "Tensor"
    if isinstance(value, list | tuple):
        return tuple({_kind_of(item): None for item in value})
    return kind_of_constant(from_torch(value)) or type(value).__name__


@lru_cache(_PLANS_KEPT)
def _plan(kind: str, args: tuple[Any, ...], named: tuple[tuple[str, Any], ...]) -> Runner:
    namespace, _, name = kind.partition("::")
    if namespace != "aten":
        library = getattr(torch.ops, namespace)
        return lambda *args, **kwargs: getattr(library, name)(*args, **kwargs)
    fitting = [s for s in schemas(kind) if s.bind(args, dict(named), _as_kind) is not None]
    as_python = [s for s in fitting if not _is_torchscript_spelling(s, args, named)]
    if fitting and not as_python:
        return partial(_call_overload, fitting[0])
    candidates = python_bindings(name)
    # `torch.ops` would take a bool for an int, which eager code may not pass.
    if fitting or not candidates or "bool" not in (*args, *dict(named).values()):
        candidates.append(packet(kind))
    gives_list = any(r.is_list for s in as_python[:1] or schemas(kind) for r in s.results)
    call: Runner = _Candidates(candidates)
    if omits_reduction(kind, len(args), dict(named)):
        call = partial(call, reduction=MEAN_REDUCTION)
    return partial(_as_list, call) if gives_list else call


def _as_kind(kind: object) -> str:
    return kind if isinstance(kind, str) else ""


def _is_torchscript_spelling(
    schema: Schema, args: Sequence[object], named: Sequence[tuple[str, Any]]
) -> bool:
    """Whether the call passes an int for a dtype, or a keyword-only argument by position."""
    by_name = {parameter.name: parameter for parameter in schema.parameters}
    given = [*zip(schema.parameters, args, strict=False)]
    for position, (parameter, kind) in enumerate(given):
        if parameter.is_list and parameter.type == "int" and kind == "int" and not parameter.length:
            given = given[:position]  # The remaining arguments are this list, spread.
            break
    if any(parameter.keyword_only for parameter, _ in given):
        return True
    given += [(by_name[name], kind) for name, kind in named if name in by_name]
    return any(kind == "int" and (p.type in _ENUMS or p.name == "dtype") for p, kind in given)


def _call_overload(schema: Schema, /, *args: object, **kwargs: object) -> Any:
    values = dict(zip((p.name for p in schema.parameters), args, strict=False)) | kwargs
    for parameter in schema.parameters:
        if parameter.type in _ENUMS and type(values.get(parameter.name)) is int:
            values[parameter.name] = to_torch(_ENUMS[parameter.type](values[parameter.name]))
    leading = [p.name for p in schema.parameters[: len(args)] if not p.keyword_only]
    positional = [values.pop(name) for name in leading]
    overload = getattr(packet(schema.name), schema.overload or "default")
    return overload(*positional, **values)


class _Candidates:
    """A function and a method of one name take different arguments: only the method spreads."""

    def __init__(self, candidates: list[Runner]) -> None:
        self._candidates = candidates
        self.chosen: Runner | None = None  # Python's binding that has taken these types.

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        refusal = None
        for candidate in [self.chosen, *self._candidates] if self.chosen else self._candidates:
            is_packet = isinstance(candidate, torch._ops.OpOverloadPacket)
            try:
                result = candidate(*args, **kwargs)
            except TypeError as error:
                refusal = refusal or error
            except RuntimeError:
                # `torch.ops` says that arguments do not fit with this type, and less clearly.
                if refusal is None or not is_packet:
                    raise
            else:
                self.chosen = self.chosen if is_packet else candidate
                return result
        assert refusal is not None
        raise refusal


def _as_list(call: Runner, /, *args: object, **kwargs: object) -> Any:
    result = call(*args, **kwargs)
    return list(result) if type(result) is tuple else result
