"""Takes the arrays of other libraries, such as JAX's, as NumPy arrays on the same memory."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from lampwork.hosts.torch.values import is_tensor


def is_foreign(value: object) -> bool:
    """Whether it offers DLPack, and is neither NumPy's nor torch's."""
    return hasattr(type(value), "__dlpack__") and not is_tensor(value)


def as_array(foreign: Any) -> np.ndarray:
    try:
        return np.from_dlpack(foreign)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(
            f"this {type(foreign).__name__} cannot be used as a tensor ({error}). Pass a torch "
            "tensor, or an array that is on the CPU and has one of NumPy's dtypes."
        ) from error


def adopted(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """With an array for each foreign one. A list or dict is left alone, since the caller must see
    what is done to it."""
    items = [as_array(x) if is_foreign(x) else adopted(x) if type(x) is tuple else x for x in args]
    return args if all(map(operator.is_, items, args)) else tuple(items)


def refuse_mask(array: object) -> None:
    """Any other subclass of ndarray is taken as its data, as by `torch.from_numpy`."""
    # Importing `numpy.ma` takes time, which a plain array need not pay.
    is_subclass = isinstance(array, np.ndarray) and type(array) is not np.ndarray
    if is_subclass and isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask. Pass its `filled()` or its `data`.")
