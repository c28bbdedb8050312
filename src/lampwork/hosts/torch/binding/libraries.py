"""The functions that torch's shared libraries export."""

from __future__ import annotations

import ctypes
from functools import cache

import torch


@cache
def libraries() -> ctypes.CDLL:
    """A search goes on through the libraries that the extension depends on."""
    return ctypes.CDLL(torch._C.__file__)


def address_of(name: str) -> int:
    """Zero if there is no such function."""
    try:
        return ctypes.cast(libraries()[name], ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0
