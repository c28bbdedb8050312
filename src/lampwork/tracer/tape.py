"""One run of a program as a straight line of nodes, with a guard for each fact that it used."""

from __future__ import annotations

import linecache
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from types import CodeType, FrameType, SimpleNamespace
from typing import NoReturn, TypeVar, cast
from weakref import WeakValueDictionary, ref

import torch

from lampwork.errors import CompileError, Source, located
from lampwork.frontend.lowering.builder import Builder
from lampwork.frontend.torch_calls import type_of_tensor
from lampwork.hosts.torch import tracing as host
from lampwork.hosts.torch.constants import constant_form
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import BOOL
from lampwork.tracer.bytecode import protected_ranges
from lampwork.tracer.changes import Changes
from lampwork.tracer.preconditions import Precondition, is_setting, key_of
from lampwork.tracer.purity import Author, author_of
from lampwork.tracer.randomness import Randomness

Answer = TypeVar("Answer")

# These kinds exist only on a tape. Assembling it turns them into ordinary nodes.
GUARD = "trace::Guard"  # Its input has the `expected` value, or with `of_type`, that class.
SAVE = "trace::Save"  # Its input is about to be written, which a failed guard must take back.
COMMIT = "trace::Commit"  # Something has happened that cannot be taken back.
DRAW = "trace::Draw"  # Random numbers have been drawn, for the first time.

SCRIPT_IT = "Compile that part with lw.script, which keeps control flow, and call it from here."
_DO_IT_OUTSIDE = "Do that outside the traced code, and pass in what it gives."


class Untraceable(BaseException):
    """No graph could do what this call does, so it must run in Python.

    It is no `Exception`, so that the program's own `except` clauses let it pass.
    """

    def __init__(self, reason: str, source: Source | None, remedy: str = _DO_IT_OUTSIDE) -> None:
        super().__init__(located(reason, source))
        self.reason, self.source, self.remedy = reason, source, remedy


class RunFailed(Untraceable):
    """The run raised an error. Running the call in Python shows whether it is the program's own."""


@dataclass
class Memory:
    """What the traces of one program learn from each other."""

    numbers: dict[Hashable, object] = field(default_factory=dict)  # Attributes, as first seen.
    varying: set[Hashable] = field(default_factory=set)
    optional: set[Hashable] = field(default_factory=set)  # Attributes that have been missing.
    constants: dict[Hashable, object] = field(default_factory=dict)  # Equal ones are one object.
    last_run_wrote: bool = False
    has_plain_sizes: bool = False  # The program needs true ints, so every size read is guarded.
    is_for_script: bool = False  # Then it must do all that the script would: see `scripts`.


class Tape(Builder):
    def __init__(self, name: str, memory: Memory) -> None:
        super().__init__(Graph(name))
        self.memory, self.changes = memory, Changes()
        self.randomness = Randomness(torch.get_rng_state())
        self.preconditions: dict[Hashable, Precondition] = {}
        self.is_recording = False
        self.operator_count = 0
        self.depends_on_autocast = False
        self.has_written_early = False  # Before something that could raise.
        self.has_drawn = self.has_written = self.is_committed = False
        self.protected_at: Source | None = None  # An operator whose error the program may catch.
        self.caught: Untraceable | None = None  # If the run goes on, it has caught this error.
        self.refusal: BaseException | None = None  # Kept, since the program may catch it.
        self.exposed: set[Value] = set()  # Tensors whose memory may outlive the call.
        self.borrowed: list[tuple[torch.Tensor, bytes, Source | None]] = []  # As first seen.
        self.latest: deque[Value] = deque(maxlen=2)  # Results that may be their operand itself.
        self._tensors: dict[int, tuple[ref[torch.Tensor], Value]] = {}
        self._storages: WeakValueDictionary[int, torch.UntypedStorage] = WeakValueDictionary()
        self._answers: dict[Hashable, object] = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, torch and Python behave as if nothing were being traced."""
        was, self.is_recording = self.is_recording, False
        try:
            with host.without_dispatch_modes():
                yield
        finally:
            self.is_recording = was

    def locate(self) -> None:
        """Give the next nodes the innermost line that is not Python's, torch's or ours."""
        frame: FrameType | None = sys._getframe(1)
        while frame and _is_plumbing(frame.f_globals.get("__name__", "")):
            frame = frame.f_back
        self.source = _source(frame.f_code, frame.f_lineno) if frame else None

    def may_raise(self) -> None:
        """The next node could raise in a later call, where an `except` clause might catch that."""
        self.has_written_early = self.has_written
        frame: FrameType | None = sys._getframe(1)
        while frame and self.protected_at is None:
            if (module := frame.f_globals.get("__name__", "")) == __package__:
                break  # What lies beyond is the caller's.
            if not _is_plumbing(module):
                self.note_protection(frame)
            frame = frame.f_back

    def note_protection(self, frame: FrameType) -> None:
        if any(frame.f_lasti in span for span in protected_ranges(frame.f_code)):
            self.protected_at = _source(frame.f_code, frame.f_lineno)

    def cannot(self, what: str, remedy: str = SCRIPT_IT) -> NoReturn:
        """Refuse something that the user can write in another way."""
        self.locate()
        self.stop(CompileError(f"a trace cannot follow {what}", self.source, remedy))

    def give_up(self, reason: str, remedy: str = _DO_IT_OUTSIDE) -> NoReturn:
        self.locate()
        self.stop(Untraceable(reason, self.source, remedy))

    def stop(self, refusal: BaseException) -> NoReturn:
        self.refusal = self.refusal or refusal
        raise self.refusal

    def require(
        self,
        what: str,
        read: Callable[..., object],
        args: tuple[object, ...],
        restore: Callable[[], object] | None = None,
        is_librarys: bool = False,
        is_in_graph: bool = False,
        is_about_code: bool = False,
    ) -> Precondition:
        """That each call begins with `read(*args)` as it was when the run first asked."""
        if (key := key_of(read, args)) not in self.preconditions:
            value = read(*args)
            is_about_code |= not is_setting(value)
            facts = is_librarys, is_about_code, is_in_graph
            self.preconditions[key] = Precondition(
                what, self.source, read, args, value, restore, *facts
            )
        return self.preconditions[key]

    def require_no_grad(self, reason: str) -> None:
        if torch.is_grad_enabled():
            self.give_up(reason, "Name the class where you call its `apply`.")
        self.guard(self.emit("aten::is_grad_enabled", type=BOOL), False, "torch.is_grad_enabled()")

    def save(self, tensor: Value) -> None:
        self.has_written = self.has_written_early = True
        self.node(SAVE, tensor)

    def commit(self) -> None:
        self.has_written = self.is_committed = True
        self.node(COMMIT)

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Inside is a call that may draw random numbers."""
        before = self.randomness.state()
        with self.randomness.private():
            yield
        if not self.has_drawn and not torch.equal(before, self.randomness.state()):
            self.has_drawn = True
            self.node(DRAW)

    def once(self, question: Hashable, answer: Callable[[], Answer]) -> Answer:
        if question not in self._answers:
            self._answers[question] = answer()
        return cast(Answer, self._answers[question])

    def forget_answers(self) -> None:
        self._answers.clear()

    def guard(self, value: Value, expected: object, what: str, of_type: bool = False) -> None:
        expected = constant_form(expected)
        facts = {"expected": expected, "of_type": of_type, "what": what}
        self.once((GUARD, value, of_type), lambda: self.node(GUARD, value).attributes.update(facts))

    def guard_test(self, kind: str, *operands: Value, outcome: bool, what: str) -> None:
        test = self.once((kind, operands), lambda: self.emit(kind, *operands, type=BOOL))
        self.guard(test, outcome, what)

    def guard_live(self, test: Graph, *operands: Value, expected: object, what: str) -> None:
        """Guard something that cannot change once the program is in a file."""

        def ask() -> Value:
            return self.emit(Kind.CALL_FUNCTION, *operands, graph=test, saved_as=expected)

        self.guard(self.once((test, operands), ask), expected, what)

    def find(self, tensor: torch.Tensor) -> Value | None:
        reference, value = self._tensors.get(id(tensor), (None, None))
        return value if reference is not None and reference() is tensor else None

    def note_calls_memory(self, tensor: torch.Tensor) -> None:
        """The tensor is an argument, or has been computed, so a later call will have another."""
        if (storage := host.storage_of(tensor)) is not None:
            self._storages[id(storage)] = storage

    def is_in_calls_memory(self, tensor: torch.Tensor) -> bool:
        return id(host.storage_of(tensor)) in self._storages

    def bind(self, tensor: torch.Tensor, value: Value, is_exposed: bool) -> None:
        self._tensors[id(tensor)] = ref(tensor), value
        with host.without_function_modes():
            value.type = type_of_tensor(tensor)
        if is_exposed:
            self.exposed.add(value)
        else:
            self.note_calls_memory(tensor)

    def bind_made(self, tensor: torch.Tensor) -> None:
        """A tensor that torch made from Python data, and that each call must have afresh."""
        literal = self.literal(tensor)
        self.bind(tensor, self.emit("aten::clone", literal), is_exposed=False)
        if is_borrowed(tensor):
            self.borrowed.append((tensor, _bytes_of(tensor), self.source))

    def check_borrowed(self) -> None:
        for tensor, data, source in self.borrowed:
            if _bytes_of(tensor) != data:
                raise Untraceable("it changes a NumPy array that a tensor shares", source)

    def fixed(self, real: object) -> Value:
        """This very object. A list that was a constant would be copied, so it is an attribute."""
        if type(real) is not list:
            return self.constant(real)
        holder = self.memory.constants.setdefault(id(real), SimpleNamespace(value=real))
        return self.once(id(real), lambda: self.get_attribute(self.constant(holder), "value"))

    def literal(self, tensor: torch.Tensor) -> Value:
        """A constant with the tensor's present elements."""
        with host.without_function_modes():
            copy = tensor.detach().clone()
            key = copy.dtype, copy.shape, copy.stride(), copy.device, _bytes_of(copy)
        return self.constant(self.memory.constants.setdefault(key, copy))


def is_borrowed(tensor: torch.Tensor) -> bool:
    """Whether its memory is another object's, such as a NumPy array's."""
    storage = host.storage_of(tensor)
    return storage is not None and not storage.resizable()


def _bytes_of(tensor: torch.Tensor) -> bytes:
    with host.without_function_modes():
        return bytes(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())


@cache
def _is_plumbing(module: str) -> bool:
    return module.startswith("torch.") or author_of(module) is Author.PLATFORM


@lru_cache(4096)
def _source(code: CodeType, line: int) -> Source:
    text = linecache.getline(code.co_filename, line).rstrip("\n")
    return Source(code.co_filename, line, code.co_name, text)
