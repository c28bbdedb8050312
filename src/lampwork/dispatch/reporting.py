"""Tells the user of each compilation and of its cause, or refuses it if they have forbidden it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from lampwork.errors import NotCompiled
from lampwork.hosts.torch.values import is_tensor
from lampwork.ir.fragment import Fragment
from lampwork.ops.symbolic.host_objects import NeedsProfile
from lampwork.runtime.cache.variants import Transcript
from lampwork.runtime.variants import Variant
from lampwork.system.log import LOGGER, is_listening
from lampwork.system.progress import progress

_MOST_ARGUMENTS_SHOWN, _MOST_FAILURES_SHOWN = 6, 3

_is_forbidden = os.environ.get("LAMPWORK_FORBID_COMPILING", "") not in ("", "0")


def forbid_compiling(forbidden: bool = True) -> None:
    """From now on, in every thread, a call that would have to be compiled raises `NotCompiled`.

    Code that was prepared, or that is in the disk cache, is still loaded. Setting
    `LAMPWORK_FORBID_COMPILING=1` does the same from the start of the process.
    """
    global _is_forbidden
    _is_forbidden = bool(forbidden)


class Label(NamedTuple):
    """What the user calls a program and its inputs."""

    name: str
    inputs: Sequence[str]
    has_receiver: bool = False  # The first input is not one that the user passes.

    @staticmethod
    def of(fragment: Fragment) -> Label:
        name = fragment.name
        if not fragment.whole:
            source = next((node.source for node in fragment.nodes if node.source), None)
            name = f"a part of {name}" + (f" from {source} " if source else " ")
        names = [value.name or f"input {n}" for n, value in enumerate(fragment.inputs)]
        return Label(name, names, names[:1] == ["self"])

    def call(self, args: Sequence[object]) -> str:
        given = args[self.has_receiver :]
        shown = [*map(_type_of, given[:_MOST_ARGUMENTS_SHOWN])]
        return f"{self.name}({', '.join(shown + ['...'] * (len(shown) < len(given)))})"


def _type_of(value: Any) -> str:
    if is_tensor(value) and not getattr(value, "is_nested", False):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    is_short = type(value) in (bool, float, type(None)) or (
        type(value) is int and abs(value) < 2**64
    )
    return repr(value) if is_short else type(value).__name__


class Miss:
    """A call that none of a region's variants takes, and what is done about it."""

    def __init__(
        self,
        label: Label,
        args: Sequence[object],
        variants: Sequence[Variant],
        otherwise: str,
        is_asked_for: bool,
    ) -> None:
        """`otherwise` is the cause if there are no variants. `explain` asks for its variants."""
        self.label, self._args, self._otherwise = label, args, otherwise
        self.variants, self.is_asked_for = variants, is_asked_for
        self._start, self._waiting = time.perf_counter(), ExitStack()
        self._is_compiled = False
        self.origin = "the disk cache"  # Of code that is loaded and not compiled.
        self._transcript: Transcript | None = None

    @cached_property
    def cause(self) -> str:
        """The guards that fail, in the variant that comes nearest."""
        names = self.label.inputs
        verdicts = [[*v.guards.failures(self._args, names)] for v in self.variants if v.guards]
        if not verdicts:
            return self._otherwise
        nearest = min(
            verdicts, key=lambda failures: sorted((x.distance for x in failures), reverse=True)
        )
        unseen = "its tensors overlap in a new way, or the floating-point mode has changed"
        return "; ".join(each.text for each in nearest[:_MOST_FAILURES_SHOWN]) or unseen

    def start_compiling(self, transcript: Transcript | None) -> None:
        self._transcript = transcript
        call = self.label.call(self._args)
        if _is_forbidden and not self.is_asked_for:
            raise NotCompiled(f"{call} would have to be compiled, which is forbidden: {self.cause}")
        if not self._is_compiled:
            self._waiting.enter_context(progress(f"lampwork is compiling {call}", in_logs=False))
        self._is_compiled = True

    @contextmanager
    def handling(self) -> Iterator[None]:
        if is_listening():
            _ = self.cause  # Before compiling changes what there is to compare with.
        with self._waiting:
            yield

    def report(self, variant: Variant) -> None:
        if not is_listening():
            return
        call, seconds = self.label.call(self._args), time.perf_counter() - self._start
        if isinstance(variant.refusal, NeedsProfile):
            LOGGER.info("%s is interpreted once, to see what its fallbacks return", call)
            return
        if variant.refusal is None and self._is_compiled:
            LOGGER.info("compiled %s in %.3f s: %s", call, seconds, self.cause)
            if obstacle := self._transcript and self._transcript.obstacle:
                LOGGER.info("the disk cache cannot hold all of %s: %s", call, obstacle)
        elif variant.refusal is None:
            LOGGER.info("loaded %s from %s in %.3f s: %s", call, self.origin, seconds, self.cause)
        for refusal in [variant.refusal] if variant.refusal else variant.calls:
            culprit = f" at {refusal.culprit.kind}" if refusal.culprit else ""
            place = f" ({refusal.source})" if refusal.source else ""
            LOGGER.info("%s falls back%s%s: %s", call, culprit, place, refusal)
