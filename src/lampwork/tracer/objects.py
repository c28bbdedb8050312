"""What a traced program reads from and writes to the objects that it did not make.

Each is known by the path that reached it, so the graph reads it afresh at every call. Python values
found on the way are guarded. Writes are replayed at the end, after the last guard.
"""

from __future__ import annotations

import dis
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from lampwork.frontend.constants import is_definition, is_immutable
from lampwork.frontend.lowering.function import Compiled
from lampwork.frontend.python.source import Origin, home_of, origin_of
from lampwork.hosts.torch.constants import constant_form
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import BOOL
from lampwork.tracer.guards import HOOKS, lacks_hooks
from lampwork.tracer.numbers import is_number, number
from lampwork.tracer.tape import COMMIT, Tape

MISSING: Any = object()
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_MOST_NESTED = 100
_IS_MUTABLE_CLASS = 1 << 9  # Py_TPFLAGS_HEAPTYPE


@dataclass
class Known:
    real: Any
    value: Value
    path: str
    contents: Any = None  # A copy of a list or dict as it was found.
    read: dict[str, Any] = field(default_factory=dict)
    written: dict[str, None] = field(default_factory=dict)


class Objects:
    def __init__(self, tape: Tape, watch_class: Callable[[type], None]) -> None:
        self.tape, self._watch_class = tape, watch_class
        self.known: dict[int, Known] = {}
        self.made: dict[int, Any] = {}  # The modules that the run has constructed.
        self._functions: set[FunctionType] = set()
        self._built: dict[int, tuple[Any, Value | None]] = {}

    def show(self, real: Any, value: Value, path: str, varies: bool = False, depth: int = 0) -> Any:
        """Tie `real` to `value`, with guards. With `varies`, numbers come back traced."""
        tape, kind = self.tape, type(real)
        if depth > _MOST_NESTED:
            tape.cannot(f"containers nested more than {_MOST_NESTED} deep", "")
        if is_number(real):
            return real
        if varies and kind in (int, float):
            tape.guard(value, kind, path, of_type=True)
            return number(tape, value, real, path)
        is_container = isinstance(real, (list, dict)) or (isinstance(real, tuple) and len(real) > 0)
        if not is_container and (is_immutable(real) or is_definition(real)):
            tape.guard(value, real, path)
            self.follow_function(real)
            return real
        if isinstance(real, np.generic):
            tape.guard(value, real, path)
            return real
        is_tensor = isinstance(real, torch.Tensor)
        known = self.known.get(id(real))
        if first := (tape.find(real) if is_tensor else known and known.value):
            tape.guard_test("aten::__is__", value, first, outcome=True, what=f"{path} is shared")
        elif is_tensor:
            tape.guard(value, torch.Tensor, path, of_type=True)
            tape.bind(real, value, is_exposed=True)
            self.known[id(real)] = Known(real, value, path)
        elif is_container or _is_program_object(real):
            tape.guard(value, kind, path, of_type=True)
            return self._show_inside(Known(real, value, path), varies, depth + 1)
        else:
            tape.guard(value, real, path)
            self.follow_function(real)
        return real

    def _show_inside(self, known: Known, varies: bool, depth: int) -> Any:
        tape, real, value = self.tape, known.real, known.value
        if not isinstance(real, tuple):
            self.known[id(real)] = known
        if isinstance(real, (list, tuple, dict)):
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
            varies = varies and type(real) is tuple
            items = []
            for key, item in pairs:
                part = tape.emit("aten::__getitem__", value, tape.constant(constant_form(key)))
                items.append(self.show(item, part, f"{known.path}[{key!r}]", varies, depth))
            if varies:
                return tuple(items)
        if type(real) is SimpleNamespace:  # Its class cannot be watched.
            known.contents = dict(vars(real))
            for name, item in vars(real).items():
                self.show(
                    item, tape.get_attribute(value, name), f"{known.path}.{name}", False, depth
                )
        elif _is_program_object(real) and not isinstance(real, (tuple, Compiled)):
            self._watch_class(type(real))
        return real

    def follow_function(self, function: Any) -> None:
        """Tie down the globals and the captured variables of one of the user's functions."""
        if isinstance(function, partial):
            self._show_fixed((function.func, function.args, function.keywords), "partial")
        if isinstance(function, MethodType):
            self._show_fixed(function.__self__, "self")
            function = function.__func__
        if type(function) is not FunctionType or function in self._functions:
            return
        self._functions.add(function)
        self.follow_function(getattr(function, "__wrapped__", None))
        if origin_of(home_of(function)) is not Origin.USER:
            return
        tape, variables, code = self.tape, function.__globals__, function.__code__
        for name in _globals_read(code):
            if name in variables and is_definition(variables[name]):
                self.follow_function(variables[name])
            elif name in variables:
                read = tape.emit("aten::__getitem__", tape.constant(variables), tape.constant(name))
                self.show(variables[name], read, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                contents = cell.cell_contents
            except ValueError:  # The variable has no value yet.
                continue
            self.show(contents, tape.get_attribute(tape.constant(cell), "cell_contents"), name)

    def _show_fixed(self, real: Any, path: str) -> None:
        if id(real) not in self.known:
            self.show(real, self.tape.constant(real), path)

    def find(self, owner: Any) -> Known | None:
        """A module that no path has led to, and that the run did not make, is a constant."""
        is_stray = id(owner) not in self.known and id(owner) not in self.made
        if is_stray and issubclass(type(owner), torch.nn.Module):
            self._show_fixed(owner, type(owner).__name__)
        return self.known.get(id(owner))

    def read(self, known: Known, name: str, found: Any) -> Any:
        """`found` is the attribute's value, or MISSING."""
        if name in known.written:
            return found
        if name not in known.read:
            known.read[name] = self._read(known, name, found)
        return known.read[name] if is_number(known.read[name]) else found

    def _read(self, known: Known, name: str, found: Any) -> Any:
        tape, memory, path = self.tape, self.tape.memory, f"{known.path}.{name}"
        member = getattr(type(known.real), name, MISSING)
        is_data = is_immutable(member) or member is MISSING or type(member) is MemberDescriptorType
        if not is_data and name not in getattr(known.real, "__dict__", ()):
            self.follow_function(member)
            return found
        tape.locate()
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
        if type(found) in (int, float) and memory.numbers.setdefault(path, found) != found:
            memory.varying.add(path)
        value = tape.get_attribute(known.value, name)
        value.name = name if name.isidentifier() else ""
        return self.show(found, value, path, path in memory.varying)

    def _lacks_hooks(self, known: Known) -> bool:
        """Every call of every module asks this, so it is one guard rather than a dozen."""

        def ask() -> bool:
            answer = not any(vars(known.real)[name] for name in HOOKS)
            test = self.tape.emit(Kind.CALL_FUNCTION, known.value, type=BOOL, graph=lacks_hooks())
            self.tape.guard(test, answer, f"{known.path} has no hooks")
            return answer

        is_module = isinstance(known.real, torch.nn.Module)
        return is_module and bool(self.tape.once((known.value, HOOKS), ask))

    def will_write(self, known: Known, name: str) -> None:
        real = known.real
        if name in known.written or hasattr(getattr(type(real), name, None), "fset"):
            return
        known.written[name] = None
        if type(known.read.get(name)) in (int, float):
            self.tape.memory.varying.add(f"{known.path}.{name}")
        if not hasattr(real, "__dict__"):
            self.tape.changes.callback(object.__setattr__, real, name, getattr(real, name, None))
            return
        attributes = vars(real)
        for table in (attributes, *(attributes[key] for key in _REGISTRIES if key in attributes)):
            self.tape.changes.callback(_put_back, table, name, table.get(name, MISSING))

    def changed_containers(self) -> Iterator[Known]:
        for known in list(self.known.values()):
            now = vars(known.real) if type(known.real) is SimpleNamespace else known.real
            if known.contents is not None and not _same_contents(now, known.contents):
                yield known

    def keep_writes(self) -> None:
        """Emit the assignments made so far, and the changes to lists and dicts."""
        tape, writes = self.tape, []
        for known in list(self.known.values()):
            for name in known.written:
                if not hasattr(known.real, name):
                    tape.cannot(f"the deletion of {known.path}.{name}", "Assign None instead.")
                writes.append((known.value, name, self.value_of(getattr(known.real, name))))
            known.read = {k: v for k, v in known.read.items() if k not in known.written}
            known.written = {}
        refills = []
        for known in self.changed_containers():
            if type(known.real) is SimpleNamespace:
                items = vars(known.real).items()
                writes += [(known.value, name, self.value_of(item)) for name, item in items]
            else:
                refills.append((known, self._construct(known.real, 0)))
            self.take_back(known)
        if writes or refills:
            tape.node(COMMIT)
        for owner, name, value in writes:
            tape.node(Kind.SET_ATTR, owner, value, name=name)
        for known, contents in refills:
            tape.emit("aten::clear", known.value)
            is_list = isinstance(known.real, list)
            tape.emit("aten::extend" if is_list else "aten::update", known.value, contents)

    def take_back(self, known: Known) -> None:
        """Have a list or dict restored when the run is undone."""
        real = vars(known.real) if type(known.real) is SimpleNamespace else known.real
        self.tape.changes.callback(_refill, real, known.contents)
        known.contents = list(real) if isinstance(real, list) else dict(real)

    def value_of(self, real: Any, depth: int = 0) -> Value:
        """The value that stands for anything that the program holds."""
        tape = self.tape
        if is_number(real):
            return real.value if real.tape is tape else tape.constant(real.actual)
        if isinstance(real, torch.Tensor):
            if (value := tape.find(real)) is None:
                tape.bind(real, value := tape.constant(real), is_exposed=True)
            return value
        if id(real) in self.known and id(real) not in self._built:
            return self.known[id(real)].value
        if isinstance(real, np.generic) and real.dtype.kind in "biuf":
            return tape.constant(real.item())
        if isinstance(real, (tuple, slice)):
            return self._construct(real, depth)
        if isinstance(real, (list, dict)) or (_is_program_object(real) and not callable(real)):
            return self._construct_once(real, depth)
        return tape.constant(constant_form(real))

    def operand(self, real: Any) -> Value:
        """`value_of`, for an operator, which only looks at a list and does not keep it."""
        if type(real) in (list, torch.Size):
            return self.tape.list([self.operand(item) for item in real])
        return self.value_of(real)

    def forget_state(self) -> None:
        """Code that was not followed has changed things, so what is read next is read again."""
        for known in self.known.values():
            known.read = {}
        for known in self.changed_containers():
            self.take_back(known)

    def forget_built(self) -> None:
        self._built.clear()

    def _construct_once(self, real: Any, depth: int) -> Value:
        if id(real) not in self._built:
            self._built[id(real)] = real, None
            self._built[id(real)] = real, self._construct(real, depth)
        if (value := self._built[id(real)][1]) is None:
            self.tape.cannot(f"a {type(real).__name__} that holds itself", "")
        return value

    def _construct(self, real: Any, depth: int) -> Value:
        tape, kind = self.tape, type(real)
        if depth > _MOST_NESTED:
            tape.cannot(f"containers nested more than {_MOST_NESTED} deep", "")

        def values(items: Any) -> list[Value]:
            return [self.value_of(item, depth + 1) for item in items]

        def table(mapping: Any) -> Value:
            return tape.dict(values(mapping.keys()), values(mapping.values()))

        if kind is slice:
            return tape.emit(Kind.SLICE, *values((real.start, real.stop, real.step)))
        if kind is torch.Size:
            return tape.emit(Kind.SIZE, tape.list(values(real)))
        if kind is tuple:
            return tape.tuple(values(real))
        if isinstance(real, tuple):
            if hasattr(kind, "n_fields"):  # What `x.max(dim)` gives is not made as tuples are.
                return tape.emit(Kind.PYTHON_OP, tape.tuple(values(real)), function=kind)
            return tape.emit(Kind.NAMED_TUPLE, tape.constant(kind), *values(real))
        items = tape.constant(None)
        if isinstance(real, (list, dict)):
            items = tape.list(values(real)) if isinstance(real, list) else table(real)
            if kind in (list, dict) or id(real) in self.known:
                return items
        return tape.emit(Kind.OBJECT, tape.constant(kind), table(_attributes(real)), items)

    def remember(self, real: Any, value: Value) -> None:
        """An immutable result that can be passed on whole, rather than built again."""
        self.known[id(real)] = Known(real, value, "a result")


def _attributes(real: Any) -> dict[str, Any]:
    members = (item for base in type(real).__mro__ for item in vars(base).items())
    slots = [name for name, member in members if type(member) is MemberDescriptorType]
    filled = {name: getattr(real, name) for name in slots if hasattr(real, name)}
    return getattr(real, "__dict__", {}) | {k: v for k, v in filled.items() if k != "__dict__"}


def _is_program_object(real: object) -> bool:
    """Whether it holds a program's data in attributes, and is not a service such as a logger."""
    kind = type(real)
    if kind is SimpleNamespace or isinstance(real, (torch.nn.Module, Compiled)):
        return True
    is_record = kind.__module__ == "argparse" or origin_of(kind.__module__) is not Origin.RUNTIME
    is_plain = kind.__new__ is object.__new__ or isinstance(real, (list, dict))
    return is_record and is_plain and bool(kind.__flags__ & _IS_MUTABLE_CLASS)


def _same_contents(now: Any, before: Any) -> bool:
    if isinstance(now, dict):
        return list(now) == list(before) and _same_contents([*now.values()], [*before.values()])
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _put_back(table: dict[str, Any], name: str, value: Any) -> None:
    if value is MISSING:
        table.pop(name, None)
    else:
        table[name] = value


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


@lru_cache(1024)
def _globals_read(code: CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = (_globals_read(item) for item in code.co_consts if isinstance(item, CodeType))
    return tuple(dict.fromkeys([*names, *(name for found in inner for name in found)]))
