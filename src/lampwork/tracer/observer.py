"""Watches the Python code that runs during a trace, one instruction at a time.

Torch's modes report operators, and patched classes report their instances' attributes. This sees
the rest: which functions run, and which variables they touch. It uses `sys.settrace`, which
concerns one thread only and works alike from Python 3.11 to 3.14.
"""

from __future__ import annotations

import gc
import importlib.util
import inspect
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from types import CodeType, FrameType, ModuleType

import torch

from lampwork.ir.containers import parts
from lampwork.tracer import purity, scripts
from lampwork.tracer.bytecode import BY_NAME, Action, Path, Scope, Step, steps_of
from lampwork.tracer.numbers import is_number
from lampwork.tracer.objects import registered
from lampwork.tracer.pins import class_member, contents_of, stored
from lampwork.tracer.preconditions import MISSING
from lampwork.tracer.purity import Author, author_of
from lampwork.tracer.variables import NAMESPACES, Variables

Hook = Callable[[FrameType, str, object], "Hook | None"]
Unpatched = Callable[[], AbstractContextManager[object]]

_LEVEL_QUERIES = (logging.Logger.isEnabledFor.__code__, logging.Logger.getEffectiveLevel.__code__)


class NeedsPlainSizes(BaseException):
    """The program is about to ask a traced number for its type."""


class Observer:
    def __init__(self, variables: Variables, unpatched: Unpatched) -> None:
        self.variables, self._unpatched = variables, unpatched
        self.objects, self.tape, self.pins = variables.objects, variables.tape, variables.pins
        self._entered: set[CodeType] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous, hook = sys.gettrace(), self._on_call
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports none unless some frame asks.
        pause, resume = self._pausing_for_collections()
        gc.callbacks[:] = pause, *gc.callbacks, resume
        sys.settrace(hook)
        try:
            yield
            if sys.gettrace() is not hook:
                self.tape.give_up("a debugger or an error stopped the tracer from watching it")
        finally:
            sys.settrace(previous)
            gc.callbacks.remove(pause)
            gc.callbacks.remove(resume)

    def _pausing_for_collections(self) -> list[Callable[[str, object], None]]:
        """The collector may run anybody's finalisers and callbacks, in the middle of any line."""
        thread, paused = threading.get_ident(), ExitStack()

        def pause(phase: str, _: object) -> None:
            if threading.get_ident() == thread and phase == "start":
                paused.enter_context(self.tape.paused())

        def resume(phase: str, _: object) -> None:
            if threading.get_ident() == thread and phase == "stop":
                paused.close()

        return [pause, resume]

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Hook | None:
        tape = self.tape
        if not tape.is_recording:
            return None
        module = frame.f_globals.get("__name__", "")
        if module.startswith("lampwork."):
            return None
        tape.is_recording = False
        try:
            leave_out = self._enter(frame, module)
        finally:
            tape.is_recording = True
        if leave_out is not None:
            return self._unrecorded(frame, leave_out)
        if author_of(module) is Author.PLATFORM:
            return None
        # Python 3.13 starts to report instructions only if the frame has its hook by then.
        frame.f_trace, frame.f_trace_lines = self._on_step, False
        frame.f_trace_opcodes = True
        return self._on_step

    def _enter(self, frame: FrameType, module: str) -> ExitStack | None:
        """Gives what to close afterwards, if the call is no part of the trace."""
        code, author = frame.f_code, author_of(module)
        if code.co_name == "_find_and_load":
            # A module that is imported now must not keep any stand-in for good.
            (stack := ExitStack()).enter_context(self._unpatched())
            return stack
        if code in _LEVEL_QUERIES:
            self._use_logging_level(frame)
        is_finaliser = code.co_name == "__del__" or code is weakref.finalize.__call__.__code__
        if self.tape.memory.is_for_script:
            scripts.check_call(self.tape, frame, self.pins.functions.get(code, ()), self._unpatched)
            if module == "logging":  # It is followed as far as a message that is really written.
                return None
        if purity.is_for_people(module) or is_finaliser or _prints(frame):
            return ExitStack()
        if purity.is_transform(module):
            self.tape.give_up(f"it uses `{code.co_name}` of {module}")
        if code in self.pins.memoised and self._has_plain_arguments(frame):
            return ExitStack()  # Eager code too runs it once, and keeps the result.
        if code is suppress.__enter__.__code__:
            self.tape.locate()
            self.tape.protected_at = self.tape.source
        if module == "os" and _first_argument(frame) is os.environ:
            self._use_environment(frame)
        elif code not in self._entered and author is not Author.PLATFORM:
            self._entered.add(code)
            with self.tape.paused():
                self.tape.locate()
                self.variables.enter(code, author)
        return None

    def _use_logging_level(self, frame: FrameType) -> None:
        """Messages are left out, but what the program does for their sake is not."""
        logger = frame.f_locals["self"]
        self.tape.locate()
        self.tape.require(
            f"the level of {logger.name}", logging.Logger.getEffectiveLevel, (logger,)
        )

    def _use_environment(self, frame: FrameType) -> None:
        if frame.f_code.co_name != "__getitem__":
            self.tape.give_up("it lists or changes the environment")
        self.tape.locate()
        self.variables.touch_environment(frame.f_locals["key"])

    def _has_plain_arguments(self, frame: FrameType) -> bool:
        free = frame.f_code.co_freevars
        given = parts([value for name, value in frame.f_locals.items() if name not in free])
        return not any(isinstance(value, torch.Tensor) for value in given)

    def _unrecorded(self, frame: FrameType, stack: ExitStack) -> Hook:
        stack.enter_context(self.tape.paused())

        def hook(frame: FrameType, event: str, result: object) -> Hook:
            if event == "return":
                stack.close()
                memoised = self.pins.memoised.get(frame.f_code)
                if memoised and any(map(is_number, parts(result))):
                    self.tape.changes.callback(memoised.cache_clear)
            return hook

        frame.f_trace_lines = False
        return hook

    def _on_step(self, frame: FrameType, event: str, arg: object) -> Hook | None:
        tape = self.tape
        if event == "return" and frame.f_code.co_flags & inspect.CO_GENERATOR:
            tape.note_protection(frame)  # A context manager's errors are raised at its `yield`.
        step = steps_of(frame.f_code).get(frame.f_lasti) if event == "opcode" else None
        if step is not None and tape.is_recording:
            tape.is_recording = False
            try:
                for use in self._new_uses(frame, step):
                    with tape.paused():
                        tape.locate()
                        self.variables.author = _author(frame)
                        use()
            finally:
                tape.is_recording = True
        return self._on_step

    def _new_uses(self, frame: FrameType, step: Step) -> Iterator[Callable[[], object]]:
        """Most instructions repeat what has been seen, and must be passed over quickly."""
        variables, name = self.variables, step.name
        match step.action:
            case Action.READ_ATTRIBUTE | Action.WRITE_ATTRIBUTE:
                owner = peek(frame, step.operands[0])
                if _finds_modules(owner, name) and _author(frame) is Author.PROGRAM:
                    yield partial(self.tape.give_up, "it looks a module up by its name")
                yield from self._attribute_uses(owner, step)
            case Action.READ_GLOBAL | Action.WRITE_GLOBAL | Action.INSPECT:
                if variables.is_new(frame.f_globals, step):
                    yield partial(variables.touch_global, frame.f_globals, step, name)
                    if name not in frame.f_globals:
                        yield partial(variables.touch_builtin, frame.f_builtins.get(name), step)
                if step.action is Action.WRITE_GLOBAL:
                    yield partial(variables.require_global, frame.f_globals, name, name)
                elif step.action is Action.INSPECT and name not in frame.f_globals:
                    yield from self._inspections(frame, step)
            case Action.READ_CELL | Action.WRITE_CELL:
                value = frame.f_locals.get(name, MISSING)
                for cell in self.pins.cells.get(name, ()):
                    if contents_of(cell) is value and variables.is_new(cell, step):
                        yield partial(variables.touch_cell, cell, step, _author(frame))
            # Torch's own modules ask this only to choose between equal ways to an answer.
            case Action.COMPARE_IDENTITY if not _module(frame).startswith("torch."):
                operands = [peek(frame, path) for path in step.operands]
                if all(x is MISSING or self.objects.is_traced(x) for x in operands):
                    yield partial(self.objects.guard_identity, *operands)

    def _attribute_uses(self, owner: object, step: Step) -> Iterator[Callable[[], object]]:
        """`owner` is MISSING if it is not known."""
        variables, name, cls = self.variables, step.name, type(owner)
        if name == "__class__":
            yield from self._class_uses(owner)
        owners: list[object] = [owner]
        if owner is MISSING:
            owners = list(self.pins.holders.get(name, ()))
            if step.action is Action.WRITE_ATTRIBUTE:
                owners += [each for each in self.pins.classes if _is_programs(each)]
        elif issubclass(cls, torch.Tensor):
            owners = []
            if not hasattr(cls, name) and id(owner) in self.objects.known:
                yield partial(
                    variables.touch_tensor, owner, name, step.action is Action.WRITE_ATTRIBUTE
                )
        elif not issubclass(cls, NAMESPACES):
            # An object that the run has made is not watched, but its class is older than the run.
            is_made = id(owner) not in self.objects.known and id(owner) not in self.pins.watched
            is_inherited = is_made and cls in self.pins.classes and stored(owner, name) is MISSING
            owners = [cls] if is_inherited and step.action is Action.READ_ATTRIBUTE else []
        for each in owners:
            if variables.is_new(each, step):
                yield partial(self._touch_attribute, each, step)

    def _class_uses(self, owner: object) -> Iterator[Callable[[], object]]:
        if owner is MISSING or issubclass(type(owner), torch.Tensor):
            yield partial(self._guard_classes, owner)

    def _guard_classes(self, owner: object) -> None:
        """A library asks for a tensor's class to tell it from other arrays, as a file need not."""
        is_programs = self.variables.author is Author.PROGRAM
        self.objects.classes.guard(is_asked=is_programs and id(owner) in self.objects.arguments)

    def _touch_attribute(self, owner: object, step: Step) -> None:
        with ExitStack() as stack:
            if isinstance(owner, ModuleType) and step.name not in vars(owner):
                stack.enter_context(self._unpatched())  # It may import the attribute.
            self.variables.touch_attribute(owner, step)

    def _inspections(self, frame: FrameType, step: Step) -> Iterator[Callable[[], object]]:
        value = peek(frame, step.operands[0])
        if step.name == "type":
            yield from self._class_uses(value)
            names = frame.f_code.co_names
            may_be_number = value is MISSING and ("int" in names or "float" in names)
            may_be_number &= not (step.is_in_type_test or self.tape.memory.has_plain_sizes)
            if is_number(value) or may_be_number:
                self.tape.stop(NeedsPlainSizes())
        elif step.name in BY_NAME:
            yield from self._uses_by_name(frame, step, value)
        elif step.name == "vars":
            if issubclass(type(value), NAMESPACES):
                yield partial(self.variables.touch_all, value)
        elif value is MISSING or id(value) in self.objects.known:
            # Libraries use the addresses of modules and weights only to tell them apart.
            is_input = id(value) in self.objects.arguments and issubclass(type(value), torch.Tensor)
            if is_input or _author(frame) is Author.PROGRAM:
                yield partial(self.tape.give_up, "it takes the `id` of an object that may change")

    def _uses_by_name(
        self, frame: FrameType, step: Step, owner: object
    ) -> Iterator[Callable[[], object]]:
        is_read = step.name in ("getattr", "hasattr")
        action = Action.READ_ATTRIBUTE if is_read else Action.WRITE_ATTRIBUTE
        if isinstance(name := peek(frame, step.operands[1]), str):
            yield from self._attribute_uses(owner, Step(action, name))
            return
        if issubclass(type(owner), ModuleType | type):
            yield partial(self.variables.touch_all, owner)
        # Neither operand is certain, so the name may be any string that the frame has.
        for text in (*frame.f_code.co_consts, *frame.f_locals.values()):
            if type(text) is str and text in self.pins.holders:
                yield from self._attribute_uses(MISSING, Step(action, text))


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _author(frame: FrameType) -> Author:
    return author_of(_module(frame))


def _finds_modules(owner: object, name: str) -> bool:
    return (owner is sys and name == "modules") or (owner is importlib and name == "import_module")


def _is_programs(cls: type) -> bool:
    return author_of(cls.__module__) is Author.PROGRAM


def _first_argument(frame: FrameType) -> object:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def _prints(frame: FrameType) -> bool:
    is_output = frame.f_code.co_name in ("write", "flush")
    return is_output and any(_first_argument(frame) is file for file in (sys.stdout, sys.stderr))


def peek(frame: FrameType, path: Path | None) -> object:
    """The value of an expression, or MISSING if it could only be had by running some code."""
    if path is None:
        return MISSING
    value: object
    if path.scope is Scope.LOCAL:
        value = frame.f_locals.get(path.name, MISSING)
    elif path.scope is Scope.GLOBAL:
        value = frame.f_globals.get(path.name, frame.f_builtins.get(path.name, MISSING))
    elif path.scope is Scope.IMPORT:
        name = importlib.util.resolve_name(path.name, frame.f_globals.get("__package__"))
        value = sys.modules.get(name, MISSING)
    else:
        value = path.name
    for name in path.attributes:
        value = MISSING if value is MISSING else _peek_attribute(value, name)
    return value


def _peek_attribute(owner: object, name: str) -> object:
    cls = owner if isinstance(owner, type) else type(owner)
    if name == "__class__":
        return type(owner)
    member = class_member(cls, name)
    if hasattr(type(member), "__set__"):
        return MISSING
    if cls is not owner and (value := stored(owner, name)) is not MISSING:
        return value
    if member is MISSING and issubclass(type(owner), torch.nn.Module):
        return registered(owner, name)
    return MISSING if hasattr(type(member), "__get__") else member
