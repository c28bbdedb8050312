"""What the compiler needs to know of a torch tensor or a NumPy array, and how to guard the rest."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lampwork.hosts.numpy.foreign import is_foreign
from lampwork.hosts.torch.loaded import HostTensor, is_torch_tensor
from lampwork.hosts.torch.values import is_tensor
from lampwork.ir.containers import parts
from lampwork.ir.dtypes import DType
from lampwork.ops.symbolic.host_objects import NeedsTorch
from lampwork.runtime.native.binding import Host
from lampwork.runtime.native.support import support_library
from lampwork.runtime.python_code import PythonCode


class Array(NamedTuple):
    host: Host
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    address: int

    @property
    def span(self) -> range:
        """The bytes from its first element in memory to its last."""
        reaches = [
            (n - 1) * s * self.dtype.itemsize for n, s in zip(self.shape, self.strides, strict=True)
        ]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        high = self.address + sum(reach for reach in reaches if reach > 0) + self.dtype.itemsize
        return range(0) if 0 in self.shape else range(low, high)


class Unguardable(NeedsTorch):
    """No guard can tell such a call from an ordinary one, so the verdict must not be kept."""

    lasts: Callable[[], object] | None = None  # Whether its cause, a mode, is still there.


def is_awkward(array: object) -> bool:
    """Whether it is a NumPy array of which native code can only take a copy."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufc":
        return False
    is_whole = all(stride % array.itemsize == 0 for stride in array.strides)
    # NumPy asks only that a complex number be aligned as its parts are.
    is_whole &= array.dtype.kind != "c" or array.ctypes.data % array.itemsize == 0
    return not (array.dtype.isnative and array.flags.aligned and is_whole)


def tidied(array: np.ndarray) -> np.ndarray:
    return array.astype(array.dtype.newbyteorder("="), order="C")


def check_apart(a: np.ndarray, b: np.ndarray) -> None:
    """One of these is written, and one is passed as a copy, so neither would see the other."""
    if np.shares_memory(a, b):
        raise ValueError("an array that is written overlaps one that is unaligned or byte-swapped")


def describe(tensor: HostTensor) -> Array | None:
    """None for a tensor that only torch can compute with, such as a sparse one."""
    if isinstance(tensor, np.ndarray):
        dtype = DType.from_numpy(tensor.dtype)
        if dtype is None or not dtype.is_held:
            return None
        strides = tuple(stride // tensor.itemsize for stride in tensor.strides)
        return Array(Host.NUMPY, dtype, tensor.shape, strides, tensor.ctypes.data)
    from lampwork.hosts.torch import tensors

    if type(tensor) not in tensors.PLAIN_CLASSES:
        raise NeedsTorch(f"{type(tensor).__name__} is a subclass of Tensor, with rules of its own")
    if not tensor.is_cpu:
        raise NeedsTorch(f"a tensor is on {tensor.device}, and native code runs on the CPU")
    if tensors.lacks_ordinary_storage(tensor):
        raise Unguardable("a tensor has no ordinary storage")
    if (dtype := tensors.native_dtype(tensor)) is None:
        return None
    return Array(Host.TORCH, dtype, tuple(tensor.shape), tensor.stride(), tensor.data_ptr())


def kind_guard(code: PythonCode, name: str, tensor: HostTensor, with_shape: bool) -> str:
    """In Python, the part of a tensor's guard that native code makes when there is any."""
    facts = ["dtype", "shape" if with_shape else "ndim"]
    if not isinstance(tensor, np.ndarray):
        facts += ["device", "layout"]
    tests = [f"{name}.{fact} == {code.constant(getattr(tensor, fact))}" for fact in facts]
    if not isinstance(tensor, np.ndarray):
        tests.append(f"{name}.is_neg() is {tensor.is_neg()}")
        tests += [f"{name}.is_conj() is {tensor.is_conj()}"] if tensor.is_complex() else []
    return " and ".join(tests)


def host_of(value: object) -> Host | None:
    """Whose tensors a call passes: torch's, if it passes any of those."""
    tensors = [part for part in parts(value) if is_tensor(part) or is_foreign(part)]
    if not tensors:
        return None
    return Host.TORCH if any(map(is_torch_tensor, tensors)) else Host.NUMPY


def grad_mode_test() -> Callable[[], bool]:
    return support_library().torch().grad_is_enabled


def guard_modes(code: PythonCode) -> tuple[str, bool]:
    """The test that torch's operators have their ordinary meaning, as they must have now, and
    whether it lets autocast through."""
    from lampwork.hosts.torch import modes

    if reason := modes.foreign_mode():
        refusal = Unguardable(reason)
        refusal.lasts = modes.foreign_mode
        raise refusal
    if modes.is_in_forward_mode():
        raise Unguardable("forward-mode differentiation is on")
    is_autocast_on = bool(modes.is_any_autocast_on())
    test = modes.foreign_mode if is_autocast_on else support_library().torch().any_mode_is_active
    return f"not {code.call(test)} and {modes.outside_forward_mode(code.constant)}", is_autocast_on


def of_numbers(items: Sequence[object]) -> np.ndarray | None:
    """None unless they are all floats, or all ints that fit in 64 bits."""
    if not items or (kind := type(items[0])) not in (int, float):
        return None
    try:
        is_uniform = operator.countOf(map(type, items), kind) == len(items)
        return np.fromiter(items, np.dtype(kind), len(items)) if is_uniform else None
    except OverflowError:
        return None
