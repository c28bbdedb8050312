"""Makes, of a program's Python objects, objects of the kind that a file holds.

Each class is given the methods, properties and constants whose names the program mentions. As
those are translated they mention more, until nothing is left to do.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from enum import Enum, Flag
from inspect import Parameter
from types import FunctionType, MethodType, UnionType
from typing import Any

import torch
from torch.distributions.utils import lazy_property

from lampwork.errors import CompileError
from lampwork.formats import classes
from lampwork.formats.lamp import vocabulary
from lampwork.formats.lamp.dataclass_methods import generated_method
from lampwork.formats.lamp.python_graphs import (
    ANY_METHOD,
    GraphTranslator,
    function_of,
    operator_value,
    positional,
    refusing,
)
from lampwork.formats.lamp.python_members import (
    attributes_of,
    fields_of,
    hooks_of,
    is_method_member,
    is_open,
    is_plain_tensor,
    is_third_partys,
    is_users,
    operator_method,
)
from lampwork.formats.lamp.reader import MODULE
from lampwork.frontend.lowering.builder import Builder
from lampwork.frontend.lowering.function import Compiled, Function
from lampwork.frontend.python import prelude
from lampwork.frontend.python import prelude_distributions as distributions
from lampwork.frontend.python.calls import compiled_form, restated
from lampwork.frontend.python.objects import MISSING, class_member
from lampwork.frontend.python.source import Globals
from lampwork.hosts.torch import internals
from lampwork.hosts.torch.constants import from_torch
from lampwork.hosts.torch.schemas import kind_of_callable
from lampwork.hosts.torch.torchscript import is_torchscript
from lampwork.hosts.torch.values import as_data
from lampwork.ir.dtypes import Device, DType, Layout, MemoryFormat, is_numpy_number
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import TENSOR
from lampwork.ops.builtins.objects import ArchiveObject, Bound, is_special, new_bound_class
from lampwork.ops.quantized_values import Packed, Quantized
from lampwork.ops.torch_size import Size

_AS_THEY_ARE = (
    type(None), bool, int, float, complex, str, bytes, range, Device, DType, Layout, MemoryFormat,
)  # fmt: skip
_NAMED = {id(value): value for value in vocabulary.NAMED.values()} | {
    id(torch.Tensor): TENSOR, id(torch.Size): Size,
    id(torch.dtype): DType, id(torch.device): Device,
}  # fmt: skip
_REGISTRIES = ("_parameters", "_buffers", "_modules")
# Libraries that change a layer, as torchao does, give it an `extra_repr` of its own.
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"} | {"extra_repr"}
_REPLACED = "_lampwork_replaced_"
_ALWAYS_WANTED = ("__call__", "__enter__", "__exit__", "forward")


@dataclasses.dataclass(frozen=True)
class _Form:
    """What sets some instances of a class apart, so that they need a class of their own."""

    registered: tuple[tuple[str, ...], ...] = ()  # A module's names, for each registry.
    transient: tuple[str, ...] = ()
    hooks: str = ""
    shadowed: tuple[str, ...] = ()  # Methods that the instance replaces.
    own: tuple[tuple[str, Function], ...] = ()


def translate(program: Compiled) -> Any:
    translator = _Translator()
    root = translator.value(program)
    translator.finish()
    return root


class _Translator(GraphTranslator):
    def __init__(self) -> None:
        super().__init__()
        self.pending: deque[Callable[[], object]] = deque()
        self._made: dict[int, tuple[Any, object]] = {}  # Each holds its original alive.
        self._classes: dict[tuple[type, _Form], Any] = {}
        self._methods: dict[tuple[Any, ...], Function] = {}
        self._holders: dict[int, tuple[Any, object]] = {}
        self._own: dict[int, Mapping[str, Function]] = {}
        self._names: dict[str, None] = dict.fromkeys(_ALWAYS_WANTED)
        self._parts: set[str] = set()
        self._members: dict[str, None] = {}  # The names of all that is not Python's or torch's.
        self._listeners: list[Callable[[str], None]] = []
        # What only traces reach. It waits until all else is translated, and is then None.
        self._behind_traces: list[Callable[[], object]] | None = []
        # What of that waits for a trace to call a script, or None if nothing need wait.
        self._untraced: list[Callable[[], object]] | None = None
        self._holder_class = classes.object_class("Variables", MODULE, (), False, {})

    def finish(self) -> None:
        self._run_pending()
        self.pending += self._behind_traces or ()
        self._behind_traces, self._untraced = None, []
        self._run_pending()

    def _run_pending(self) -> None:
        while self.pending:
            self.pending.popleft()()

    def _after_scripts(self, step: Callable[[], object]) -> None:
        (self.pending if self._behind_traces is None else self._behind_traces).append(step)

    def mention(self, name: str) -> None:
        if name not in self._names:
            self._names[name] = None
            self.pending += (functools.partial(listener, name) for listener in self._listeners)

    def mention_part(self, part: str) -> None:
        if part not in self._parts:
            self._parts.add(part)
            for name in (name for name in self._members if part in name):
                self.mention(name)

    def _note_members(self, cls: type) -> None:
        for base in cls.__mro__:
            if base.__module__.partition(".")[0] not in ("builtins", "torch", "lampwork"):
                self._members |= dict.fromkeys(vars(base))
                for name in (name for name in vars(base) if any(x in name for x in self._parts)):
                    self.mention(name)

    def _for_each_name(self, listener: Callable[[str], None]) -> None:
        self._listeners.append(listener)
        self.pending += (functools.partial(listener, name) for name in self._names)

    def variables(self, holder: object, name: str) -> Any:
        key = id(vars(holder) if isinstance(holder, Globals) else holder)
        stand_in = self._holders.setdefault(key, (self._holder_class(), holder))[0]
        if hasattr(holder, name):
            self._set_later(stand_in, {name: getattr(holder, name)})
        return stand_in

    def _set_later(self, instance: object, attributes: Mapping[str, object]) -> None:
        pairs = ((name, self.value(real)) for name, real in attributes.items())
        self.pending.append(lambda: vars(instance).update(pairs))
        for real in attributes.values():
            if type(real) is str and real.isidentifier():  # As in `getattr(self, self.mode)`.
                self.mention(real)

    def value(self, real: object) -> Any:
        if type(real := from_torch(real)) in _AS_THEY_ARE or isinstance(real, ArchiveObject):
            return real
        if id(real) in _NAMED:
            return _NAMED[id(real)]
        is_script = isinstance(real, Compiled) and not _are_traces(real._lampwork_saved_form()[1])
        if is_script and self._untraced is not None:
            self.pending += self._untraced
            self._untraced = None
        if id(real) not in self._made:
            self._made[id(real)] = self._make(real), real
        return self._made[id(real)][0]

    def _make(self, real: Any) -> Any:
        cls = type(real)
        if isinstance(real, Compiled):
            target, own = real._lampwork_saved_form()
            self._own[id(target)] = own
            return self.value(target)
        if is_torchscript(real):
            return self._torchscript(real)
        if is_plain_tensor(real) or isinstance(real, vocabulary.Operator):
            return real
        if is_numpy_number(real) or type(real := as_data(real)) in (Quantized, Packed):
            return real
        if cls in (list, dict, OrderedDict):
            made: Any = cls()
            self.pending.append(functools.partial(self._fill, made, real))
            return made
        if cls in (tuple, Size, torch.Size, frozenset, set):
            return {torch.Size: Size, set: frozenset}.get(cls, cls)(map(self.value, real))
        if cls is slice:
            return slice(*map(self.value, (real.start, real.stop, real.step)))
        if cls is UnionType:
            return self.value(real.__args__)
        if isinstance(real, Bound) and real.how == "method":
            owner = self.value(real[0])
            return self._bound(self._method_of(type(real[0]), type(owner), real.detail), real[0])
        if isinstance(real, tuple) and not isinstance(real, Enum):
            return tuple.__new__(self.value(cls), map(self.value, tuple.__iter__(real)))
        if isinstance(real, Enum) and not isinstance(real, Flag):
            return self.value(cls)[real.name]
        if isinstance(real, MethodType):
            return self._bound(self.value(real.__func__), real.__self__)
        if isinstance(real, type):
            return self._class(real, _Form())
        if isinstance(real, Function | FunctionType):
            return self._function(real)
        kind = kind_of_callable(real) if callable(real) else None
        return (kind and operator_value(kind)) or self._object(real)

    def _torchscript(self, live: object) -> object:
        from lampwork.formats.torchscript.live import snapshot_of

        try:
            return snapshot_of(live)
        except CompileError as error:
            return refusing("TorchScript", str(error))

    def _fill(self, made: Any, real: Any) -> None:
        if isinstance(made, list):
            made.extend(map(self.value, real))
        else:
            made.update((self.value(key), self.value(item)) for key, item in real.items())

    def _bound(self, function: object, receiver: object) -> Any:
        if not isinstance(function, Function):
            return function
        return new_bound_class("partial", function)((self.value(receiver),))

    def _method_of(self, cls: type, saved: Any, name: str) -> Function:
        return saved.__methods__.get(name) or self._method(cls, class_member(cls, name), name)

    def _function(self, real: object, is_method: bool = False, cls: object = None) -> Function:
        source = real.settled(is_method) if isinstance(real, Function) else _compiled(real)
        if isinstance(source, str):
            return refusing(getattr(real, "__name__", "function"), source)
        function = self.translated(source, is_method, cls)
        is_trace = isinstance(real, Function) and type(real) is not Function
        (self._after_scripts if is_trace else self.pending.append)(function.compile)
        return function

    def _object(self, real: object) -> Any:
        cls, methods = type(real), dict(self._own.get(id(real), {}))
        attributes = attributes_of(real) if is_open(cls) else {}
        # A trace has seen what the instance has in the place of a method, and a script has not.
        for name in [n for n in methods if n in attributes and type(methods[n]) is Function]:
            attributes[_REPLACED + name] = attributes.pop(name)
            methods[name] = _calling_attribute(_REPLACED + name, methods[name])
        for name in [n for n in attributes if isinstance(class_member(cls, n), lazy_property)]:
            attributes[distributions.COMPUTED + name] = attributes.pop(name)
        own = tuple(methods.items())
        shadowed = tuple(n for n in attributes if is_method_member(class_member(cls, n)))
        form = _Form(shadowed=shadowed, own=own)
        if isinstance(real, torch.nn.Module):
            registered = tuple(tuple(attributes[registry]) for registry in _REGISTRIES)
            transient = tuple(sorted(real._non_persistent_buffers_set))
            form = _Form(registered, transient, hooks_of(real), shadowed, own)
            for registry in _REGISTRIES:
                attributes |= attributes.pop(registry)
            for name in attributes.get("_flat_weights_names", ()):  # Some may be properties.
                self.mention(name)
        instance = object.__new__(self._class(cls, form))
        on_demand = {name: attributes.pop(name) for name in _BOOKKEEPING & attributes.keys()}
        if _are_traces(methods):
            self._after_scripts(functools.partial(self._set_later, instance, attributes))
            self._for_each_name(lambda name: self.value(attributes.get(name)))
        else:
            self._set_later(instance, attributes)
        if on_demand:
            self._for_each_name(
                lambda name: (
                    self._set_later(instance, {name: on_demand[name]})
                    if name in on_demand
                    else None
                )
            )
        return instance

    def _class(self, cls: Any, form: _Form) -> Any:
        if issubclass(cls, ArchiveObject):
            return cls
        if issubclass(cls, Bound):
            return new_bound_class(cls.how, self.value(cls.detail))
        if issubclass(cls, Exception):
            base = next(base for base in cls.__mro__ if id(base) in _NAMED)
            return type(cls.__name__, (base,), {"__module__": MODULE})
        if (cls, form) not in self._classes:
            saved = self._classes[cls, form] = self._empty_class(cls, form)
            saved.__methods__, saved.__getters__, saved.__setters__ = {}, {}, {}
            # A module's plain class is only a base: it has no instances, and none can be made.
            if form.registered or not issubclass(cls, torch.nn.Module):
                self._note_members(cls)
                self.pending.append(functools.partial(self._add_fixed_members, cls, form, saved))
                self._for_each_name(functools.partial(self._add_member, cls, form, saved))
        return self._classes[cls, form]

    def _empty_class(self, cls: Any, form: _Form) -> Any:
        name = cls.__name__
        if issubclass(cls, Enum) and not issubclass(cls, Flag):
            members = {key: self.value(member.value) for key, member in cls.__members__.items()}
            return classes.enum_class(name, MODULE, members, classes.enum_kind(cls))
        if issubclass(cls, tuple):
            return classes.record_class(name, MODULE, fields_of(cls))
        parents = cls.__bases__ if form == _Form() else [cls]
        bases = [self._class(base, _Form()) for base in parents if base is not object]
        bases = [base for base in bases if issubclass(base, classes.ArchiveClass)]
        lists = zip(("__parameters__", "__buffers__"), form.registered, strict=False)
        facts = {**dict(lists), "__transient_buffers__": form.transient}
        return classes.object_class(name, MODULE, bases, issubclass(cls, torch.nn.Module), facts)

    def _add_fixed_members(self, cls: Any, form: _Form, saved: Any) -> None:
        """Those that are used without being named, and those that the user may call."""
        is_module = issubclass(cls, torch.nn.Module)
        for name in vocabulary.CONTAINER_METHODS if is_module else vocabulary.OPERATOR_METHODS:
            member = operator_method(cls, name)
            if member is not MISSING:
                generated = generated_method(cls, member, saved)
                saved.__methods__[name] = generated or self._method(cls, member, name)
        if not is_open(cls) or (not is_module and hasattr(cls, "__getattr__")):
            saved.__methods__["__getattr__"] = refusing("", f"a {cls.__name__} cannot be saved")
        if is_module and all(type(function) is Function for _, function in form.own):
            for name in dir(cls):
                if not is_special(name) and is_users(class_member(cls, name)):
                    self._add_member(cls, form, saved, name)
        for name, function in form.own:
            saved.__methods__[name] = self._function(function, is_method=True)

    def _add_member(self, cls: Any, form: _Form, saved: Any, name: str) -> None:
        member = class_member(cls, name)
        member = torch.nn.Module.__call__ if internals.only_calls_module(cls, member) else member
        if name in _REGISTRIES and form.registered:
            saved.__getters__[name] = _registry(name, form.registered[_REGISTRIES.index(name)])
        elif member is MISSING or name in saved.__methods__ or name in form.shadowed:
            pass
        elif name == "forward" and self._untraced is not None and is_third_partys(member):
            # A trace never calls it, and with all that it reaches it would double the program.
            self._untraced.append(functools.partial(self._add_member, cls, form, saved, name))
        elif member is torch.nn.Module.__call__:
            if form.hooks or name != "__call__":
                saved.__methods__[name] = self._method(cls, _MODULE_CALLS[form.hooks], name)
        elif isinstance(member, lazy_property):
            self._add_lazy_property(cls, saved, name, member.wrapped)
        elif isinstance(member, property) and not is_special(name):
            saved.__getters__[name] = self._method(cls, member.fget, name)
            if member.fset:
                saved.__setters__[name] = self._method(cls, member.fset, name)
        elif is_method_member(member) and (name in _ALWAYS_WANTED or not is_special(name)):
            saved.__methods__[name] = self._method(cls, member, name)
        elif not is_special(name) and not hasattr(type(member), "__get__"):
            if issubclass(saved, classes.ArchiveClass):
                saved.__constants__[name] = self.value(member)
            elif not isinstance(member, cls):
                saved.__getters__[name] = _constant(name, self.value(member))

    def _add_lazy_property(self, cls: type, saved: Any, name: str, compute: object) -> None:
        lazily, method = self._function(distributions.lazily), self._method(cls, compute, name)
        attribute = distributions.COMPUTED + name

        def get(builder: Builder, this: Value) -> Value:
            return lazily.call(builder, [this, *map(builder.constant, (attribute, method))], {})

        def assign(builder: Builder, this: Value, value: Value) -> Value:
            builder.node(Kind.SET_ATTR, this, value, name=attribute)
            return builder.constant(None)

        saved.__getters__[name] = function_of(name, positional("self"), get)
        saved.__setters__[name] = function_of(name, positional("self", "value"), assign)
        saved.__constants__[distributions.LAZY + name] = True

    def _method(self, cls: type, member: Any, name: str) -> Function:
        key = member, cls if isinstance(member, classmethod) else issubclass(cls, tuple)
        if key not in self._methods:
            if isinstance(member, staticmethod):
                method = _with_unused_receiver(self._function(member.__func__))
            elif isinstance(member, classmethod):
                method = self._function(member.__func__, cls=cls)
            elif getattr(member, "__objclass__", None) is tuple:
                method = self.tuple_method(member.__name__)
            elif member is object.__init__:
                method = _constant(name, None)
            else:
                member = _RESTATED_METHODS.get(member, member)
                target = member._lampwork_target if isinstance(member, Compiled) else member
                # A record's own methods may use it as a tuple, so it is not just an object.
                is_of_object = isinstance(member, FunctionType) and not issubclass(cls, tuple)
                method = self._function(target, is_method=is_of_object)
            self._methods[key] = method
        return self._methods[key]


_RESTATED_METHODS: dict[object, object] = {
    functools.partial.__call__: prelude.call_partial,
    torch.distributions.Distribution.__init__: distributions.start_distribution,
}
_MODULE_CALLS = {
    "": prelude.call_forward,
    "forward": prelude.call_hooked_forward,
    "others": torch.nn.Module.__call__,
}


def _are_traces(methods: Mapping[str, Function]) -> bool:
    return bool(methods) and all(type(function) is not Function for function in methods.values())


def _compiled(function: object) -> Function | str:
    """Its compiled form, or else why it has none."""
    try:
        function = restated(function)
        compiled = compiled_form(function) if isinstance(function, FunctionType) else None
    except CompileError as error:
        return str(error)
    return compiled or f"it calls `{getattr(function, '__qualname__', 'a function')}` in Python"


def _with_unused_receiver(function: Function) -> Function:
    receiver = Parameter("_receiver", Parameter.POSITIONAL_ONLY)
    signature = function.signature.replace(
        parameters=[receiver, *function.signature.parameters.values()]
    )

    def emit(builder: Builder, _: Value, *inputs: Value) -> Value:
        return builder.emit(Kind.CALL_FUNCTION, *inputs, graph=function.graph)

    return function_of(function.name, signature, emit)


def _calling_attribute(name: str, replaced: Function) -> Function:
    """A method that passes its arguments on to what the instance holds under this name."""

    def emit(builder: Builder, instance: Value, args: Value, named: Value) -> Value:
        call = builder.emit(Kind.APPLY, builder.get_attribute(instance, name), args, named)
        return builder.call_method(call, "__call__")

    return function_of(replaced.name, ANY_METHOD, emit)


def _constant(name: str, value: object) -> Function:
    return function_of(name, positional("self"), lambda builder, _: builder.constant(value))


def _registry(registry: str, names: tuple[str, ...]) -> Function:
    """A file's module keeps its parameters and submodules as ordinary attributes."""

    def emit(builder: Builder, module: Value) -> Value:
        return builder.keyword_dict({name: builder.get_attribute(module, name) for name in names})

    return function_of(registry, positional("self"), emit)
