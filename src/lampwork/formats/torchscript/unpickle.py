"""Reads the pickles that TorchScript writes. It imports nothing and calls nothing that they name.

A global is kept as its name, and means something only to the few opcodes that look it up here.
"""

from __future__ import annotations

import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from lampwork.formats.classes import ArchiveModule
from lampwork.formats.nesting import Allowance, items_of
from lampwork.formats.tensors import STORAGE_TYPES, Storage, Tensors
from lampwork.formats.torchscript.code import Code
from lampwork.formats.torchscript.container import Container
from lampwork.ir.dtypes import Device, DType
from lampwork.ops.builtins.objects import ArchiveObject, is_special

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
    def __init__(
        self, container: Container, code: Code, tensors: Tensors, name: str, restore: RestoreState
    ) -> None:
        """It reads the member `name`.pkl. `restore` runs an object's `__setstate__`."""
        self._container, self._code, self._tensors = container, code, tensors
        self._folder, self._restore = name, restore
        self._data = container.read(f"{name}.pkl")
        self._allowance = Allowance(len(self._data), _parts_of)
        self._storages: dict[str, Storage] = {}
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._functions: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": lambda: {},
            "builtins.complex": lambda real, imaginary: complex(float(real), float(imaginary)),
            "torch.device": Device.parse,
            "torch._utils._rebuild_tensor_v2": tensors.view,
            "torch._utils._rebuild_qtensor": tensors.quantized,
            "torch.jit._pickle.restore_type_tag": lambda value, _: value,
            **{f"torch.jit._pickle.build_{kind}": lambda items: items for kind in _LIST_BUILDERS},
        }

    def load(self) -> Any:
        for opcode, argument, _ in pickletools.genops(self._data):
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
        if key not in self._storages:
            self._storages[key] = self._read_storage(f"{self._folder}/{key}", dtype, location)
        if self._storages[key].array.dtype != dtype.numpy:
            raise ValueError(f"the storage {key} is used with two element types")
        return self._storages[key]

    def _read_storage(self, member: str, dtype: DType, location: str) -> Storage:
        container = self._container
        data = self._tensors.copy_of(container.read(member), dtype, container.byte_order)
        return self._tensors.storage(data, dtype, location)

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
        self._allowance.check([root])
        return root


def _parts_of(value: Any) -> Any:
    if isinstance(value, _Global | Storage):
        raise ValueError(f"{getattr(value, 'name', 'a storage')} is used as a value")
    is_object = isinstance(value, ArchiveObject) and not isinstance(value, Enum | tuple)
    return vars(value).values() if is_object else items_of(value)
