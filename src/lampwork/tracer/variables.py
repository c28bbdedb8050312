"""What a traced program reads from and writes to globals, closures, modules and classes.

The program's own data is read by the graph at each call, and guarded there. Definitions, and all
that belongs to a library, are assumed to stay. Any variable that is touched must end the run with
the value that it began with, since a graph does not assign to these.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType

import torch

from lampwork.frontend.constants import is_definition, is_immutable
from lampwork.frontend.python.source import Globals
from lampwork.ir.graph import Value
from lampwork.tracer import scripts
from lampwork.tracer.bytecode import Step
from lampwork.tracer.objects import Objects
from lampwork.tracer.pins import MEMOISED, class_member, contents_of, is_ours, is_programs, put_back
from lampwork.tracer.preconditions import MISSING, Precondition
from lampwork.tracer.purity import Author, author_of, is_pure, module_of

NAMESPACES = (ModuleType, type, FunctionType)


class Variables:
    def __init__(self, objects: Objects) -> None:
        self.objects, self.tape, self.pins = objects, objects.tape, objects.pins
        self._seen: set[Hashable] = set()
        self.author = Author.PROGRAM  # Of the code that is running.

    def is_new(self, holder: object, step: Step) -> bool:
        """Whether this use of a variable is the first of its kind."""
        key = id(holder), step.name, step.is_prefix, step.is_in_type_test
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def touch_global(self, variables: dict[str, object], step: Step, path: str) -> None:
        name, module = step.name, str(variables.get("__name__", ""))
        author, value = author_of(module), variables.get(name, MISSING)
        is_watched = author is Author.LIBRARY or module.partition(".")[0] == "torch"
        is_steady = value is MISSING or isinstance(value, ModuleType) or is_ours(value)
        is_steady |= module == "torch" and is_immutable(value)  # Such as `torch.float32`.

        def read() -> Value:
            holder = self.tape.memory.constants.setdefault(id(variables), Globals(variables))
            return self._attribute(holder, name)

        if author is Author.PROGRAM or (is_watched and not is_steady):
            is_followed = author is Author.PROGRAM and self._is_followed(value)
            self._use(self.require_global(variables, name, path, is_followed), value, step, read)
        else:
            self._hold(value, step, path, is_librarys=True)

    def require_global(
        self, variables: dict[str, object], name: str, path: str, is_in_graph: bool = False
    ) -> Precondition:
        is_librarys = author_of(str(variables.get("__name__", ""))) is not Author.PROGRAM
        restore = partial(_put_back_global, variables, name, variables.get(name, MISSING))
        args = variables, name, MISSING
        return self.tape.require(path, dict.get, args, restore, is_librarys, is_in_graph)

    def touch_builtin(self, value: object, step: Step) -> None:
        self._hold(value, step, step.name, is_librarys=True)

    def touch_cell(self, cell: CellType, step: Step, author: Author) -> None:
        if (value := contents_of(cell)) is MISSING:
            return
        is_librarys = author is not Author.PROGRAM
        is_followed = not is_librarys and self._is_followed(value)
        restore = partial(setattr, cell, "cell_contents", value)
        args = cell, "cell_contents"
        facts = is_librarys, is_followed
        first = self.tape.require(step.name, getattr, args, restore, *facts, is_about_code=True)
        self._use(first, value, step, partial(self._attribute, *args))

    def touch_attribute(self, owner: object, step: Step) -> None:
        """`owner` is one of the `NAMESPACES`."""
        name = step.name
        path = f"{getattr(owner, '__name__', '')}.{name}"
        if name == "__dict__":
            self.touch_all(owner)
        elif name.startswith("__") and name not in ("__call__", "__init__"):
            return
        elif isinstance(owner, type):
            self._touch_member(owner, step, path)
        elif isinstance(owner, ModuleType) and name in vars(owner):
            self.touch_global(vars(owner), step, path)
        elif isinstance(owner, ModuleType) and _computes_attributes(owner):
            # It may be a setting, as in `torch.backends`, or a part that is imported on demand.
            value = getattr(owner, name, MISSING)
            if value is not MISSING and (is_immutable(value) or name in vars(owner)):
                restore = partial(setattr, owner, name, value)
                self.tape.require(path, getattr, (owner, name), restore, not is_programs(owner))
            self._hold(value, step, path, not is_programs(owner))
        elif author_of(module_of(owner)) is not Author.PLATFORM:
            value, is_librarys = vars(owner).get(name, MISSING), not is_programs(owner)
            restore = partial(put_back, owner, name, value)
            self.tape.require(path, dict.get, (vars(owner), name, MISSING), restore, is_librarys)
            self._hold(value, step, path, is_librarys)

    def _touch_member(self, cls: type, step: Step, path: str) -> None:
        self.pins.meet_class(cls)
        member = class_member(cls, step.name)
        if author_of(module_of(cls)) is Author.PLATFORM:
            self.pins.pin(cls, cls.__name__, is_librarys=True)
            return
        is_data = not hasattr(type(member), "__get__")
        is_followed = is_data and is_programs(cls) and self._is_followed(member)
        first = self.pins.require_member(cls, step.name, is_followed)
        if first and is_data:
            self._use(first, member, step, partial(self._attribute, cls, step.name))
        else:
            self._hold(member, step, path, not is_programs(cls))

    def touch_all(self, owner: object) -> None:
        """The program may get any of the things that a module or a class keeps."""
        if is_programs(owner) or not is_pure(owner):
            name = getattr(owner, "__name__", "")
            self.tape.give_up(f"it may use any of the variables of `{name}`")

    def touch_tensor(self, tensor: torch.Tensor, name: str, is_write: bool) -> None:
        """An attribute that tensors do not have, but that this one may have been given."""
        if is_write or name in vars(tensor):
            self.tape.give_up(f"it keeps the attribute `{name}` on a tensor")
        self.objects.classes.guard_lacks(self.objects.known[id(tensor)], name)

    def touch_environment(self, name: str) -> None:
        self.tape.require(f"os.environ[{name!r}]", os.environ.get, (name,), is_librarys=True)

    def enter(self, code: CodeType, author: Author) -> None:
        """The first time that this code runs."""
        self.pins.enter(code)
        for function in list(self.pins.functions.get(code, ())):
            name = function.__name__
            if author is Author.PROGRAM:  # Tools that reload code replace this in place.
                self.tape.require(f"the code of {name}", getattr, (function, "__code__"))
            if author is Author.PROGRAM and function.__defaults__:
                self.tape.require(f"the defaults of {name}", getattr, (function, "__defaults__"))
            if author is Author.PROGRAM and function.__kwdefaults__:
                self.objects.hold(function.__kwdefaults__, f"the defaults of {name}", False)
            defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
            for default in defaults:
                if not is_immutable(default):
                    self.objects.hold(default, f"a default of {name}", author is not Author.PROGRAM)

    def _is_followed(self, value: object) -> bool:
        # A guard that comes after a change that cannot be taken back could not lead to a new trace.
        is_code = is_definition(value) or isinstance(value, MEMOISED)
        return value is not MISSING and not is_code and not self.tape.is_committed

    def _attribute(self, owner: object, name: str) -> Value:
        return self.tape.get_attribute(self.tape.constant(owner), name)

    def _use(
        self, first: Precondition, value: object, step: Step, read: Callable[[], Value]
    ) -> None:
        """`first` is what the variable held when the run first touched it."""
        if value is not first.expected:
            pass  # The run has assigned it.
        elif first.is_in_graph:
            self.objects.show(value, self.tape.once(first, read), first.what)
        else:
            self._hold(value, step, first.what, first.is_librarys)

    def _hold(self, value: object, step: Step, path: str, is_librarys: bool) -> None:
        if self.tape.memory.is_for_script:
            scripts.check_use(self.tape, value, self.author)
        if _names_kind_of_tensor(value):
            self.objects.classes.guard(is_asked=self.author is Author.PROGRAM)
        is_only_named = isinstance(value, type) and step.is_in_type_test
        # After a prefix, the next step deals with what is read from it.
        if not is_only_named and not (isinstance(value, ModuleType | type) and step.is_prefix):
            self.objects.hold(value, path, is_librarys)


def _names_kind_of_tensor(value: object) -> bool:
    if type(value) is tuple:
        return any(map(_names_kind_of_tensor, value))
    return isinstance(value, type) and issubclass(value, torch.Tensor) and value is not torch.Tensor


def _computes_attributes(module: ModuleType) -> bool:
    return type(module) is not ModuleType or "__getattr__" in vars(module)


def _put_back_global(variables: dict[str, object], name: str, value: object) -> None:
    if value is MISSING:
        variables.pop(name, None)
    else:
        variables[name] = value
