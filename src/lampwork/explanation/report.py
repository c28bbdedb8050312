"""The report that `explain` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath

import numpy as np

from lampwork.codegen.driver import generate, timed_statements
from lampwork.codegen.target import host_target
from lampwork.errors import Source
from lampwork.ir.graph import Graph
from lampwork.ir.hints import hint
from lampwork.ir.program import Define, Kernel, Release, Sort, walk
from lampwork.ir.program_text import print_block
from lampwork.loops.lower import Lowered
from lampwork.runtime import jit
from lampwork.runtime.variants import Variant


def users_line(source: Source) -> Source:
    """The innermost call that is not inside torch or lampwork."""
    while source.caller and _is_library(PurePath(source.file).parts):
        source = source.caller
    return source


def _is_library(path: Sequence[str]) -> bool:
    return "torch" in path[:-1] or path[-3:-1] == ("lampwork", "frontend")


@dataclass(frozen=True)
class Fallback:
    """Something that does not run as native code."""

    operator: str
    reason: str
    source: Source | None

    def __str__(self) -> str:
        place = f" at {self.source}" if self.source else ""
        return f"{self.operator}{place}: {self.reason}"


@dataclass(frozen=True)
class KernelReport:
    """One loop nest. `unfused` says why its result is written to memory, and `seconds` is all the
    time that one call spent in it."""

    sources: list[Source]
    unfused: str
    seconds: float
    statement: Kernel | Sort = field(repr=False)

    @property
    def loops(self) -> str:
        return print_block([self.statement])

    @property
    def heading(self) -> str:
        return self.loops.partition("\n")[0].replace(":  #", ";").removesuffix(":")

    def __str__(self) -> str:
        lines = [f"{self.seconds * 1e6:,.1f} us, {self.heading}"]
        lines += [f"  {source}: {source.text.strip()}" for source in self.sources]
        return "\n".join(
            [*lines, f"  Fusion stops here: {self.unfused}."] if self.unfused else lines
        )


class Report:
    def __init__(
        self, variants: Sequence[Variant], nanoseconds: Mapping[Variant, np.ndarray]
    ) -> None:
        self._programs = [variant.native.lowered for variant in variants if variant.native]
        self.graphs: list[Graph] = [variant.graph for variant in variants if variant.graph]
        refusals = [variant.refusal for variant in variants if variant.refusal]
        fallbacks = (
            Fallback(
                r.culprit.kind if r.culprit else "the whole call",
                str(r),
                r.source and users_line(r.source),
            )
            for r in refusals
        )
        self.fallbacks = list(dict.fromkeys(fallbacks))
        self.kernels = [
            _kernel_report(statement, spent * 1e-9)
            for variant in variants
            if variant.native
            for statement, spent in zip(
                timed_statements(variant.native.lowered), nanoseconds[variant].tolist(), strict=True
            )
        ]
        self.temporary_bytes = max(map(_temporary_bytes, self._programs), default=0)

    @property
    def summary(self) -> str:
        kernels, fallbacks = (
            f"{len(x)} {name}{'s' * (len(x) != 1)}"
            for x, name in ((self.kernels, "kernel"), (self.fallbacks, "fallback"))
        )
        microseconds = sum(kernel.seconds for kernel in self.kernels) * 1e6
        return f"{kernels} taking {microseconds:,.1f} us, {fallbacks}, {self.temporary_bytes:,} bytes of temporaries"

    @property
    def loops(self) -> str:
        return "\n\n".join(print_block(lowered.program.body) for lowered in self._programs)

    @cached_property
    def _texts(self) -> list[str]:
        return [generate(lowered, host_target()).text for lowered in self._programs]

    @cached_property
    def llvm(self) -> str:
        return "\n".join(jit.optimised_ir(text, host_target()) for text in self._texts)

    @cached_property
    def assembly(self) -> str:
        return "\n".join(jit.assembly(text, host_target()) for text in self._texts)

    def html(self, title: str = "lampwork") -> str:
        """One self-contained page, with the source, the graph and the kernels side by side."""
        from lampwork.explanation.page import render

        return render(self, title)

    def __str__(self) -> str:
        lines = [self.summary]
        lines += [f"\nKernel {number}: {kernel}" for number, kernel in enumerate(self.kernels, 1)]
        lines += [f"\nFallback: {fallback}" for fallback in self.fallbacks]
        return "\n".join(lines)

    __repr__ = __str__


def _kernel_report(statement: Kernel | Sort, seconds: float) -> KernelReport:
    if isinstance(statement, Sort):
        sources, unfused = [statement.source] if statement.source else [], "a sort is never fused"
    else:
        sources, unfused = statement.sources[::-1], statement.unfused
    lines = {(source.file, source.line): source for source in map(users_line, sources)}
    return KernelReport(list(lines.values()), unfused, seconds, statement)


def _temporary_bytes(lowered: Lowered) -> int:
    """The arena, and the most counted memory held at once that is not a result."""
    plan, total, most = lowered.plan, 0, 0
    held: dict[object, int] = {}
    for statement in walk(lowered.program.body):
        if isinstance(statement, Release):
            total -= held.pop(statement.held, 0)
        elif isinstance(statement, Define):
            buffer = statement.buffer
            if buffer not in plan.offsets and buffer not in plan.results:
                held[buffer] = hint(buffer.size) * buffer.dtype.itemsize
                most = max(most, total := total + held[buffer])
    return plan.arena_bytes + most
