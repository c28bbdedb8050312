"""Whole variants on disk, under all that the specialiser asked and was told.

What the specialiser writes depends on nothing else. So another process asks the same questions of
its own `Inputs`, which writes its own guards as it answers, and if every answer is the same it may
use the same code. Callees are covered too, since resolving a call is a question, and the graph of
each callee an answer.

A digest runs through the questions and answers. An entry is kept under the digest at which the
entries before it stopped fitting, and holds the questions from there on.
"""

from __future__ import annotations

import marshal
import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lampwork.errors import NotNative
from lampwork.hosts.torch.loaded import torch_settings
from lampwork.ir.fragment import Fragment
from lampwork.ir.graph import Graph
from lampwork.ops.symbolic.closures import Closure
from lampwork.ops.symbolic.host_objects import HostObject, Local
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.runtime.cache import pickling
from lampwork.runtime.cache.keys import ATOMS, Catalogue, Unkeyable, is_set_of_names
from lampwork.runtime.guards.queries import Inputs
from lampwork.runtime.native.jit import toolchain
from lampwork.runtime.native.support import support_library
from lampwork.system import disk_cache, source_stamp
from lampwork.system.debugging import dumped_passes, is_verifying

if TYPE_CHECKING:
    from lampwork.ir.loops.program import Program

MISSING = object()
_THEMSELVES = ATOMS | {bool, float, Closure, HostObject, Local}


def is_watched() -> bool:
    """Whether the user has asked to see the passes at work."""
    return dumped_passes() not in ([], ["0"])


def _surroundings(inputs: Inputs) -> tuple[object, ...]:
    return (
        source_stamp.STAMP,
        toolchain(),
        sys.version,
        np.__version__,
        torch_settings(),
        support_library().float_mode(),
        inputs.host.name,
        is_verifying(),  # Whoever verifies takes only code that has been verified.
    )


class Transcript:
    """Stands between the specialiser and `inputs`, and has the same methods."""

    def __init__(self, inputs: Inputs, fragment: Fragment, *given: object) -> None:
        """`given` is all else that the specialiser is started with."""
        self._inputs, self._catalogue = inputs, Catalogue()
        self._asked: set[Hashable] = set()
        self._steps: list[tuple[Hashable, bytes]] = []  # Since the key, each with its digest.
        self._key = self._digest = b""
        self._guards = len(inputs.code.lines)
        self.obstacle: Unkeyable | None = None
        describe, describe_code = self._catalogue.describe, self._catalogue.describe_code
        self._note(None, lambda: (_surroundings(inputs), describe_code(fragment), describe(given)))

    def recall(self) -> Any:
        """What `keep` was given after the same answers, or MISSING."""
        while self.obstacle is None:
            self._key, self._steps = self._digest, []
            if (entry := disk_cache.fetch(self._key)) is None:
                break
            steps, product = marshal.loads(entry)
            if all(self._fits(*step) for step in steps):
                return pickling.loads(product, self._catalogue)
        return MISSING

    def _fits(self, question: Any, digest: bytes) -> bool:
        name, *references = question
        # If it fails, it will do so again for the specialiser, which knows the user's line.
        with suppress(Exception):
            self._answer(question, name, [*map(self._catalogue.find, references)])
        if not self._steps or self._steps[-1][0] != question:
            self.obstacle = self.obstacle or Unkeyable("a question cannot be asked again")
        return self.obstacle is None and self._digest == digest

    def keep(self, product: object, own_graphs: Collection[Graph] = ()) -> None:
        """`own_graphs` are those in the product that the compiler has made."""
        self._check_guards()
        if self.obstacle is None and source_stamp.is_unchanged():
            try:
                entry = self._steps, pickling.dumps(product, self._catalogue, own_graphs)
            except (Unkeyable, RecursionError) as error:
                self.obstacle = Unkeyable(str(error))
            else:
                disk_cache.store(self._key, marshal.dumps(entry))

    def _check_guards(self) -> None:
        if self._guards != len(self._inputs.code.lines):
            self.obstacle = self.obstacle or Unkeyable("a guard was written that nobody asked for")

    def _note(self, question: Hashable, describe: Callable[[], object]) -> None:
        try:
            self._digest = disk_cache.digest((self._digest, question, describe()))
        except (Unkeyable, RecursionError, ValueError) as error:
            self.obstacle = Unkeyable(str(error))
        self._asked.add(question)
        self._steps.append((question, self._digest))

    def _answer(self, question: Hashable, name: str, args: Sequence[Any]) -> object:
        catalogue = self._catalogue
        try:
            answer: Any = self._method(name)(*args)
        except NotNative as refusal:
            verdict = type(refusal).__name__, str(refusal)
            self._note(question, lambda: verdict)
            raise
        except BaseException:
            self.obstacle = Unkeyable("a question raised an error")
            raise
        finally:
            self._guards = len(self._inputs.code.lines)
        if name == "depend_on":
            self._note(question, partial(catalogue.describe_code, *args))
        elif name == "results_seen":
            self._note(question, partial(catalogue.describe_samples, answer))
        else:
            self._note(question, lambda: [catalogue.describe(answer)])
        return answer

    def _method(self, name: str) -> Callable[..., object]:
        method: Callable[..., object] = getattr(self._inputs, name.removesuffix(" of new"))
        if name.endswith(" of new"):
            return lambda cls, *args: method(cls.__new__(cls), *args)
        return method

    def _question(self, name: str, args: Sequence[object]) -> Hashable:
        """None if there is no need to note it."""
        self._check_guards()
        if self.obstacle is None:
            try:
                question = name, *map(self._catalogue.reference, args)
                return None if question in self._asked else question
            except (Unkeyable, RecursionError) as error:
                self.obstacle = Unkeyable(str(error))
        return None

    def _ask(self, name: str, *args: object) -> Any:
        if (question := self._question(name, args)) is not None:
            return self._answer(question, name, args)
        try:
            return self._method(name)(*args)
        finally:
            self._guards = len(self._inputs.code.lines)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._ask, name)

    def _resolve(self, name: str, receiver: object, *args: object) -> Any:
        """Of a receiver that the program has made, only the type matters."""
        kind: Any = type(receiver)
        if receiver in self._catalogue:
            return self._ask(name, receiver, *args)
        if kind in (list, dict, frozenset):
            receiver = kind()
        elif isinstance(receiver, tuple):
            receiver = tuple.__new__(kind, [None] * tuple.__len__(receiver))
        elif kind is slice:
            receiver = slice(None)
        elif kind in self._catalogue and kind.__new__ in (object.__new__, dict.__new__):
            return self._ask(f"{name} of new", kind, *args)
        return self._ask(name, receiver, *args)

    def resolve_call(self, receiver: object, name: str, count: int, keywords: Sequence[str]) -> Any:
        return self._resolve("resolve_call", receiver, name, count, keywords)

    def resolve_attribute(self, receiver: object, name: str) -> Any:
        return self._resolve("resolve_attribute", receiver, name)

    def constant(self, value: object) -> Any:
        is_itself = type(value) in _THEMSELVES or is_set_of_names(value)
        return value if is_itself else self._ask("constant", value)

    def identical(self, a: HostObject | Tensor, b: HostObject | Tensor) -> Any:
        """Only of two that it has shown does `inputs` know more than the specialiser."""
        are_shown = a in self._catalogue and b in self._catalogue
        return self._ask("identical", a, b) if are_shown else self._inputs.identical(a, b)

    def shown_tensors(self) -> Collection[Tensor]:
        """This is not recorded, since it follows from the earlier answers."""
        return self._inputs.shown_tensors()

    def requires_grad(self, tensor: Tensor) -> bool:
        for source in sorted(tensor.grad_sources, key=lambda source: source.name):
            self._ask("source_requires_grad", source)
        return self._inputs.requires_grad(tensor)

    def depend_on_definition(self, kind: str) -> bool:
        self._ask("signatures", kind)
        is_users: bool = self._ask("depend_on_definition", kind)
        if is_users:  # No key could hold all that the user's Python may read.
            self.obstacle = Unkeyable(f"`{kind}` is defined outside lampwork")
        return is_users

    def new_program(self) -> Program:
        """What it starts with is part of the answer to `conclude`."""
        return self._inputs.new_program()
