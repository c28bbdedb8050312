"""Objects that a trace holds by identity, since no graph can read them afresh.

Functions, classes, sets, arrays and a library's own tables are such objects. To pin one is to
assume that what the run can learn from it stays as it is, or else to give up the trace.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
import os
import sys
import threading
import weakref
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)

import numpy as np
import torch

from lampwork.frontend.constants import is_immutable
from lampwork.frontend.lowering.function import Compiled
from lampwork.tracer import purity
from lampwork.tracer.numbers import is_number
from lampwork.tracer.preconditions import MISSING, Precondition
from lampwork.tracer.purity import Author, author_of, module_of
from lampwork.tracer.snapshots import Snapshot, snapshot
from lampwork.tracer.tape import Tape

# Comparing an array of this size takes some 50 us of each call.
_LARGEST_ARRAY_BYTES = 1 << 20
_IS_MUTABLE_CLASS = 1 << 9  # Py_TPFLAGS_HEAPTYPE
MEMOISED = type(functools.cache(len))
_STEADY_MEMBERS = (FunctionType, staticmethod, classmethod, property)


class Pins:
    def __init__(
        self,
        tape: Tape,
        watch_class: Callable[[type], None],
        guard_if_known: Callable[[object, str], bool],
    ) -> None:
        self.tape, self._watch_class, self._guard_if_known = tape, watch_class, guard_if_known
        self.pinned: dict[int, object] = {}
        self.watched: dict[int, tuple[str, bool]] = {}  # Each one's path, and if it is a library's.
        self.cells: dict[str, list[CellType]] = defaultdict(list)  # By the variable's name.
        self.functions: dict[CodeType, list[FunctionType]] = defaultdict(list)
        self.memoised: dict[CodeType, functools._lru_cache_wrapper[object]] = {}
        # The modules and classes that any expression may give, by the names that they have.
        self.holders: dict[str, list[object]] = defaultdict(list)
        self.classes: dict[type, None] = {}
        self.reads_unseen = self.holds_programs_module = False
        self._members: dict[CodeType, list[tuple[type, str]]] = defaultdict(list)

    def pin(self, value: object, path: str, is_librarys: bool = False) -> None:
        pending = [value]
        while pending:
            value = pending.pop()
            if isinstance(value, Enum):  # A member is a constant, but its value may be a list.
                pending.append(value.value)
            is_plain = is_number(value) or (type(value) is not tuple and is_immutable(value))
            if not is_plain and id(value) not in self.pinned and not is_ours(value):
                self.pinned[id(value)] = value
                if not self._guard_if_known(value, path):
                    pending += self._pin_one(value, path, is_librarys)
        if self.reads_unseen and self.holds_programs_module:
            self.tape.give_up("it may read a module's variable through `attrgetter`")

    def _pin_one(self, value: object, path: str, is_librarys: bool) -> Iterator[object]:
        """Yields what it holds."""
        if isinstance(value, torch.Tensor | torch.nn.Module | Compiled) or _is_service(value):
            return
        if value is operator.attrgetter or type(value) is operator.attrgetter:
            self.reads_unseen = True
        if isinstance(value, ModuleType):
            self.holds_programs_module |= is_programs(value)
            for name in vars(value):
                self.holders[name].append(value)
        elif isinstance(value, type):
            self._require_pure(value, path)
            self.meet_class(value)
        elif isinstance(value, tuple | frozenset):
            yield from value
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, staticmethod | classmethod | property | MEMOISED):
            for function in _functions_in(value):
                self._meet_function(function)
            if isinstance(value, MEMOISED) and type(value.__wrapped__) is FunctionType:
                self.memoised[value.__wrapped__.__code__] = value
                if is_programs(value.__wrapped__):
                    self.tape.require(f"the cache of {path}", _CacheWatch(value).is_intact, ())
        elif isinstance(value, weakref.ref):
            if not isinstance(value(), torch.Tensor):  # RNNs only recognise their weights so.
                yield value()
        elif _is_routine(value):
            yield from self._pin_routine(value, path)
        else:
            yield from self._pin_instance(value, path, is_librarys)

    def _pin_routine(self, routine: object, path: str) -> Iterator[object]:
        receiver = getattr(routine, "__self__", None)
        # A function written in C has a receiver too, but unlike a method it knows its module.
        is_bound = receiver is not None and not getattr(routine, "__module__", None)
        if isinstance(receiver, type) and issubclass(receiver, torch.autograd.Function):
            self.tape.require_no_grad(f"`{path}` has a backward of its own")
        if isinstance(routine, MethodType):
            yield from (routine.__func__, receiver)
        elif is_bound and not isinstance(receiver, ModuleType):
            yield receiver
        else:
            self._require_pure(routine, path)
            if module_of(routine) == "contextlib":  # `contextmanager` hides whose code it is.
                self._require_pure(inspect.unwrap(routine), path)  # type: ignore[arg-type]
            if type(routine) is FunctionType:
                self._meet_function(routine)
                if module_of(routine) == "functools":  # A dispatcher, whose table may grow.
                    yield getattr(routine, "registry", None)
            if callable(routine) and purity.reads_torch_setting(routine):
                self._require_setting(routine, path)

    def _require_setting(self, getter: Callable[..., object], path: str) -> None:
        if "autocast" in getter.__name__:
            self.tape.depends_on_autocast = True
            return
        try:
            answer = getter()
        except Exception:  # It takes arguments, or does not apply to this build.
            return
        if is_immutable(answer):
            self.tape.require(f"{path}()", getter, (), is_librarys=True)

    def _pin_instance(self, value: object, path: str, is_librarys: bool) -> Iterator[object]:
        cls = type(value)
        if isinstance(value, np.ndarray) and value.nbytes > _LARGEST_ARRAY_BYTES:
            self.tape.give_up(f"`{path}` is a large NumPy array", "Keep it in a tensor.")
        if contents := snapshot(value):
            yield from self._require_contents(value, contents, path, is_librarys)
        if is_program_object(value) and cls is not SimpleNamespace:
            self.watched[id(value)] = path, is_librarys
            self.meet_class(cls)
            self._watch_class(cls)
        elif isinstance(value, threading.local):  # Each thread has attributes of its own.
            own = Snapshot(_attributes, partial(_set_attributes, value, dict(vars(value))))
            yield from self._require_contents(value, own, path, is_librarys)
        elif isinstance(value, Iterator | np.ndarray) and not contents:
            self.tape.give_up(f"`{path}` is a {cls.__name__}, whose state a trace cannot see")
        else:
            self._require_pure(cls, path)
            self.meet_class(cls)
            if not module_of(cls).startswith(("torch._", "typing", "numpy")):
                yield getattr(value, "__dict__", None)

    def _require_contents(
        self, value: object, contents: Snapshot, path: str, is_librarys: bool
    ) -> Iterator[object]:
        what = f"the contents of {path}"
        self.tape.require(what, contents.read, (value,), contents.restore, is_librarys)
        yield from contents.read(value)

    def _require_pure(self, definition: object, path: str) -> None:
        if not purity.is_pure(definition):
            self.tape.give_up(f"it uses `{path}`, which depends on more than a trace can see")

    def _meet_function(self, function: FunctionType) -> None:
        """A frame does not say which function it runs, so its cells are looked for among these."""
        code = function.__code__
        if function in self.functions[code]:
            return
        self.functions[code].append(function)
        inner = [getattr(function, "__wrapped__", None)]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.cells[name].append(cell)
            inner.append(contents_of(cell))
        for each in inner:
            if type(each) is FunctionType:
                self._meet_function(each)

    def meet_class(self, cls: type) -> None:
        for base in cls.__mro__ if cls not in self.classes else ():
            if base in self.classes or author_of(module_of(base)) is Author.PLATFORM:
                continue
            self.classes[base] = None
            for name, member in vars(base).items():
                for function in _functions_in(member):
                    self._members[function.__code__].append((base, name))
                if hasattr(type(member), "__get__") and is_program_object(member):
                    # A descriptor runs before its attribute is known to have been read.
                    self.pin(member, f"{base.__name__}.{name}", not is_programs(base))
            for name in _data_names(base):
                self.holders[name].append(base)

    def enter(self, code: CodeType) -> None:
        """Python may have found this code on a class unasked: an operator, say, or by `super()`."""
        for base, name in self._members.pop(code, ()):
            heirs = [cls for cls in self.classes if base in cls.__mro__ and name.startswith("__")]
            for cls in (base, *heirs):
                self.pin_member(cls, name)

    def pin_member(self, cls: type, name: str) -> None:
        self.require_member(cls, name)
        self.pin(class_member(cls, name), f"{cls.__name__}.{name}", not is_programs(cls))

    def require_member(
        self, cls: type, name: str, is_in_graph: bool = False
    ) -> Precondition | None:
        member = class_member(cls, name)
        if is_ours(member) or isinstance(member, MemberDescriptorType) or issubclass(cls, Enum):
            return None
        is_steady = isinstance(member, _STEADY_MEMBERS) or not hasattr(type(member), "__get__")
        read, args = (getattr, (cls, name, MISSING)) if is_steady else (class_member, (cls, name))
        restore = partial(put_back, cls, name, vars(cls).get(name, MISSING))
        what, is_librarys = f"{cls.__name__}.{name}", not is_programs(cls)
        return self.tape.require(what, read, args, restore, is_librarys, is_in_graph)

    def touch(self, owner: object, name: str) -> None:
        """An attribute of a watched object is being read, or is about to be written."""
        path, is_librarys = self.watched[id(owner)]
        value = stored(owner, name)
        restore = partial(_store, owner, name, value)
        is_plain = type(table := getattr(owner, "__dict__", None)) is dict
        read, args = (dict.get, (table, name, MISSING)) if is_plain else (stored, (owner, name))
        first = self.tape.require(f"{path}.{name}", read, args, restore, is_librarys)
        if value is MISSING:
            self.pin_member(type(owner), name)
        elif value is first.expected:  # Any other value is one that the run has made.
            self.pin(value, f"{path}.{name}", is_librarys)


class _CacheWatch:
    """Clearing a memoised function's cache also puts its counts back to zero."""

    def __init__(self, memoised: functools._lru_cache_wrapper[object]) -> None:
        self._memoised, self._calls = memoised, 0.0

    def is_intact(self) -> bool:
        info = self._memoised.cache_info()
        calls = info.hits + info.misses
        self._calls = calls if calls >= self._calls else math.inf
        return self._calls < math.inf


def is_programs(definition: object) -> bool:
    return author_of(module_of(definition)) is Author.PROGRAM


def is_program_object(value: object) -> bool:
    """Whether it holds a program's data in attributes, and is not a service such as a logger."""
    cls = type(value)
    if cls is SimpleNamespace or isinstance(value, torch.nn.Module | Compiled):
        return True
    is_record = cls.__module__ == "argparse" or author_of(module_of(cls)) is not Author.PLATFORM
    is_plain = purity.is_written_in_python(cls) or isinstance(value, list | dict)
    return is_record and is_plain and bool(cls.__flags__ & _IS_MUTABLE_CLASS)


def is_ours(value: object) -> bool:
    """Whether it is one of the tracer's stand-ins."""
    function = value.__func__ if isinstance(value, MethodType | classmethod) else value
    return type(function) is FunctionType and module_of(function).startswith("lampwork.tracer")


def _is_routine(value: object) -> bool:
    is_like_one = inspect.isroutine(value) or isinstance(value, MethodWrapperType)
    return is_like_one and not is_program_object(value)


def _is_service(value: object) -> bool:
    """What a program gets from these is either left out of a trace or watched in another way."""
    if any(value is each for each in (sys.stdout, sys.stderr, sys.modules, os.environ, MISSING)):
        return True
    return any(purity.is_for_people(base.__module__) for base in type(value).__mro__)


def _data_names(cls: type) -> Iterator[str]:
    """Those that it inherits count too, since it may later be given one of its own."""
    bases = [base for base in cls.__mro__ if author_of(module_of(base)) is not Author.PLATFORM]
    for name, member in ChainMap(*map(dict, map(vars, bases))).items():
        if not hasattr(type(member), "__get__") and not name.startswith("__"):
            yield name


def _functions_in(member: object) -> Iterator[FunctionType]:
    if isinstance(member, property):
        parts: tuple[object, ...] = member.fget, member.fset, member.fdel
    elif isinstance(member, staticmethod | classmethod | MEMOISED):
        parts = (member.__wrapped__,)
    else:
        parts = (member,)
    return (part for part in parts if type(part) is FunctionType)


def contents_of(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return MISSING


def class_member(cls: type, name: str) -> object:
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def stored(owner: object, name: str) -> object:
    """What the instance itself holds under a name. No code of its class is run."""
    try:
        return object.__getattribute__(owner, "__dict__").get(name, MISSING)
    except AttributeError:
        slot = class_member(type(owner), name)
    try:
        return slot.__get__(owner) if isinstance(slot, MemberDescriptorType) else MISSING
    except AttributeError:
        return MISSING


def _store(owner: object, name: str, value: object) -> None:
    if value is MISSING:
        object.__delattr__(owner, name)
    else:
        object.__setattr__(owner, name, value)


def put_back(owner: object, name: str, value: object) -> None:
    if value is not MISSING:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def _attributes(owner: object) -> tuple[object, ...]:
    return *vars(owner), *vars(owner).values()


def _set_attributes(owner: object, attributes: dict[str, object]) -> None:
    vars(owner).clear()
    vars(owner).update(attributes)
