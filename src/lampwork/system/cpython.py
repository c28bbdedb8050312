"""The few functions of CPython's C API that are called from Python, and raw words of memory."""

from __future__ import annotations

import ctypes

_OBJECT, _ADDRESS, _TEXT = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p
_API = ctypes.pythonapi

keep_for_ever = ctypes.PYFUNCTYPE(None, _OBJECT)(("Py_IncRef", _API))
new_builtin = ctypes.PYFUNCTYPE(_OBJECT, _ADDRESS, _OBJECT, _ADDRESS)(("PyCFunction_NewEx", _API))
new_capsule = ctypes.PYFUNCTYPE(_OBJECT, _ADDRESS, _TEXT, _ADDRESS)(("PyCapsule_New", _API))
open_capsule = ctypes.PYFUNCTYPE(_ADDRESS, _OBJECT, _TEXT)(("PyCapsule_GetPointer", _API))

METH_FASTCALL = 0x80


class MethodDefinition(ctypes.Structure):
    _fields_ = (("name", _TEXT), ("function", _ADDRESS), ("flags", ctypes.c_int), ("doc", _TEXT))


def word(address: int, index: int = 0) -> ctypes.c_uint64:
    """One word of the array at `address`, to read or to write."""
    return ctypes.c_uint64.from_address(address + index * ctypes.sizeof(ctypes.c_uint64))
