"""What a call runs: its kernels, what stayed in the interpreter and why, and its memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lampwork.codegen.target import host_target
from lampwork.errors import Source
from lampwork.ir.graph import Graph
from lampwork.ir.hints import hint
from lampwork.ir.program import Define, Kernel, Release, walk
from lampwork.ir.program_text import print_block
from lampwork.loops.lower import Lowered
from lampwork.runtime import jit
from lampwork.runtime.executor import observed
from lampwork.runtime.snapshot import undoing_changes
from lampwork.runtime.variants import Variant


@dataclass(frozen=True)
class Fallback:
    """Something that does not run as native code."""

    operator: str
    reason: str
    source: Source | None

    def __str__(self) -> str:
        place = f" at {users_line(self.source)}" if self.source else ""
        return f"{self.operator}{place}: {self.reason}"


@dataclass(frozen=True)
class KernelReport:
    """One loop nest. `unfused` says why its result is written to memory."""

    sources: list[Source]
    unfused: str
    kernel: Kernel = field(repr=False)

    @property
    def loops(self) -> str:
        return print_block([self.kernel])

    def __str__(self) -> str:
        lines = [self.loops.partition("\n")[0].replace(":", "", 1)]
        lines += [f"  {source}: {source.text.strip()}" for source in self.sources]
        return "\n".join(
            [*lines, f"  Not fused further: {self.unfused}."] if self.unfused else lines
        )


class Report:
    def __init__(self, variants: list[Variant]) -> None:
        self._natives = [variant.native for variant in variants if variant.native]
        self.graphs: list[Graph] = [variant.graph for variant in variants if variant.graph]
        refusals = [variant.refusal for variant in variants if variant.refusal]
        self.fallbacks = list(
            dict.fromkeys(
                Fallback(r.culprit.kind if r.culprit else "the whole call", str(r), r.source)
                for r in refusals
            )
        )
        self.kernels = [
            KernelReport(_lines(kernel), kernel.unfused, kernel)
            for native in self._natives
            for kernel in walk(native.lowered.program.body)
            if isinstance(kernel, Kernel)
        ]
        self.temporary_bytes = max((_temporary_bytes(n.lowered) for n in self._natives), default=0)

    @property
    def loops(self) -> str:
        return "\n\n".join(print_block(native.lowered.program.body) for native in self._natives)

    @cached_property
    def llvm(self) -> str:
        return "\n".join(jit.optimised_ir(native.text, host_target()) for native in self._natives)

    @cached_property
    def assembly(self) -> str:
        return "\n".join(jit.assembly(native.text, host_target()) for native in self._natives)

    def __str__(self) -> str:
        summary = f"{len(self.kernels)} kernels, {len(self.fallbacks)} fallbacks"
        lines = [f"{summary}, {self.temporary_bytes:,} bytes of temporaries"]
        lines += [f"\nKernel {number}: {kernel}" for number, kernel in enumerate(self.kernels, 1)]
        lines += [f"\nFallback: {fallback}" for fallback in self.fallbacks]
        return "\n".join(lines)

    __repr__ = __str__


def explain(function: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Report on a call of something compiled. Its state and the arguments are left as they were."""
    if not hasattr(function, "executor_for"):
        raise TypeError("explain takes what lampwork's script, load, freeze or compile returned")
    executor, everything = function.executor_for(args, kwargs)
    with _observing() as variants, undoing_changes(everything):
        executor.dispatch(*everything)
    return Report(list(dict.fromkeys(variants)))


@contextmanager
def _observing() -> Iterator[list[Variant]]:
    variants: list[Variant] = []
    token = observed.set(variants)
    try:
        yield variants
    finally:
        observed.reset(token)


def users_line(source: Source) -> Source:
    """The innermost call that is not inside torch or lampwork."""
    while source.caller and any(
        f"{name}/" in source.file.replace("\\", "/") for name in ("/torch", "/lampwork/frontend")
    ):
        source = source.caller
    return source


def _lines(kernel: Kernel) -> list[Source]:
    sources = map(users_line, reversed(kernel.sources))
    return list({(source.file, source.line): source for source in sources}.values())


def _temporary_bytes(lowered: Lowered) -> int:
    """The arena, and the most counted memory held at once that is not a result."""
    plan, held, most = lowered.plan, {}, 0
    for statement in walk(lowered.program.body):
        if isinstance(statement, Release):
            held.pop(statement.held, None)
        elif isinstance(statement, Define) and statement.buffer not in plan.offsets:
            buffer = statement.buffer
            held[buffer] = (
                0 if buffer in plan.results else hint(buffer.size) * buffer.dtype.itemsize
            )
            most = max(most, sum(held.values()))
    return plan.arena_bytes + most
