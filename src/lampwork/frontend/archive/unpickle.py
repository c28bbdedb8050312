"""Reads the pickles that TorchScript writes. It imports nothing and calls nothing that they name.

A global is kept as its name, and means something only to the few opcodes that look it up here.
"""

from __future__ import annotations

import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from lampwork.frontend.archive.code import ArchiveModule, Code
from lampwork.frontend.archive.dialect import is_special
from lampwork.frontend.archive.tensors import STORAGE_TYPES, Storage, Tensors
from lampwork.ir.dtypes import Device
from lampwork.ops.builtins_objects import ArchiveObject

DEEPEST_NESTING = 100
# A value counts each time that it is reached, so sharing cannot make a small file a huge tree.
_VALUES_PER_BYTE, _FREE_VALUES = 16, 1_000_000

_LITERALS = frozenset(
    {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
)
_SINGLETONS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LIST_BUILDERS = ("intlist", "doublelist", "boollist", "tensorlist")

RestoreState = Callable[[Any, Any], object]


@dataclass(frozen=True, slots=True)
class _Global:
    name: str


class Unpickler:
    def __init__(self, code: Code, tensors: Tensors, folder: str, restore: RestoreState) -> None:
        """`restore` runs an object's `__setstate__`."""
        self._code, self._tensors, self._folder, self._restore = code, tensors, folder, restore
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._values_left = _FREE_VALUES
        self._functions: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": lambda: {},
            "builtins.complex": lambda real, imaginary: complex(float(real), float(imaginary)),
            "torch.device": Device.parse,
            "torch._utils._rebuild_tensor_v2": tensors.view,
            "torch._utils._rebuild_qtensor": tensors.quantized,
            "torch.jit._pickle.restore_type_tag": lambda value, _: value,
            **{f"torch.jit._pickle.build_{kind}": lambda items: items for kind in _LIST_BUILDERS},
        }

    def load(self, data: bytes) -> Any:
        self._values_left += _VALUES_PER_BYTE * len(data)
        for opcode, argument, _ in pickletools.genops(data):
            self._step(opcode.name, argument)
        return self._checked(self._stack.pop())

    def _step(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        if opcode in _LITERALS:
            stack.append(argument)
        elif opcode in _SINGLETONS:
            stack.append(_SINGLETONS[opcode])
        elif opcode in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif opcode in ("BINPUT", "LONG_BINPUT"):
            self._memo[argument] = stack[-1]
        elif opcode == "MARK":
            self._marked.append(stack)
            self._stack = []
        elif opcode in ("TUPLE", "APPENDS", "SETITEMS"):
            self._stack = self._marked.pop()
            self._collect(opcode, stack)
        elif opcode in ("TUPLE1", "TUPLE2", "TUPLE3"):
            stack.append(tuple([stack.pop() for _ in range(int(opcode[-1]))][::-1]))
        elif opcode in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if opcode == "EMPTY_LIST" else {})
        elif opcode == "GLOBAL":
            stack.append(_Global(argument.replace(" ", ".")))
        elif opcode == "BINPERSID":
            stack.append(self._storage(*stack.pop()))
        elif opcode in ("REDUCE", "NEWOBJ", "BUILD"):
            top = stack.pop()
            action = {"REDUCE": self._reduce, "NEWOBJ": self._create, "BUILD": self._build}[opcode]
            stack.append(action(stack.pop(), top))
        elif opcode not in ("PROTO", "STOP"):
            raise ValueError(f"TorchScript never writes the pickle opcode {opcode}")

    def _collect(self, opcode: str, items: list[Any]) -> None:
        if opcode == "TUPLE":
            self._stack.append(tuple(items))
        elif opcode == "APPENDS":
            list.extend(self._stack[-1], items)
        elif any(isinstance(key, tuple) for key in items[::2]):
            raise ValueError("a dict's key is a tuple")
        else:
            dict.update(self._stack[-1], zip(items[::2], items[1::2], strict=True))

    def _storage(self, tag: Any, kind: Any, key: Any, location: Any, *_: Any) -> Storage:
        dtype = STORAGE_TYPES.get(kind.name.removeprefix("torch.").removesuffix("Storage"))
        if tag != "storage" or dtype is None or type(key) is not str or type(location) is not str:
            raise ValueError(f"a storage is malformed, or of the unknown type {kind.name}")
        return self._tensors.storage(f"{self._folder}/{key}", dtype, location)

    def _reduce(self, callee: Any, arguments: Any) -> Any:
        if callee.name in self._functions:
            return self._functions[callee.name](*arguments)
        cls = self._class(callee)
        if issubclass(cls, Enum) and not isinstance(arguments, list | tuple | dict):
            return cls(arguments)
        if issubclass(cls, tuple):
            return cls(*arguments)
        raise ValueError(f"{callee.name} cannot be called")

    def _class(self, named: _Global) -> type:
        if not named.name.startswith("__torch__."):
            raise ValueError(
                f"it names the Python object {named.name}, and a model may run no Python"
            )
        return self._code.find_class(named.name)

    def _create(self, named: Any, _: Any) -> Any:
        return object.__new__(self._class(named))

    def _build(self, instance: Any, state: Any) -> Any:
        if not isinstance(instance, ArchiveObject) or isinstance(instance, Enum | tuple):
            raise ValueError("state is given to something that is not an object")
        if "__setstate__" in instance.__methods__:
            self._restore(instance, self._checked(state))
        elif all(type(name) is str and not is_special(name) for name in dict.keys(state)):
            vars(instance).update(state)
        else:
            raise ValueError("an attribute has a name that is reserved")
        if isinstance(instance, ArchiveModule):
            vars(instance).setdefault("training", True)
            for name in instance.__parameters__:
                self._tensors.mark_as_parameter(vars(instance).get(name))
        return instance

    def _checked(self, root: Any) -> Any:
        """Refuse what is cyclic, too deep, too large as a tree, or not a value at all."""
        level = [root]
        for _ in range(DEEPEST_NESTING):
            below: list[Any] = []
            for value in level:
                if isinstance(value, _Global | Storage):
                    raise ValueError(f"{getattr(value, 'name', 'a storage')} is used as a value")
                items = _items_of(value)
                self._values_left -= len(items)
                if self._values_left < 0:
                    raise ValueError("its data is too large once shared parts are counted")
                below += items
            if not (level := below):
                return root
        raise ValueError(f"its data nests more than {DEEPEST_NESTING} deep")


def _items_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return [*value, *value.values()]
    is_object = isinstance(value, ArchiveObject) and not isinstance(value, Enum)
    return list(vars(value).values()) if is_object else ()
