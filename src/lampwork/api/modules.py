"""The public face of a module, whether scripted, frozen or loaded. Nothing here needs torch."""

from __future__ import annotations

import copy
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from lampwork.api.callables import Callable, ScriptMethod
from lampwork.formats.classes import ArchiveModule
from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.lowering.function import Function
from lampwork.frontend.torchscript import FROM_PYTHON
from lampwork.hosts.torch.dynamo import hidden_from_dynamo
from lampwork.hosts.torch.values import from_torch, to_torch
from lampwork.ir.containers import map_parts
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Value
from lampwork.ops.builtins.objects import is_special
from lampwork.runtime.weights.ownership import Encodings, PrivateWeights, private_copy

# Copying and unpickling ask for these, and must not be given the program's own.
_ABOUT_THE_WRAPPER = ("__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")


class CompiledModule(Callable):
    """Shows a module's attributes, and tells its weights of each that is read or written."""

    training: bool
    _lampwork_methods: dict[str, ScriptMethod | None]
    _lampwork_children: dict[int, CompiledModule]

    def __init__(self, module: Any, weights: PrivateWeights | None) -> None:
        Callable.__init__(self, module, "__call__", weights)
        vars(self).update(_lampwork_methods={}, _lampwork_children={})

    def _lampwork_compile(self, name: str) -> Function | None:
        """The method of this name, if there is one and it is compiled."""
        raise NotImplementedError

    def _lampwork_read(self, name: str) -> Any:
        raise NotImplementedError

    def _lampwork_is_module(self, value: object) -> bool:
        raise NotImplementedError

    def _lampwork_method(self, name: str) -> ScriptMethod | None:
        if name not in self._lampwork_methods:
            function = self._lampwork_compile(name)
            method = ScriptMethod(self, name, function) if function else None
            self._lampwork_methods[name] = method
        return self._lampwork_methods[name]

    def _lampwork_function(self) -> Function | None:
        method = self._lampwork_method("forward")
        return method._lampwork_function() if method else None

    def _lampwork_state(self) -> object:
        return None if self._lampwork_weights else self._lampwork_receiver

    def _lampwork_show(self, value: object) -> Any:
        if isinstance(value, Callable):
            return self._lampwork_share(value)
        if not self._lampwork_is_module(value):
            return to_torch(self._lampwork_share(value))
        if id(value) not in self._lampwork_children:
            self._lampwork_children[id(value)] = type(self)(value, self._lampwork_weights)
        return self._lampwork_children[id(value)]

    @property
    def _lampwork_target(self) -> object:  # type: ignore[override]
        # Code that inlines this module changes it without telling its weights.
        return self._lampwork_shared_receiver

    @property
    def forward(self) -> Any:
        return self.__getattr__("forward")

    @property
    def original_name(self) -> str:
        return type(self._lampwork_receiver).__name__

    @hidden_from_dynamo
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_lampwork_") or name in _ABOUT_THE_WRAPPER:
            raise AttributeError(name)
        if method := self._lampwork_method(name):
            return method
        if is_special(name):
            raise AttributeError(name)
        if name == "save" and not hasattr(self._lampwork_receiver, name):
            return self._lampwork_save
        return self._lampwork_show(self._lampwork_read(name))

    def __setattr__(self, name: str, value: object) -> None:
        self._lampwork_note_write(self._lampwork_receiver, name)
        setattr(self._lampwork_receiver, name, self._lampwork_share(value))

    def _lampwork_note_write(self, module: object, name: str) -> None:
        if self._lampwork_weights:
            self._lampwork_weights.note_write(module, name)

    def _lampwork_encodings(self) -> Encodings | None:
        """What a copy needs in order to keep its precision. None if it is not frozen."""
        return self._lampwork_weights.valid_encodings() if self._lampwork_weights else None

    def __copy__(self) -> Self:
        return type(self)(copy.copy(self._lampwork_shared_receiver), self._lampwork_weights)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if self._lampwork_weights is None:
            return type(self)(copy.deepcopy(self._lampwork_receiver, memo), None)
        weights = private_copy(self._lampwork_receiver, memo, self._lampwork_encodings())
        return type(self)(weights.root, weights)

    def eval(self) -> Self:
        return self.train(False)

    def train(self, mode: bool = True) -> Self:
        if self.training != mode:
            self.training = mode
        for child in self._modules.values():
            if child is not None:
                child.train(mode)
        return self

    def __repr__(self) -> str:
        return f"<lampwork module {self.original_name}>"


class Attributes(MutableMapping[str, Any]):
    """Some of a module's attributes as a dict, which is how `nn.Module` keeps its own."""

    def __init__(self, module: CompiledModule, names: Sequence[str]) -> None:
        self._module, self._names = module, names

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._module._lampwork_show(self._module._lampwork_read(name))

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self._module, name, value)

    def __delitem__(self, name: str) -> None:
        raise TypeError("a loaded module's attributes cannot be removed")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class LoadedModule(CompiledModule):
    _lampwork_is_from_file = True

    def _lampwork_saved_form(self) -> tuple[object, dict[str, Function]]:
        return self._lampwork_receiver, {}

    @classmethod
    def _lampwork_lower_call(
        cls, builder: Builder, this: Value, name: str, args: Sequence[Value], named: Keywords
    ) -> Value:
        return super()._lampwork_lower_call(builder, this, FROM_PYTHON + name, args, named)

    def _lampwork_compile(self, name: str) -> Function | None:
        methods: dict[str, Function] = self._lampwork_receiver.__methods__
        return methods.get(name)

    def _lampwork_read(self, name: str) -> Any:
        module = self._lampwork_receiver
        for attributes in (vars(module), module.__constants__):
            if name in attributes:
                return attributes[name]
        if name in module.__getters__:
            return getattr(self._lampwork_target, name)
        raise AttributeError(f"'{self.original_name}' object has no attribute '{name}'")

    def _lampwork_is_module(self, value: object) -> bool:
        return isinstance(value, ArchiveModule)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self._lampwork_receiver):
            raise AttributeError(f"'{self.original_name}' has no attribute '{name}' to assign")
        is_wrapped = isinstance(value, LoadedModule)
        super().__setattr__(name, value._lampwork_target if is_wrapped else from_torch(value))
        # A recurrent module from an archive reads its weights from a list.
        state = vars(self._lampwork_receiver)
        if state.get("_flat_weights") and name in (names := state.get("_flat_weights_names", ())):
            pairs = zip(names, state["_flat_weights"], strict=True)
            super().__setattr__("_flat_weights", [value if n == name else w for n, w in pairs])

    def _lampwork_call_special(self, name: str, *args: object) -> Any:
        if (method := self._lampwork_method(name)) is None:
            raise TypeError(f"'{self.original_name}' has no method {name}")
        return self._lampwork_show(method(*args))

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        length: int = self._lampwork_call_special("__len__")
        return length

    def __getitem__(self, key: object) -> Any:
        return self._lampwork_call_special("__getitem__", key)

    def __contains__(self, key: object) -> bool:
        return bool(self._lampwork_call_special("__contains__", key))

    def __iter__(self) -> Iterator[Any]:
        if not self._lampwork_method("__iter__"):
            return map(self.__getitem__, range(len(self)))
        return map(self._lampwork_show, self._lampwork_call_special("__iter__"))

    def _lampwork_attributes(self, names: Sequence[str]) -> Attributes:
        return Attributes(self, [name for name in names if name in vars(self._lampwork_receiver)])

    @property
    def _parameters(self) -> Attributes:
        return self._lampwork_attributes(self._lampwork_receiver.__parameters__)

    @property
    def _buffers(self) -> Attributes:
        return self._lampwork_attributes(self._lampwork_receiver.__buffers__)

    @property
    def _non_persistent_buffers_set(self) -> set[str]:
        return set(self._lampwork_receiver.__transient_buffers__)

    @property
    def _modules(self) -> Attributes:
        attributes = vars(self._lampwork_receiver).items()
        return Attributes(
            self, [name for name, value in attributes if self._lampwork_is_module(value)]
        )


class KeyMismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class ArrayModule(LoadedModule):
    """A module loaded without torch: the same methods as `nn.Module`, over NumPy arrays."""

    def named_children(self) -> Iterator[tuple[str, Any]]:
        return iter(self._modules.items())

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Any]]:
        yield prefix, self
        for name, child in self.named_children():
            yield from child.named_modules(_joined(prefix, name))

    def _lampwork_arrays(self, kinds: Sequence[str], recurse: bool = True) -> dict[str, Any]:
        return {
            _joined(prefix, name): array
            for prefix, module in (self.named_modules() if recurse else [("", self)])
            for kind in kinds
            for name, array in getattr(module, kind).items()
            if array is not None
        }

    def named_parameters(self, recurse: bool = True) -> Iterator[tuple[str, Any]]:
        return _without_repeats(self._lampwork_arrays(["_parameters"], recurse))

    def named_buffers(self, recurse: bool = True) -> Iterator[tuple[str, Any]]:
        return _without_repeats(self._lampwork_arrays(["_buffers"], recurse))

    def children(self) -> Iterator[Any]:
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Any]:
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        return (array for _, array in self.named_parameters(recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Any]:
        return (array for _, array in self.named_buffers(recurse))

    def state_dict(self) -> dict[str, Any]:
        transient = {
            _joined(prefix, name)
            for prefix, module in self.named_modules()
            for name in module._non_persistent_buffers_set
        }
        arrays = self._lampwork_arrays(["_parameters", "_buffers"])
        return {name: array for name, array in arrays.items() if name not in transient}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> KeyMismatch:
        own = self.state_dict()
        keys = KeyMismatch([k for k in own if k not in state], [k for k in state if k not in own])
        if strict and any(keys):
            raise RuntimeError(f"the state does not fit {self.original_name}: {keys}")
        shared = [key for key in own if key in state]
        for key in shared:
            if np.shape(state[key]) != own[key].shape:
                raise RuntimeError(f"{key} has shape {own[key].shape}, not {np.shape(state[key])}")
        for key in shared:
            own[key][...] = state[key]
        return keys

    def cpu(self) -> Self:
        return self

    def to(self, target: Any) -> Self:
        """`target` is "cpu", or a NumPy floating type for the parameters and buffers."""
        if str(target) == "cpu":
            return self
        dtype = target.numpy if isinstance(target, DType) else np.dtype(target)
        if dtype.kind != "f":
            raise TypeError(f"a module can be converted only to a floating type, not {dtype}")
        originals = self._lampwork_arrays(["_parameters", "_buffers"]).values()
        converted = {id(a): a.astype(dtype) for a in originals if a.dtype.kind == "f"}
        for module in self.modules():
            for name, value in list(vars(module._lampwork_receiver).items()):
                replaced = map_parts(value, lambda leaf: converted.get(id(leaf), leaf))
                if replaced is not value:
                    setattr(module, name, replaced)
        return self


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _without_repeats(arrays: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    first_names = {id(array): name for name, array in reversed(arrays.items())}
    return ((name, array) for name, array in arrays.items() if first_names[id(array)] == name)
