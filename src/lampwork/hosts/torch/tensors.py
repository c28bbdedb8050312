"""What the runtime needs to know of a torch tensor beyond its public attributes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

from lampwork.hosts.torch.constants import from_torch
from lampwork.ir.dtypes import DType

PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)

# The public function is a wrapper that takes as long again.
increment_versions: Callable[[Iterable[torch.Tensor]], None] = getattr(
    torch._C, "_increment_version", torch.autograd.graph.increment_version
)


def is_of_subclass(value: object) -> bool:
    return isinstance(value, torch.Tensor) and type(value) not in PLAIN_CLASSES


def handles_functions_itself(value: object) -> bool:
    """Whether it is a tensor whose class has written its own `__torch_function__`."""
    bases = type(value).__mro__ if is_of_subclass(value) else ()
    first = next((base for base in bases if "__torch_function__" in vars(base)), torch.Tensor)
    return first not in PLAIN_CLASSES and isinstance(vars(first)["__torch_function__"], classmethod)


def is_overridden(operands: Sequence[object]) -> bool:
    """Whether a subclass among them, or a function mode, has a say in what functions do."""
    return bool(torch.overrides.has_torch_function(operands))


def storage_address(tensor: torch.Tensor) -> int | None:
    """None if it has no storage, or is a subclass that only wraps other tensors."""
    try:
        return int(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return None


def has_storage(tensor: torch.Tensor) -> bool:
    """False for a sparse or opaque tensor, and for the wrappers of `torch.func`."""
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def lacks_ordinary_storage(tensor: torch.Tensor) -> bool:
    """Whether it looks like a dense tensor, and is not."""
    return bool(tensor.is_nested or (tensor.layout is torch.strided and not has_storage(tensor)))


def native_dtype(tensor: torch.Tensor) -> DType | None:
    """None unless its memory holds its values, by strides, in a dtype that native code has."""
    dtype = from_torch(tensor.dtype)
    is_plain = tensor.layout is torch.strided and not (tensor.is_neg() or tensor.is_conj())
    return dtype if is_plain and isinstance(dtype, DType) and dtype.is_held else None


def is_only_its_elements(tensor: torch.Tensor) -> bool:
    """Whether its deep copy would have no attribute, gradient or shared storage to keep."""
    if type(tensor) is torch.nn.Parameter:
        return True
    if not (count_users := getattr(torch._C, "_storage_Use_Count", None)):
        return False
    storage = tensor.untyped_storage()
    is_alone = count_users(storage._cdata) == 2  # The tensor, and `storage`.
    return is_alone and not tensor.requires_grad and tensor.grad is None and not vars(tensor)


def random_state_restorer() -> Callable[[], None]:
    return partial(torch.set_rng_state, torch.get_rng_state())


def restorer(tensor: torch.Tensor) -> Callable[[], None] | None:
    """A function that gives a tensor its present contents and version again."""
    if tensor.layout is not torch.strided or tensor.is_meta:
        return None
    if tensor.dtype in (torch.quint4x2, torch.quint2x4):  # No operator copies or changes these.
        return None
    if hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested:
        parts = [restorer(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
        return partial(_call_each, [part for part in parts if part])
    if tensor.is_quantized or tensor.is_nested:
        return partial(tensor.data.copy_, tensor.detach().clone())
    version = 0 if tensor.is_inference() else tensor._version
    return partial(_restore, tensor, tensor.data, tensor.detach().clone(), version)


def _call_each(functions: list[Callable[[], None]]) -> None:
    for function in functions:
        function()


def _restore(tensor: torch.Tensor, place: torch.Tensor, saved: torch.Tensor, version: int) -> None:
    if not tensor.is_set_to(place) and tensor.numel():
        tensor.data = place
    # Batch norm changes its statistics and leaves their version as it was.
    if tensor.is_inference() or tensor._version != version or not torch.equal(tensor, saved):
        distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
        with torch.inference_mode(tensor.is_inference()):
            tensor.data[distinct] = saved[distinct]
        if not tensor.is_inference():
            torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
