"""What a traced program reads from and writes to the objects that it did not make.

Each is known by the path that reached it, so the graph reads it afresh at every call. Python values
found on the way are guarded. Writes are replayed at the end, after the last guard.
"""

from __future__ import annotations

import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from lampwork.frontend.constants import is_definition, is_immutable
from lampwork.frontend.lowering.function import Compiled
from lampwork.hosts.torch.constants import constant_form
from lampwork.hosts.torch.tensors import handles_functions_itself
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import BOOL
from lampwork.tracer.guards import (
    HOOKS,
    count_attributes,
    has_own_attribute,
    lacks_hooks,
    read_attribute,
)
from lampwork.tracer.numbers import Number, number
from lampwork.tracer.pins import Pins, class_member, is_program_object, is_programs, stored
from lampwork.tracer.preconditions import MISSING
from lampwork.tracer.results import MOST_NESTED, Results, slots_of
from lampwork.tracer.tape import Tape
from lampwork.tracer.tensor_classes import TensorClasses

_REGISTRIES = ("_parameters", "_buffers", "_modules")
# An `is` whose operands are not known takes a guard for each pair of arguments.
_MOST_COMPARED = 32

Contents = list[object] | dict[object, object]


@dataclass
class Known:
    real: Any
    value: Value
    path: str
    contents: Contents | None = None  # A copy of a list or dict as it was found.
    attributes: dict[str, object] | None = None  # Likewise of an object's `__dict__`.
    read: dict[str, object] = field(default_factory=dict)
    written: dict[str, None] = field(default_factory=dict)


class Objects:
    def __init__(self, tape: Tape, watch_class: Callable[[type], None]) -> None:
        self.tape, self._watch_class = tape, watch_class
        self.known: dict[int, Known] = {}
        self.arguments: dict[int, Known] = {}  # The arguments, and what their containers hold.
        self.made: dict[int, object] = {}  # The modules that the run has constructed.
        self.pins = Pins(tape, watch_class, self._guard_if_known)
        self.results, self.classes = Results(self), TensorClasses(self)

    def show(
        self, real: object, value: Value, path: str, varies: bool = False, depth: int = 0
    ) -> object:
        """Tie `real` to `value`, with guards. With `varies`, numbers come back traced."""
        tape, kind = self.tape, type(real)
        if depth > MOST_NESTED:
            tape.cannot(f"containers nested more than {MOST_NESTED} deep", "")
        if isinstance(real, Number):
            return real
        if varies and kind in (int, float):
            tape.guard(value, kind, path, of_type=True)
            return number(tape, value, real, path)
        is_container = isinstance(real, (list, dict, tuple)) and not (kind is tuple and not real)
        is_tensor = isinstance(real, torch.Tensor)
        is_record = is_program_object(real) and not (is_immutable(real) or is_definition(real))
        if not (is_container or is_tensor or is_record):
            if kind is set:  # In a file, this test is made by value.
                self._guard_object(value, real, path)
            else:
                tape.guard(value, real, path)
            if not isinstance(real, np.generic):
                self.hold(real, path, is_librarys=False)
            return real
        known = self.known.get(id(real))
        if first := (tape.find(real) if is_tensor else known and known.value):
            tape.guard_test("aten::__is__", value, first, outcome=True, what=f"{path} is shared")
            return real
        if id(real) in self.pins.pinned and not isinstance(real, tuple):
            self._guard_object(value, real, path)
        if is_tensor:
            if torch.nn.parameter.is_lazy(real):
                tape.give_up(f"{path} has no sizes until the module's first call")
            if handles_functions_itself(real):
                tape.give_up(f"the class of {path} has a `__torch_function__` of its own")
            tape.guard(value, torch.Tensor, path, of_type=True)
            tape.bind(real, value, is_exposed=True)
            self.known[id(real)] = Known(real, value, path)
            self.classes.meet(self.known[id(real)])
            return real
        tape.guard(value, kind, path, of_type=True)
        return self._show_inside(Known(real, value, path), varies, depth + 1)

    def show_argument(self, real: object, value: Value) -> object:
        start = len(self.known)
        shown = self.show(real, value, value.name, varies=True)
        for key, known in itertools.islice(self.known.items(), start, None):
            self.arguments[key] = known
            if isinstance(known.real, torch.Tensor):
                self.tape.note_calls_memory(known.real)
        return shown

    def _show_inside(self, known: Known, varies: bool, depth: int) -> object:
        tape, real, value = self.tape, known.real, known.value
        if not isinstance(real, tuple):
            self.known[id(real)] = known
        self.pins.meet_class(type(real))
        if isinstance(real, (list, tuple, dict)):
            items = self._show_items(known, varies and type(real) is tuple, depth)
            if varies and type(real) is tuple:
                return tuple(items)
        if type(real) is SimpleNamespace:  # Its class cannot be watched.
            known.attributes = dict(vars(real))
            self._guard_attribute_count(known)
            for name, item in vars(real).items():
                part = tape.get_attribute(value, name)
                self.show(item, part, f"{known.path}.{name}", False, depth)
        elif is_program_object(real) and not isinstance(real, (tuple, Compiled)):
            known.attributes = dict(vars(real)) if hasattr(real, "__dict__") else None
            self._watch_class(type(real))
            if callable(real) and is_programs(type(real)):
                self.pins.pin_member(type(real), "__call__")
        return real

    def _show_items(self, known: Known, varies: bool, depth: int) -> list[object]:
        tape, real, value = self.tape, known.real, known.value
        tape.guard(tape.emit("aten::len", value), len(real), f"len({known.path})")
        if type(real) in (dict, OrderedDict) and real and all(map(is_immutable, real)):
            keys = tape.emit(Kind.TUPLE, tape.emit("aten::keys", value))
            tape.guard(keys, tuple(real), f"the keys of {known.path}")
        elif isinstance(real, dict):
            for held in map(tape.constant, map(constant_form, real)):
                what = f"a key is in {known.path}"
                tape.guard_test("aten::__contains__", value, held, outcome=True, what=what)
        pairs = list(real.items() if isinstance(real, dict) else enumerate(real))
        known.contents = dict(pairs) if isinstance(real, dict) else list(real)
        items = []
        for key, item in pairs:
            part = tape.emit("aten::__getitem__", value, tape.constant(constant_form(key)))
            items.append(self.show(item, part, f"{known.path}[{key!r}]", varies, depth))
        return items

    def hold(self, real: object, path: str, is_librarys: bool) -> None:
        """The program has got this very object, and will get it at each call."""
        is_data = isinstance(real, list | dict) or is_program_object(real)
        if is_librarys or self.tape.is_committed or is_definition(real) or is_immutable(real):
            self.pins.pin(real, path, is_librarys)
        elif isinstance(real, MethodType) and is_program_object(real.__self__):
            self.pins.pinned[id(real)] = real
            self.pins.pin(real.__func__, path)
            self._show_fixed(real.__self__, path)
        elif isinstance(real, partial):
            self.pins.pinned[id(real)] = real
            self._show_fixed((real.func, real.args, real.keywords), path)
        elif is_data:
            self._show_fixed(real, path)
        else:
            self.pins.pin(real, path)

    def _show_fixed(self, real: object, path: str) -> None:
        if not self._guard_if_known(real, path):
            self.show(real, self.tape.fixed(real), path)

    def _guard_if_known(self, real: object, path: str) -> bool:
        """An object that some path has led to is now held by identity too."""
        if known := self.known.get(id(real)):
            self._guard_object(known.value, real, known.path)
        return known is not None

    def _guard_object(self, value: Value, real: object, path: str) -> None:
        if value is not (fixed := self.tape.fixed(real)):
            what = f"{path} is the same {type(real).__name__}"
            self.tape.guard_test("aten::__is__", value, fixed, outcome=True, what=what)

    def find(self, owner: object) -> Known | None:
        """A module that no path has led to, and that the run did not make, is a constant."""
        is_stray = id(owner) not in self.known and id(owner) not in self.made
        if is_stray and issubclass(type(owner), torch.nn.Module):
            self._show_fixed(owner, type(owner).__name__)
        return self.known.get(id(owner))

    def is_traced(self, real: object) -> bool:
        """Whether another object may stand in its place in a later call."""
        return id(real) in self.known or issubclass(type(real), torch.Tensor)

    def guard_identity(self, first: object, second: object) -> None:
        """The program asks whether these are one object. Either may be MISSING, for unknown."""
        if first is MISSING and second is MISSING and len(self.arguments) > _MOST_COMPARED:
            self.tape.give_up("it asks whether two objects are the same, and may mean any of many")
        # An unknown operand may be an argument, or what was just computed, as in `x.float() is x`.
        candidates = [(_kind(known.real), known.value) for known in self.arguments.values()]
        candidates += ((torch.Tensor, value) for value in self.tape.latest)
        sides = (
            candidates if side is MISSING else [(_kind(side), self.results.value_of(side))]
            for side in (first, second)
        )
        for (kind, a), (other_kind, b) in itertools.product(*sides):
            if a is not b and kind is other_kind:
                self.tape.guard_test(
                    "aten::__is__", a, b, outcome=False, what="they are one object"
                )

    def read(self, known: Known, name: str, found: object) -> object:
        """`found` is the attribute's value, or MISSING."""
        if name in known.written:
            return found
        if name not in known.read:
            with self.tape.paused():
                self.tape.locate()
                known.read[name] = self._read(known, name, found)
        return known.read[name] if isinstance(known.read[name], Number) else found

    def read_all(self, known: Known) -> None:
        """The program has its `__dict__`, and may look at anything there."""
        self._guard_attribute_count(known)
        for name in slots_of(type(known.real)):
            self._read_exactly(known, name, getattr(known.real, name, MISSING))
        for name, before in (known.attributes or {}).items():
            if stored(known.real, name) is before:
                self._read_exactly(known, name, before)

    def _read_exactly(self, known: Known, name: str, found: object) -> None:
        if isinstance(shown := self.read(known, name, found), Number) and shown is not found:
            self.tape.guard(shown.value, found, shown.what)

    def _guard_attribute_count(self, known: Known) -> None:
        if known.attributes is not None:
            count, what = len(known.attributes), f"len(vars({known.path}))"
            self.tape.guard_live(count_attributes(), known.value, expected=count, what=what)

    def _read(self, known: Known, name: str, found: object) -> object:
        tape, memory, path = self.tape, self.tape.memory, f"{known.path}.{name}"
        if self._is_inherited(known, name):
            return None
        if name in HOOKS and self._lacks_hooks(known):
            value = tape.get_attribute(known.value, name)
            self.known[id(found)] = Known(found, value, path, contents={})
            return found
        if found is MISSING:
            memory.optional.add(path)
        if path in memory.optional:
            exists = tape.call_method(known.value, "__hasattr__", tape.constant(name))
            tape.guard(exists, found is not MISSING, f"hasattr({known.path}, {name!r})")
        if found is MISSING:
            return found
        if is_immutable(found) and _is_made_up(known.real, name):
            tape.guard_live(
                read_attribute(name), known.value, expected=constant_form(found), what=path
            )
            return found
        if type(found) in (int, float) and memory.numbers.setdefault(path, found) != found:
            memory.varying.add(path)
        value = tape.get_attribute(known.value, name)
        value.name = name if name.isidentifier() else ""
        return self.show(found, value, path, path in memory.varying)

    def _is_inherited(self, known: Known, name: str) -> bool:
        """Pins the attribute if it is part of the class's code, or one of a library's tables."""
        cls = type(known.real)
        member = class_member(cls, name)
        is_own = stored(known.real, name) is not MISSING and not isinstance(member, property)
        if is_own or member is MISSING or type(member) is MemberDescriptorType:
            return False
        definer = next(base for base in cls.__mro__ if name in vars(base))
        is_code = hasattr(type(member), "__get__") or is_definition(member)
        if is_immutable(member) or (is_programs(definer) and not is_code):
            return False
        if definer is not torch.nn.Module:
            self.pins.pin_member(cls, name)
            if not hasattr(type(member), "__set__"):
                self.guard_absent(known, name)
        return True

    def guard_absent(self, known: Known, name: str) -> None:
        """The instance itself has nothing of this name, so its class is asked."""
        if known.attributes is not None:
            operands, what = (
                (known.value, self.tape.constant(name)),
                f"{name!r} in vars({known.path})",
            )
            self.tape.guard_live(has_own_attribute(), *operands, expected=False, what=what)

    def _lacks_hooks(self, known: Known) -> bool:
        """Every call of every module asks this, so it is one guard rather than a dozen."""

        def ask() -> bool:
            answer = not any(vars(known.real)[name] for name in HOOKS)
            test = self.tape.emit(Kind.CALL_FUNCTION, known.value, type=BOOL, graph=lacks_hooks())
            self.tape.guard(test, answer, f"{known.path} has no hooks")
            return answer

        is_module = isinstance(known.real, torch.nn.Module)
        return is_module and self.tape.once((known.value, HOOKS), ask)

    def will_write(self, known: Known, name: str) -> None:
        real = known.real
        if name in known.written:
            return
        known.written[name] = None
        if type(known.read.get(name)) in (int, float):
            self.tape.memory.varying.add(f"{known.path}.{name}")
        if known.attributes is None or type(class_member(type(real), name)) is MemberDescriptorType:
            self.tape.changes.callback(object.__setattr__, real, name, getattr(real, name, None))
            return
        attributes, before = vars(real), known.attributes.get(name, MISSING)
        self.tape.changes.callback(_put_back, attributes, name, before)
        for table in (attributes[key] for key in _REGISTRIES if key in attributes):
            self.tape.changes.callback(_put_back, table, name, table.get(name, MISSING))

    def note_unseen_writes(self) -> None:
        """Those made through a `__dict__`, or by `object.__setattr__`."""
        for known in list(self.known.values()):
            before = known.attributes
            if before is not None and not _same_contents(now := vars(known.real), before):
                for name in before | now:
                    if now.get(name, MISSING) is not before.get(name, MISSING):
                        self.will_write(known, name)

    def changed_containers(self) -> Iterator[Known]:
        for known in list(self.known.values()):
            if known.contents is not None and not _same_contents(known.real, known.contents):
                yield known

    def keep_writes(self) -> None:
        """Emit the assignments made so far, and the changes to lists and dicts."""
        self.note_unseen_writes()
        tape, writes, value_of = self.tape, [], self.results.value_of
        for known in list(self.known.values()):
            for name in known.written:
                if not hasattr(known.real, name):
                    tape.give_up(f"it deletes {known.path}.{name}", "Assign None instead.")
                writes.append((known.value, name, value_of(getattr(known.real, name))))
            if known.written:
                known.read = {k: v for k, v in known.read.items() if k not in known.written}
                known.written = {}
                _look_again(known)
        refills = []
        for known in self.changed_containers():
            refills.append((known, self.results.construct(known.real)))
            self.take_back(known)
        if writes or refills:
            tape.commit()
        for owner, name, value in writes:
            tape.node(Kind.SET_ATTR, owner, value, name=name)
        for known, contents in refills:
            tape.emit("aten::clear", known.value)
            is_list = isinstance(known.real, list)
            tape.emit("aten::extend" if is_list else "aten::update", known.value, contents)

    def take_back(self, known: Known) -> None:
        """Have a list or dict restored when the run is undone."""
        real = known.real
        self.tape.changes.callback(_refill, real, known.contents)
        known.contents = list(real) if isinstance(real, list) else dict(real)

    def forget_state(self) -> None:
        """Code that was not followed has changed things, so what is read next is read again."""
        for known in self.known.values():
            known.read = {}
            _look_again(known)
        for known in self.changed_containers():
            self.take_back(known)

    def remember(self, real: object, value: Value) -> None:
        """An immutable result that can be passed on whole, rather than built again."""
        self.known[id(real)] = Known(real, value, "a result")


def registered(module: object, name: str) -> object:
    """The parameter, buffer or submodule of this name, or MISSING."""
    for registry in _REGISTRIES:
        if isinstance(table := stored(module, registry), dict) and name in table:
            return table[name]
    return MISSING


def _is_made_up(owner: object, name: str) -> bool:
    """Whether only the class's `__getattribute__` knows the name, which no file could ask."""
    places = stored(owner, name), registered(owner, name), class_member(type(owner), name)
    return all(place is MISSING for place in places)


def _kind(real: object) -> type:
    return torch.Tensor if isinstance(real, torch.Tensor) else type(real)


def _look_again(known: Known) -> None:
    if known.attributes is not None:
        known.attributes = dict(vars(known.real))


def _same_contents(now: Any, before: Any) -> bool:
    if isinstance(now, dict):
        return list(now) == list(before) and _same_contents([*now.values()], [*before.values()])
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _put_back(table: dict[str, object], name: str, value: object) -> None:
    if value is MISSING:
        table.pop(name, None)
    else:
        table[name] = value


def _refill(container: Any, contents: Contents | None) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents or ())
