"""Element types, devices and layouts, numbered as TorchScript numbers them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import TypeGuard

import numpy as np


class _Code(IntEnum):
    """TorchScript spells these as ints. In Python they are objects, which are true."""

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"torch.{self.name.lower()}"

    __str__ = __repr__


class DType(_Code):
    """A tensor's element type. Each lower-cased name is the one that torch uses."""

    INDEX = -1  # A size, an address or a Python int: never an element, and it never wraps.
    UINT8 = 0
    INT8 = 1
    INT16 = 2
    INT32 = 3
    INT64 = 4
    FLOAT16 = 5
    FLOAT32 = 6
    FLOAT64 = 7
    COMPLEX32 = 8
    COMPLEX64 = 9
    COMPLEX128 = 10
    BOOL = 11
    QINT8 = 12
    QUINT8 = 13
    QINT32 = 14
    BFLOAT16 = 15
    QUINT4X2 = 16
    # Generated code holds none of these, but a file may, and torch computes on them.
    FLOAT8_E5M2 = 23
    FLOAT8_E4M3FN = 24
    FLOAT8_E5M2FNUZ = 25
    FLOAT8_E4M3FNUZ = 26
    UINT16 = 27
    UINT32 = 28
    UINT64 = 29

    @cached_property
    def is_floating(self) -> bool:
        return "FLOAT" in self.name

    @cached_property
    def is_complex(self) -> bool:
        return "COMPLEX" in self.name

    @cached_property
    def is_inexact(self) -> bool:
        return self.is_floating or self.is_complex

    @cached_property
    def part(self) -> DType:
        """The type of a complex number's real part. Any other type is its own."""
        return DType[f"FLOAT{4 * self.itemsize}"] if self.is_complex else self

    @cached_property
    def paired(self) -> DType:
        """The complex type whose parts are of this one, which is float32, float64 or complex."""
        return DType[f"COMPLEX{16 * self.part.itemsize}"]

    @cached_property
    def is_half(self) -> bool:
        return self in (DType.FLOAT16, DType.BFLOAT16)

    @cached_property
    def is_integer(self) -> bool:
        return self <= DType.INT64

    @cached_property
    def is_signed(self) -> bool:
        return not self.name.startswith(("UINT", "BOOL"))

    @cached_property
    def is_native(self) -> bool:
        """Whether generated code can hold elements of this type."""
        return (self.is_floating and self.itemsize > 1) or self.is_integer or self is DType.BOOL

    @cached_property
    def is_held(self) -> bool:
        """Whether generated code can hold tensors of this type, if only as pairs of elements."""
        return self.is_native or self in (DType.COMPLEX64, DType.COMPLEX128)

    @cached_property
    def stored(self) -> DType:
        """The type of a quantized type's integers. Any other type is its own."""
        return DType.UINT8 if self is DType.QUINT4X2 else DType[self.name.removeprefix("Q")]

    @cached_property
    def itemsize(self) -> int:
        bits = "".join(filter(str.isdigit, self.stored.name.partition("_")[0]))
        return int(bits) // 8 if bits else 8 if self is DType.INDEX else 1

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or boolean type."""
        if self in (DType.UINT8, DType.BOOL):
            return 0, 255 if self is DType.UINT8 else 1
        half = 1 << (8 * self.itemsize - 1)
        return -half, half - 1

    @cached_property
    def numpy(self) -> np.dtype[np.generic]:
        """The bits of a type that NumPy lacks travel in a field of that name."""
        name = self.stored.name.lower()
        is_foreign = name.startswith(("bfloat", "float8_"))
        return np.dtype([(name, f"u{self.itemsize}")] if is_foreign else name)

    @staticmethod
    def from_numpy(dtype: np.dtype[np.generic]) -> DType | None:
        if not dtype.names:
            return DType.__members__.get(dtype.name.upper())
        return next((x for x in DType if x >= DType.BFLOAT16 and x.numpy == dtype), None)


def is_numpy_number(value: object) -> TypeGuard[np.generic]:
    """Whether it is one of NumPy's scalars, whose value a Python bool, int or float can hold."""
    return isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8


class MemoryFormat(_Code):
    CONTIGUOUS_FORMAT = 0
    PRESERVE_FORMAT = 1
    CHANNELS_LAST = 2
    CHANNELS_LAST_3D = 3


class Layout(_Code):
    STRIDED = 0
    SPARSE_COO = 1
    SPARSE_CSR = 2
    SPARSE_CSC = 4
    SPARSE_BSR = 5
    SPARSE_BSC = 6


@dataclass(frozen=True, slots=True)
class Device:
    type: str
    index: int | None = None

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type={self.type!r}{f', index={self.index}' * (self.index is not None)})"

    @staticmethod
    def parse(text: str) -> Device:
        kind, _, index = text.partition(":")
        return Device(kind, int(index) if index else None)


CPU = Device("cpu")
