"""Stand-ins for the few things that torch's modes do not report, in place while a trace is made.

Each does what the original does on every other thread, and whenever the tape is paused.
"""

from __future__ import annotations

import builtins
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MemberDescriptorType

import torch
from torch.autograd.graph import saved_tensors_hooks

from lampwork.frontend.lowering.builder import Keywords
from lampwork.frontend.lowering.function import Compiled
from lampwork.frontend.python.prelude_autocast import is_enabled_anywhere
from lampwork.frontend.torchscript import twin_of
from lampwork.hosts.torch import tracing as host
from lampwork.hosts.torch.constants import constant_form
from lampwork.hosts.torch.torchscript import is_torchscript
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import BOOL
from lampwork.tracer.encoder import encode, encode_layer
from lampwork.tracer.objects import Objects, registered
from lampwork.tracer.operators import Operators, variable
from lampwork.tracer.pins import class_member, put_back
from lampwork.tracer.preconditions import MISSING
from lampwork.tracer.tape import Tape

# These give all of an object's attributes at once, as copying it needs.
_WHOLE_STATE = ("__dict__", "__getstate__", "__reduce__", "__reduce_ex__")

# For each of torch's functions, its kind of node, and the device if that goes without saying.
_AUTOCAST_QUERIES = {
    "is_autocast_enabled": (Kind.IS_AUTOCAST_ENABLED,),
    "is_autocast_cpu_enabled": (Kind.IS_AUTOCAST_ENABLED, "cpu"),
    "get_autocast_dtype": (Kind.AUTOCAST_DTYPE,),
    "get_autocast_cpu_dtype": (Kind.AUTOCAST_DTYPE, "cpu"),
}

Original = Callable[..., object]


class GradMode(int):
    """The mode that `torch.no_grad` will go back to, which the graph asks for at each call."""

    value: Value


class Patches(ExitStack):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape, self.objects = tape, Objects(tape, self.watch_class)
        self.operators = Operators(self.objects, self.lifted)
        self._patches: list[tuple[object, str, object, object]] = []  # With the old and the new.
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
        self._replace(torch.autocast, "__exit__", self._exit_autocast)
        for name, (kind, *device) in _AUTOCAST_QUERIES.items():
            self._replace(torch, name, partial(self._ask_about_autocast, kind, device))
        self._replace(*host.ANY_AUTOCAST_TEST, lambda original: is_enabled_anywhere())
        self._replace(saved_tensors_hooks, "__enter__", self._enter_saving_hooks)
        self._set(
            type(torch.autograd.Variable), "__call__", self._stand_in(type.__call__, variable)
        )
        # Libraries then leave out the shortcuts that look at data, as they do for torch.export.
        self._replace(torch.compiler, "is_compiling", lambda original: True)
        self._replace(torch.nn.Module, "__init__", self._initialise)
        self._replace(torch.nn.TransformerEncoder, "forward", partial(encode, self.tape))
        self._replace(torch.nn.TransformerEncoderLayer, "forward", encode_layer)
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
        def watch(cls: type) -> None:
            slot = vars(cls)["__call__"]

            def find(callee: object) -> Callable[..., object]:
                return self._stand_in(slot.__get__(callee), partial(self._call_compiled, callee))

            self._set(cls, "__call__", property(find, slot.__set__))

        for cls in Compiled.__subclasses__():
            if "__call__" in vars(cls):
                watch(cls)
        for cls in host.TORCHSCRIPT_CALLEES:
            self._replace(cls, "__call__", self._call_torchscript)

    def _call_torchscript(
        self, original: Original, callee: object, /, *args: object, **kwargs: object
    ) -> object:
        with self.tape.paused(), self.lifted():
            if host.has_torchscript_state(callee) and twin_of(callee) is None:
                self.tape.give_up("it calls a TorchScript module whose state a trace cannot see")
        return self._call_compiled(callee, original, *args, **kwargs)

    def _replace(self, owner: object, name: str, handler: Original) -> None:
        self._set(owner, name, self._stand_in(getattr(owner, name), handler))

    def _set(self, owner: object, name: str, value: object) -> None:
        original = vars(owner).get(name, MISSING)
        self.callback(put_back, owner, name, original)
        self._patches.append((owner, name, original, value))
        setattr(owner, name, value)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For code that may keep what it finds, as an import or a compiler does."""
        patches = list(self._patches)
        for owner, name, original, _ in reversed(patches):
            put_back(owner, name, original)
        try:
            yield
        finally:
            for owner, name, _, stand_in in patches:
                setattr(owner, name, stand_in)

    def _stand_in(self, original: Original, handler: Original) -> Original:
        tape, thread, get_thread = self.tape, self._thread, threading.get_ident

        def stand_in(*args: object, **kwargs: object) -> object:
            if tape.is_recording and get_thread() == thread:
                return handler(original, *args, **kwargs)
            return original(*args, **kwargs)

        return stand_in

    def _len(self, original: Original, value: object) -> object:
        if not issubclass(type(value), torch.Tensor):
            return original(value)
        with self.tape.paused():
            original(value)
            self.tape.locate()
            return self.operators.size(value, 0)

    def _is_grad_enabled(self, original: Original) -> object:
        tape = self.tape
        tape.locate()
        value = tape.emit("aten::is_grad_enabled", type=BOOL)
        if sys._getframe(2).f_globals is vars(torch.autograd.grad_mode):
            mode = GradMode(bool(original()))
            mode.value = value
            return mode
        tape.guard(value, original(), "torch.is_grad_enabled()")
        return original()

    def _set_grad_enabled(self, original: Original, mode: int) -> None:
        tape = self.tape
        with tape.paused():
            tape.locate()
            value = mode.value if isinstance(mode, GradMode) else tape.constant(mode)
            tape.node("aten::set_grad_enabled", value)
            self.operators.is_grad_switched = not isinstance(mode, GradMode)
            original(bool(mode))

    def _enter_inference_mode(self, original: Original, manager: torch.inference_mode) -> None:
        """To a graph it is a grad mode. Its results are ordinary tensors, which can do more."""
        self._outer_modes.append(self.tape.emit("aten::is_grad_enabled", type=BOOL))
        self.tape.node("aten::set_grad_enabled", self.tape.constant(not manager.mode))
        self.operators.is_grad_switched = True
        original(manager)

    def _exit_inference_mode(self, original: Original, *args: object) -> None:
        self.tape.node("aten::set_grad_enabled", self._outer_modes.pop())
        self.operators.is_grad_switched = False
        original(*args)

    def _enter_autocast(self, original: Original, manager: torch.autocast) -> object:
        with self.tape.paused():
            self.tape.locate()
            settings = constant_form(host.autocast_settings(manager))
            self.tape.node(Kind.ENTER_AUTOCAST, *map(self.tape.constant, settings))
        return self._switch_autocast(original, manager)

    def _exit_autocast(self, original: Original, *args: object) -> object:
        with self.tape.paused():
            self.tape.node(Kind.EXIT_AUTOCAST)
        return self._switch_autocast(original, *args)

    def _switch_autocast(self, original: Original, *args: object) -> object:
        """Not in `paused`, which ends by restoring torch's dispatch keys. Autocast is one."""
        self.tape.is_recording = False
        try:
            return original(*args)
        finally:
            self.tape.is_recording = True

    def _ask_about_autocast(
        self, kind: str, device: list[str], original: Original, *args: str, **named: str
    ) -> object:
        tape, answer = self.tape, original(*args, **named)
        with tape.paused():
            tape.locate()
            operands = map(tape.constant, (*device, *args, *named.values()))
            tape.guard(tape.emit(kind, *operands), answer, "the mode of autocast")
        return answer

    def _enter_saving_hooks(self, original: Original, manager: saved_tensors_hooks) -> object:
        """Torch's own kinds, such as those of `checkpoint`, give back the same values."""
        cls = type(manager)
        if cls is saved_tensors_hooks or not cls.__module__.startswith("torch."):
            self.tape.give_up("it sets hooks on the tensors that autograd saves")
        return original(manager)

    def _initialise(
        self, original: Original, module: object, *args: object, **kwargs: object
    ) -> None:
        self.objects.made[id(module)] = module
        original(module, *args, **kwargs)

    def _call_compiled(
        self, callee: object, _: object, /, *args: object, **kwargs: object
    ) -> object:
        tape = self.tape

        def emit(values: Sequence[Value], named: Keywords) -> Value:
            return tape.call_method(values[0], "__call__", *values[1:], named=named)

        with tape.paused():
            tape.locate()
            return self.operators.opaque(emit, operator.call, [callee, *args], kwargs)

    def _apply(
        self,
        original: Original,
        cls: type[torch.autograd.Function],
        *args: object,
        **kwargs: object,
    ) -> object:
        """A function with a backward of its own is kept whole if gradients may be wanted."""
        if not torch.is_grad_enabled():
            return original(cls, *args, **kwargs)
        tape, constants = self.tape, self.tape.memory.constants
        function = constants.setdefault(id(cls), partial(_apply_function, cls))

        def emit(values: Sequence[Value], named: Keywords) -> Value:
            return tape.emit(Kind.PYTHON_OP, *values, named=named, function=function)

        with tape.paused():
            return self.operators.opaque(emit, function, args, kwargs)

    def _get(self, original: Callable[[object, str], object], owner: object, name: str) -> object:
        is_special = name.startswith("__") and name not in _WHOLE_STATE
        if is_special or name == "_compiled_call_impl" or issubclass(type(owner), Compiled):
            return original(owner, name)
        if name in _WHOLE_STATE:
            if sys._getframe(2).f_globals is not vars(torch.nn.modules.module):
                self._read_all(owner)
            return original(owner, name)
        failure = None
        try:
            found = original(owner, name)
        except AttributeError as error:
            failure, found = error, MISSING
        self.tape.is_recording = False
        try:
            found = self._read(owner, name, found)
        finally:
            self.tape.is_recording = True
        if found is MISSING and failure:
            raise failure
        return found

    def _read(self, owner: object, name: str, found: object) -> object:
        objects, fallback = self.objects, class_member(type(owner), "__getattr__")
        if is_torchscript(owner):
            with self.tape.paused():
                if not name.startswith("_") and not callable(getattr(owner, name, None)):
                    what = f"`{name}` of a TorchScript module"
                    self.tape.require(what, getattr, (owner, name, MISSING))
            return found
        if found is MISSING and issubclass(type(owner), torch.nn.Module):
            found = registered(owner, name)
        if known := objects.find(owner):
            if found is not MISSING or fallback in (MISSING, torch.nn.Module.__getattr__):
                return objects.read(known, name, found)
            objects.guard_absent(known, name)  # What its `__getattr__` reads is seen in its turn.
        elif id(owner) in objects.pins.watched:
            with self.tape.paused():
                self.tape.locate()
                objects.pins.touch(owner, name)
        return found

    def _read_all(self, owner: object) -> None:
        objects = self.objects
        with self.tape.paused():
            self.tape.locate()
            if known := objects.find(owner):
                objects.read_all(known)
            elif id(owner) in objects.pins.watched:
                objects.pins.pin(vars(owner), *objects.pins.watched[id(owner)])

    def _write(
        self,
        original: Callable[..., None],
        owner: object,
        name: str,
        /,
        *args: object,
        **kwargs: object,
    ) -> None:
        objects = self.objects
        with self.tape.paused():
            self.tape.locate()
            member = class_member(type(owner), name)
            is_computed = hasattr(member, "__set__") and type(member) is not MemberDescriptorType
            if is_computed:
                objects.pins.pin_member(type(owner), name)
            elif known := objects.find(owner):
                objects.will_write(known, name)
            elif id(owner) in objects.pins.watched:
                objects.pins.touch(owner, name)
            if isinstance(owner, torch.nn.Module) and not is_computed:
                return original(owner, name, *args, **kwargs)
        # What a property's setter does is seen in its turn.
        original(owner, name, *args, **kwargs)


def _apply_function(
    cls: type[torch.autograd.Function], /, *args: object, **kwargs: object
) -> object:
    return cls.apply(*args, **kwargs)
