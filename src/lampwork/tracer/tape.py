"""One run of a program as a straight line of nodes, with a guard for each fact that it used."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NoReturn
from weakref import ref

import torch

from lampwork import errors
from lampwork.errors import CompileError, Source
from lampwork.frontend.lowering.builder import Builder
from lampwork.frontend.torch_calls import type_of_tensor
from lampwork.hosts.torch import tracing as host
from lampwork.hosts.torch.constants import constant_form
from lampwork.ir.graph import Graph, Value
from lampwork.ir.types import BOOL
from lampwork.tracer.changes import Changes

# These kinds exist only on a tape. Assembling it turns them into ordinary nodes.
GUARD = "trace::Guard"  # Its input has the `expected` value, or with `of_type`, that class.
SAVE = "trace::Save"  # Its input is about to be written, which a failed guard must take back.
COMMIT = "trace::Commit"  # Something has happened that cannot be taken back.

SCRIPT_IT = "Compile that part with lw.script, which keeps control flow, and call it from here."
_PLUMBING = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, errors))
_PLUMBING += (contextlib.__file__,)


@dataclass
class Memory:
    """What the traces of one program learn from each other."""

    numbers: dict[Hashable, object] = field(default_factory=dict)  # Attributes, as first seen.
    varying: set[Hashable] = field(default_factory=set)
    optional: set[Hashable] = field(default_factory=set)  # Attributes that have been missing.
    constants: dict[Hashable, Any] = field(default_factory=dict)  # Equal ones are one object.
    has_plain_sizes: bool = False  # The program needs true ints, so every size read is guarded.


class Tape(Builder):
    def __init__(self, name: str, memory: Memory) -> None:
        super().__init__(Graph(name))
        self.memory = memory
        self.is_recording = False
        self.needs_autocast_off = False
        self.changes = Changes()
        self.refusal: CompileError | None = None  # Kept, since the program may catch it.
        self.exposed: set[Value] = set()  # Tensors whose memory may outlive the call.
        self._tensors: dict[int, tuple[ref[Any], Value]] = {}
        self._answers: dict[Hashable, Any] = {}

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
        """Give the next nodes the innermost line that is neither torch's nor ours."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_filename.startswith(_PLUMBING):
            frame = frame.f_back
        self.source = _source(frame.f_code, frame.f_lineno) if frame else None

    def cannot(self, what: str, remedy: str = SCRIPT_IT) -> NoReturn:
        self.locate()
        self.refusal = CompileError(f"a trace cannot follow {what}", self.source, remedy)
        raise self.refusal

    def once(self, question: Hashable, answer: Callable[[], Any]) -> Any:
        if question not in self._answers:
            self._answers[question] = answer()
        return self._answers[question]

    def forget_answers(self) -> None:
        self._answers.clear()

    def guard(self, value: Value, expected: object, what: str, of_type: bool = False) -> None:
        expected = constant_form(expected)
        facts: dict[str, Any] = {"expected": expected, "of_type": of_type, "what": what}
        self.once((GUARD, value, of_type), lambda: self.node(GUARD, value, **facts))

    def guard_test(self, kind: str, *operands: Value, outcome: bool, what: str) -> None:
        test = self.once((kind, operands), lambda: self.emit(kind, *operands, type=BOOL))
        self.guard(test, outcome, what)

    def find(self, tensor: Any) -> Value | None:
        reference, value = self._tensors.get(id(tensor), (None, None))
        return value if reference is not None and reference() is tensor else None

    def bind(self, tensor: Any, value: Value, is_exposed: bool) -> None:
        self._tensors[id(tensor)] = ref(tensor), value
        with host.without_function_modes():
            value.type = type_of_tensor(tensor)
        if is_exposed:
            self.exposed.add(value)

    def bind_made(self, tensor: Any) -> None:
        """A tensor that torch made from Python data, and that each call must have afresh."""
        with host.without_function_modes():
            copy = tensor.detach().clone()
            data = copy.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            copy = self.memory.constants.setdefault((copy.dtype, copy.shape, data), copy)
        self.bind(tensor, self.emit("aten::clone", self.constant(copy)), is_exposed=False)


@lru_cache(4096)
def _source(code: CodeType, line: int) -> Source:
    text = linecache.getline(code.co_filename, line).rstrip("\n")
    return Source(code.co_filename, line, code.co_name, text)
