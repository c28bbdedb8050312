"""Reads the pickles that TorchScript writes. It imports nothing and calls nothing that they name.

A global is kept as its name, and means something only to the few opcodes that look it up here.
"""

from __future__ import annotations

import pickletools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lampwork.formats.nesting import Allowance
from lampwork.formats.tensors import Placement, Storage
from lampwork.formats.torchscript.container import Container
from lampwork.formats.torchscript.objects import Objects, parts_of
from lampwork.ir.dtypes import Device, Layout
from lampwork.ir.literals import DTYPES_BY_SPELLING

_LITERALS = frozenset(
    {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
)
_SINGLETONS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LIST_BUILDERS = ("intlist", "doublelist", "boollist", "tensorlist")


@dataclass(frozen=True, slots=True)
class _Global:
    name: str


class Unpickler:
    """What is on its stack may be anything, so a value of the wrong type raises as it is used."""

    def __init__(self, container: Container, objects: Objects, name: str) -> None:
        """It reads the member `name`.pkl."""
        self._container, self._objects, self._tensors = container, objects, objects.tensors
        self._folder = name
        self._data = container.read(f"{name}.pkl")
        self._allowance = Allowance(len(self._data), _parts_of)
        self._storages: dict[str, tuple[str, Storage]] = {}
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._functions: dict[str, Callable[..., object]] = {
            "collections.OrderedDict": lambda: {},
            "builtins.complex": lambda real, imaginary: complex(float(real), float(imaginary)),
            "torch.device": Device.parse,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_sparse_tensor": self._sparse,
            "torch._utils._rebuild_qtensor": self._quantized,
            "torch.jit._pickle.restore_type_tag": lambda value, _: value,
            **{f"torch.jit._pickle.build_{kind}": lambda items: items for kind in _LIST_BUILDERS},
        }

    def load(self) -> object:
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

    def _storage(self, tag: str, kind: _Global, key: str, location: str, *_: object) -> Storage:
        dtype = DTYPES_BY_SPELLING.get(kind.name.removeprefix("torch.").removesuffix("Storage"))
        if tag != "storage" or dtype is None or type(key) is not str or type(location) is not str:
            raise ValueError(f"a storage is malformed, or of the unknown type {kind.name}")
        if key not in self._storages:
            content = self._container.read(f"{self._folder}/{key}")
            data = self._tensors.copy_of(content, dtype, self._container.byte_order)
            self._storages[key] = kind.name, self._tensors.storage(data, dtype, location)
        first_kind, storage = self._storages[key]
        if first_kind != kind.name:
            raise ValueError(f"the storage {key} is used with two element types")
        return storage

    def _tensor(
        self,
        storage: object,
        offset: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        requires_grad: object = False,
        hooks: object = None,
        flags: Mapping[str, bool] | None = None,
    ) -> object:
        place, flags = Placement(offset, sizes, strides), flags or {}
        set_flags = [name for name, is_set in flags.items() if is_set]
        return self._tensors.view(_as_storage(storage), place, requires_grad is True, set_flags)

    def _quantized(
        self,
        storage: object,
        offset: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        scheme: Sequence[Any],
        *_: object,
    ) -> object:
        place = Placement(offset, sizes, strides)
        return self._tensors.quantized(_as_storage(storage), place, *scheme[1:])

    def _sparse(
        self, layout: int, sizes: Sequence[int], requires_grad: object, *rest: Any
    ) -> object:
        *parts, _hooks = rest
        tensor = self._tensors.sparse(Layout(layout), sizes, [part.detach() for part in parts])
        return tensor.requires_grad_(requires_grad is True)

    def _reduce(self, callee: _Global, arguments: Any) -> object:
        if callee.name in self._functions:
            return self._functions[callee.name](*arguments)
        if issubclass(cls := self._objects.named_class(callee.name), tuple):
            return cls(*arguments)
        if isinstance(arguments, list | tuple | dict):
            raise ValueError(f"{callee.name} cannot be called")
        return self._objects.member(callee.name, arguments)

    def _create(self, named: _Global, _: object) -> object:
        return self._objects.blank(named.name)

    def _build(self, instance: object, state: object) -> object:
        is_run = "__setstate__" in getattr(instance, "__methods__", ())
        return self._objects.restore(instance, self._checked(state) if is_run else state)

    def _checked(self, root: object) -> object:
        self._allowance.check([root])
        return root


def _as_storage(value: object) -> Storage:
    if not isinstance(value, Storage):
        raise ValueError("a tensor's description is malformed")
    return value


def _parts_of(value: object) -> Collection[object]:
    if isinstance(value, _Global):
        raise ValueError(f"{value.name} is used as a value")
    return parts_of(value)
