"""Compiled modules that are `nn.Module`s, and so may be part of one."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NoReturn, Self

import torch

from lampwork.api.modules import CompiledModule, LoadedModule
from lampwork.api.scripting import freeze, script
from lampwork.errors import CompileError
from lampwork.frontend.lowering.function import Compiled, Function
from lampwork.frontend.python.calls import compiled_form, entry_form, is_left_to_python, modifier_of
from lampwork.frontend.python.source import Origin, function_origin
from lampwork.hosts.torch.torchao import is_torchaos, unpacked
from lampwork.hosts.torch.torchscript import is_torchscript
from lampwork.runtime.weights import affine
from lampwork.runtime.weights.encodings import Encoded
from lampwork.runtime.weights.ownership import Encodings, PrivateWeights, private_copy, reachable

# A module may override these, so its own must run, and not `nn.Module`'s on its stand-in.
_DELEGATED = (
    "_apply", "state_dict", "load_state_dict", "_load_from_state_dict", "register_buffer",
    "register_parameter", "add_module", "register_forward_hook", "register_forward_pre_hook",
    "register_backward_hook", "register_full_backward_hook", "register_full_backward_pre_hook",
    "apply", "__setitem__", "__delitem__",
)  # fmt: skip


class ScriptModule(CompiledModule, torch.nn.Module):  # type: ignore[misc]
    """Stands for a live `nn.Module`, whose parameters, buffers and attributes it shares."""

    def _lampwork_compile(self, name: str) -> Function | None:
        method = inspect.getattr_static(type(self._lampwork_receiver), name, None)
        if not isinstance(method, FunctionType):
            return None
        if is_left_to_python(method):
            return None
        if name == "forward" or modifier_of(method) == "export":
            return entry_form(method)
        function = compiled_form(method) if function_origin(method) is Origin.USER else None
        return function.private_copy() if function else None

    def _lampwork_entry_names(self) -> list[str]:
        cls = type(self._lampwork_receiver)
        exported = [name for name in dir(cls) if modifier_of(getattr(cls, name, None)) == "export"]
        return ["forward", *exported]

    def _lampwork_saved_form(self) -> tuple[object, dict[str, Function]]:
        methods = {name: self._lampwork_method(name) for name in self._lampwork_entry_names()}
        own = {name: method._lampwork_function() for name, method in methods.items() if method}
        return self._lampwork_receiver, own

    def _lampwork_python(self) -> object:
        return None if is_torchscript(self._lampwork_receiver) else self._lampwork_receiver

    def _lampwork_traced_form(self) -> Compiled | None:
        from lampwork.api.traced import TracedModule

        methods = {name: x for name, x in self._lampwork_methods.items() if x}
        found = {name: method._lampwork_traces() for name, method in methods.items()}
        if calls := self._lampwork_traces() or found.get("forward"):
            found |= {"__call__": calls, "forward": calls}
        if not all(map(found.get, self._lampwork_entry_names())):
            return None
        traced = TracedModule(self._lampwork_receiver, self._lampwork_weights)
        traced._lampwork_traced.update({name: x for name, x in found.items() if x})
        return traced

    def _lampwork_reduce_to_python(self) -> Any:
        if (encodings := self._lampwork_encodings()) is None:
            return script, (self._lampwork_receiver,)
        return _frozen_again, (self._lampwork_receiver, encodings)

    def _lampwork_read(self, name: str) -> Any:
        value = getattr(self._lampwork_receiver, name)
        if inspect.ismethod(value):
            _ = self._lampwork_shared_receiver
        return value

    def _lampwork_is_module(self, value: object) -> bool:
        return isinstance(value, torch.nn.Module)

    @property
    def _modules(self) -> dict[str, Any]:
        children = self._lampwork_receiver._modules
        return {name: self._lampwork_show(child) for name, child in children.items()}

    def train(self, mode: bool = True) -> Self:
        for module in self._lampwork_receiver.modules():
            if module.training != mode:
                self._lampwork_note_write(module, "training")
        self._lampwork_receiver.train(mode)
        return self

    def __delattr__(self, name: str) -> None:
        self._lampwork_note_write(self._lampwork_receiver, name)
        delattr(self._lampwork_receiver, name)

    def __dir__(self) -> list[str]:
        return dir(self._lampwork_receiver)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._lampwork_receiver)

    def __iter__(self) -> Iterator[Any]:
        return map(self._lampwork_show, self._lampwork_receiver)

    def __getitem__(self, key: object) -> Any:
        return self._lampwork_show(self._lampwork_receiver[key])

    def __contains__(self, key: object) -> bool:
        return key in self._lampwork_receiver


def _delegate(name: str) -> Any:
    def method(self: ScriptModule, /, *args: object, **kwargs: object) -> Any:
        module = self._lampwork_target
        result = getattr(module, name)(*args, **kwargs)
        return self if result is module else result

    return method


for _name in _DELEGATED:
    setattr(ScriptModule, _name, _delegate(_name))


class TensorModule(LoadedModule, torch.nn.Module):  # type: ignore[misc]
    """A module loaded with torch present. `nn.Module`'s own methods work on it."""

    def __init__(self, module: Any, weights: PrivateWeights | None) -> None:
        super().__init__(module, weights)
        bookkeeping = vars(torch.nn.Module())
        for name in (
            "training",
            "_parameters",
            "_buffers",
            "_modules",
            "_non_persistent_buffers_set",
        ):
            del bookkeeping[name]
        self.__dict__.update(bookkeeping)

    def _lampwork_refuse_hook(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError("hooks cannot be added to a loaded module; wrap it in an nn.Module")

    register_forward_hook = register_forward_pre_hook = _lampwork_refuse_hook
    register_backward_hook = register_full_backward_hook = _lampwork_refuse_hook
    register_full_backward_pre_hook = _lampwork_refuse_hook


def _frozen_again(module: object, encodings: Encodings) -> ScriptModule:
    weights = frozen_copy(module, encodings)
    return ScriptModule(weights.root, weights)


def _torchao_weights(module: Any) -> dict[int, tuple[Any, Encoded]]:
    """By the `id` of each, a plain parameter of the same numbers, and its codes."""
    found: dict[int, tuple[Any, Encoded]] = {}
    for name, weight in module.named_parameters():
        if (parts := unpacked(weight)) is not None:
            precision, own = affine.encode(*parts)
            encoded = Encoded(precision, 0, own, name.removesuffix(".weight"))
            plain = torch.from_numpy(encoded.decoded()).to(weight.dtype)
            found[id(weight)] = torch.nn.Parameter(plain, False), encoded
    return found


def without_torchao(module: Any) -> Any:
    """For a file, which can hold torchao's weights only as `freeze` has taken them over."""
    if any(map(is_torchaos, module._lampwork_receiver.parameters())):
        module = freeze(module)
    for name, weight in module._lampwork_receiver.named_parameters():
        if is_torchaos(weight):
            raise CompileError(
                f"cannot save `{name}`, which is a {type(weight).__name__} of torchao's",
                remedy="Quantize it to int8 or int4, or give the float model to `freeze`.",
            )
    return module


def frozen_copy(module: Any, encodings: Encodings | None = None) -> PrivateWeights:
    """It also takes tensors computed from parameters, as weight norm keeps."""
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    if adopted := _torchao_weights(module):
        # Its other tensors stay the user's until the copy that follows.
        memo = {id(x): x for x in reachable(module) if isinstance(x, torch.Tensor)}
        memo |= {key: weight for key, (weight, _) in adopted.items()}
        module, encodings = copy.deepcopy(module, memo), [*(encodings or ()), *adopted.values()]
    weights = private_copy(module, computed, encodings)
    torch.nn.Module.requires_grad_(weights.root, False)  # A TorchScript module hides its own.
    return weights
