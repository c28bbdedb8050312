"""The plain values of a `.pt2` file's JSON. Its numbers for dtypes and layouts are its own."""

from __future__ import annotations

from typing import Any

from lampwork.formats.lamp.graphs import Json, typed
from lampwork.ir.dtypes import Device, DType, Layout, MemoryFormat

_DTYPES = {
    **{dtype + 1: dtype for dtype in DType if 0 <= dtype <= DType.BOOL},
    13: DType.BFLOAT16, 28: DType.UINT16, 29: DType.FLOAT8_E4M3FN, 30: DType.FLOAT8_E5M2,
    31: DType.FLOAT8_E4M3FNUZ, 32: DType.FLOAT8_E5M2FNUZ, 34: DType.UINT32, 35: DType.UINT64,
}  # fmt: skip
_LAYOUTS = {
    1: Layout.SPARSE_COO, 2: Layout.SPARSE_CSR, 3: Layout.SPARSE_CSC, 4: Layout.SPARSE_BSR,
    5: Layout.SPARSE_BSC, 7: Layout.STRIDED,
}  # fmt: skip
_MEMORY_FORMATS = {
    1: MemoryFormat.CONTIGUOUS_FORMAT, 2: MemoryFormat.CHANNELS_LAST,
    3: MemoryFormat.CHANNELS_LAST_3D, 4: MemoryFormat.PRESERVE_FORMAT,
}  # fmt: skip
_ENUMS: dict[str, dict[int, Any]] = {
    "as_scalar_type": _DTYPES,
    "as_layout": _LAYOUTS,
    "as_memory_format": _MEMORY_FORMATS,
}
_AS_THEY_ARE = {"as_int": int, "as_bool": bool, "as_string": str}


def chosen(union: Json) -> tuple[str, Json]:
    """A union is an object with one key, which says what it holds."""
    if len(typed(union, dict)) != 1:
        raise ValueError("it is malformed: a union does not have exactly one member")
    ((tag, content),) = union.items()
    return tag, content


def constant(tag: str, content: Json) -> Any:
    if tag in _AS_THEY_ARE:
        return typed(content, _AS_THEY_ARE[tag])
    if tag in _ENUMS:
        if content not in _ENUMS[tag]:
            raise ValueError(f"it has a {tag[3:]} that is unknown ({content!r:.20})")
        return _ENUMS[tag][content]
    match tag:
        case "as_none":
            return None
        case "as_float":  # An infinity or a NaN is a string.
            return float(content)
        case "as_complex":
            return complex(float(content["real"]), float(content["imag"]))
        case "as_device":
            index = content.get("index")
            return Device(typed(content["type"], str), index and typed(index, int))
    raise ValueError(f"it has an argument of the kind `{tag:.40}`, which cannot be read")
