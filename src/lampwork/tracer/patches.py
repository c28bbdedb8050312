"""Stand-ins for the few things that torch's modes do not report, in place while a trace is made.

Each does what the original does on every other thread, and whenever the tape is paused.
"""

from __future__ import annotations

import builtins
import operator
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from lampwork.api import callables
from lampwork.frontend.lowering.function import Compiled
from lampwork.hosts.torch import tracing as host
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import BOOL
from lampwork.tracer.objects import MISSING, Objects
from lampwork.tracer.operators import Operators, variable
from lampwork.tracer.tape import Tape


class GradMode(int):
    """The mode that `torch.no_grad` will go back to, which the graph asks for at each call."""

    value: Value


class Patches(ExitStack):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape, self.objects = tape, Objects(tape, self.watch_class)
        self.operators = Operators(tape, self.objects)
        self._thread = threading.get_ident()
        self._watched: set[type] = set()
        self._outer_modes: list[Value] = []

    def install(self) -> None:
        self._replace(builtins, "len", self._len)
        self._replace(torch, "is_grad_enabled", self._is_grad_enabled)
        self._replace(*host.GRAD_SWITCH, self._set_grad_enabled)
        self._replace(torch.inference_mode, "__enter__", self._enter_inference_mode)
        self._replace(torch.inference_mode, "__exit__", self._exit_inference_mode)
        self._replace(torch.autocast, "__enter__", self._enter_autocast)
        self._set(
            type(torch.autograd.Variable), "__call__", self._stand_in(type.__call__, variable)
        )
        # Libraries then leave out the shortcuts that look at data, as they do for torch.export.
        self._replace(torch.compiler, "is_compiling", lambda original: True)
        self._replace(torch.nn.Module, "__init__", self._initialise)
        self._watch_compiled_calls()
        method = vars(torch.autograd.Function)["apply"]  # Written in Python or in C, by release.

        def apply(cls: type, /, *args: object, **kwargs: object) -> object:
            return method.__get__(None, cls)(*args, **kwargs)

        self._set(torch.autograd.Function, "apply", classmethod(self._stand_in(apply, self._apply)))
        self.watch_class(torch.nn.Module)

    def watch_class(self, cls: type) -> None:
        cls = torch.nn.Module if issubclass(cls, torch.nn.Module) else cls
        if cls not in self._watched:
            self._watched.add(cls)
            self._replace(cls, "__getattribute__", self._get)
            self._replace(cls, "__setattr__", self._write)
            self._replace(cls, "__delattr__", self._write)
            if cls is torch.nn.Module:
                self._replace(cls, "register_buffer", self._write)

    def _watch_compiled_calls(self) -> None:
        slot = vars(callables.Callable)["__call__"]

        def find(callee: Any) -> Any:
            return self._stand_in(slot.__get__(callee), partial(self._call_compiled, callee))

        self._set(callables.Callable, "__call__", property(find, slot.__set__))

    def _replace(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        self._set(owner, name, self._stand_in(getattr(owner, name), handler))

    def _set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def _stand_in(self, original: Any, handler: Callable[..., Any]) -> Any:
        tape, thread, get_thread = self.tape, self._thread, threading.get_ident

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if tape.is_recording and get_thread() == thread:
                return handler(original, *args, **kwargs)
            return original(*args, **kwargs)

        return stand_in

    def _len(self, original: Any, value: Any) -> Any:
        if not issubclass(type(value), torch.Tensor):
            return original(value)
        with self.tape.paused():
            original(value)
            self.tape.locate()
            return self.operators.size(value, 0)

    def _is_grad_enabled(self, original: Any) -> Any:
        tape = self.tape
        tape.locate()
        value = tape.emit("aten::is_grad_enabled", type=BOOL)
        if sys._getframe(2).f_globals is vars(torch.autograd.grad_mode):
            mode = GradMode(original())
            mode.value = value
            return mode
        tape.guard(value, original(), "torch.is_grad_enabled()")
        return original()

    def _set_grad_enabled(self, original: Any, mode: Any) -> None:
        tape = self.tape
        with tape.paused():
            tape.locate()
            value = mode.value if isinstance(mode, GradMode) else tape.constant(mode)
            tape.node("aten::set_grad_enabled", value)
            self.operators.is_grad_switched = not isinstance(mode, GradMode)
            original(bool(mode))

    def _enter_inference_mode(self, original: Any, manager: Any) -> None:
        """To a graph it is a grad mode. Its results are ordinary tensors, which can do more."""
        self._outer_modes.append(self.tape.emit("aten::is_grad_enabled", type=BOOL))
        self.tape.node("aten::set_grad_enabled", self.tape.constant(not manager.mode))
        self.operators.is_grad_switched = True
        original(manager)

    def _exit_inference_mode(self, original: Any, *args: Any) -> None:
        self.tape.node("aten::set_grad_enabled", self._outer_modes.pop())
        self.operators.is_grad_switched = False
        original(*args)

    def _enter_autocast(self, original: Any, manager: Any) -> Any:
        """Turning it off where it is off, as numerically delicate layers do, changes nothing."""
        if manager._enabled or host.is_autocast_on():
            self.tape.cannot("a change of autocast", "Set it outside the call.")
        self.tape.needs_autocast_off = True
        return original(manager)

    def _initialise(self, original: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        self.objects.made[id(module)] = module
        original(module, *args, **kwargs)

    def _call_compiled(self, callee: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        tape = self.tape

        def emit(values: Any, named: Any) -> Value:
            return tape.call_method(values[0], "__call__", *values[1:], named=named)

        with tape.paused():
            tape.locate()
            return self.operators.opaque(emit, operator.call, [callee, *args], kwargs)

    def _apply(self, original: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
        """A function with a backward of its own is kept whole if gradients may be wanted."""
        if not torch.is_grad_enabled():
            return original(cls, *args, **kwargs)
        tape, constants = self.tape, self.tape.memory.constants
        function = constants.setdefault(cls, partial(_apply_function, cls))

        def emit(values: Any, named: Any) -> Value:
            return tape.emit(Kind.PYTHON_OP, *values, named=named, function=function)

        with tape.paused():
            return self.operators.opaque(emit, function, args, kwargs)

    def _get(self, original: Any, owner: Any, name: str) -> Any:
        if name.startswith("__") or name == "_compiled_call_impl" or _is_compiled(owner):
            return original(owner, name)
        try:
            found = original(owner, name)
        except AttributeError:
            found = MISSING
            if fallback := getattr(type(owner), "__getattr__", None):
                if fallback is not torch.nn.Module.__getattr__ and not _is_registered(owner, name):
                    raise  # What its `__getattr__` reads is seen in its turn.
                found = _registered(owner, name)
        self.tape.is_recording = False
        try:
            if known := self.objects.find(owner):
                found = self.objects.read(known, name, found)
        finally:
            self.tape.is_recording = True
        return original(owner, name) if found is MISSING else found

    def _write(self, original: Any, owner: Any, name: str, *args: Any, **kwargs: Any) -> None:
        with self.tape.paused():
            if known := self.objects.find(owner):
                self.objects.will_write(known, name)
        if isinstance(owner, torch.nn.Module):
            with self.tape.paused():
                original(owner, name, *args, **kwargs)
        else:
            original(owner, name, *args, **kwargs)


def _apply_function(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    return cls.apply(*args, **kwargs)


def _is_compiled(owner: object) -> bool:
    return issubclass(type(owner), Compiled)


def _registered(module: Any, name: str) -> Any:
    tables = (vars(module).get(table, ()) for table in ("_parameters", "_buffers", "_modules"))
    return next((table[name] for table in tables if name in table), MISSING)


def _is_registered(owner: Any, name: str) -> bool:
    return issubclass(type(owner), torch.nn.Module) and _registered(owner, name) is not MISSING
