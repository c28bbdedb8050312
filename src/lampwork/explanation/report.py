"""The report that `explain` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePath

import numpy as np

from lampwork.codegen.entry_point import generate, timed_statements
from lampwork.codegen.target import host_target
from lampwork.errors import NotNative, Source
from lampwork.hosts.torch.locations import users_line
from lampwork.ir.graph import Graph
from lampwork.ir.hints import hint
from lampwork.ir.loops.printer import print_block, print_program, summary_of
from lampwork.ir.loops.program import Define, Kernel, Program, Release, Sort, walk
from lampwork.runtime.native import jit
from lampwork.runtime.variants import Variant
from lampwork.runtime.weights.ownership import PrivateWeights

_ROOTS = ("__torch__", "site-packages", "dist-packages")


def short_path(file: str) -> str:
    """A path from the root of its archive or installed package, or from the working directory."""
    path = PurePath(file)
    for position, part in reversed(list(enumerate(path.parts[:-1]))):
        if part in _ROOTS:
            return str(PurePath(*path.parts[position + 1 :]))
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file


def place_of(source: Source) -> str:
    return f"{short_path(source.file)}:{source.line}"


def _with_code(source: Source) -> str:
    return f"  {place_of(source)}: {source.text.strip()}".removesuffix(": ")


@dataclass(frozen=True)
class Fallback:
    """Something that does not run as native code."""

    operator: str
    reason: str
    source: Source | None

    def __str__(self) -> str:
        place = f"\n{_with_code(self.source)}" if self.source else ""
        return f"{self.operator}: {self.reason}{place}"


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
        return summary_of(self.statement)

    def __str__(self) -> str:
        lines = [f"{self.seconds * 1e6:,.1f} us, {self.heading}"]
        lines += map(_with_code, self.sources)
        return "\n".join(
            [*lines, f"  Fusion stops here: {self.unfused}."] if self.unfused else lines
        )


@dataclass(frozen=True)
class Layer:
    """One whose precision `freeze` has lowered. `error` is the length of the error in its results
    over the length of those, on the calibration, with every other layer exact."""

    name: str
    precision: str
    error: float | None

    def __str__(self) -> str:
        error = "" if self.error is None else f", error {self.error:.2%}"
        return f"{self.name}: {self.precision}{error}"


def _layers(weights: PrivateWeights) -> list[Layer]:
    return [
        Layer(encoded.layer, encoded.precision, encoded.error)
        if weights.holds(weight)
        else Layer(encoded.layer, "floats, since its weight has been handed out", None)
        for weight, encoded in weights.encodings.values()
    ]


class Report:
    """What one call ran. The loops, LLVM IR and assembly are made when they are asked for."""

    def __init__(
        self,
        variants: Sequence[Variant],
        nanoseconds: Mapping[Graph | None, np.ndarray],
        weights: PrivateWeights | None = None,
    ) -> None:
        self.layers = sorted(_layers(weights) if weights else (), key=lambda x: -(x.error or 0))
        regions = {variant.graph: variant for variant in variants}
        self.callers = {graph: variant.caller for graph, variant in regions.items() if graph}
        self.graphs: list[Graph] = list(self.callers)
        self._programs = [variant.native.lowered for variant in regions.values() if variant.native]
        fallbacks = (_fallback(v.refusal, v.caller) for v in variants if v.refusal)
        self.fallbacks = list({str(fallback): fallback for fallback in fallbacks}.values())
        self.kernels = [
            _kernel_report(statement, spent * 1e-9, variant.caller)
            for graph, variant in regions.items()
            if variant.native
            for statement, spent in zip(
                timed_statements(variant.native.lowered), nanoseconds[graph].tolist(), strict=True
            )
        ]
        self.temporary_bytes = max(map(_temporary_bytes, self._programs), default=0)

    @property
    def summary(self) -> str:
        """One line: the kernels, their time, the fallbacks and the temporary memory."""
        kernels, fallbacks = (
            f"{len(x)} {name}{'s' * (len(x) != 1)}"
            for x, name in ((self.kernels, "kernel"), (self.fallbacks, "fallback"))
        )
        microseconds = sum(kernel.seconds for kernel in self.kernels) * 1e6
        memory = f"{self.temporary_bytes:,} bytes of temporaries"
        return f"{kernels} taking {microseconds:,.1f} us, {fallbacks}, {memory}"

    @property
    def loops(self) -> str:
        """The finished loop program of each native region, as text."""
        return "\n".join(print_program(lowered) for lowered in self._programs)

    @cached_property
    def _texts(self) -> list[str]:
        return [generate(lowered, host_target()).text for lowered in self._programs]

    @cached_property
    def llvm(self) -> str:
        """The LLVM IR, after LLVM's own passes."""
        return "\n".join(jit.optimised_ir(text, host_target()) for text in self._texts)

    @cached_property
    def assembly(self) -> str:
        """The machine code for this processor."""
        return "\n".join(jit.assembly(text, host_target()) for text in self._texts)

    def html(self, title: str = "lampwork") -> str:
        """One self-contained page, with the source, the graph and the kernels side by side."""
        from lampwork.explanation.page import render

        return render(self, title)

    def __str__(self) -> str:
        lines = [self.summary]
        lines += ["\nLayers at lower precision:"] * bool(self.layers)
        lines += [f"  {layer}" for layer in self.layers]
        lines += [f"\nKernel {number}: {kernel}" for number, kernel in enumerate(self.kernels, 1)]
        lines += [f"\nFallback: {fallback}" for fallback in self.fallbacks]
        return "\n".join(lines)

    __repr__ = __str__


def _fallback(refusal: NotNative, caller: Source | None) -> Fallback:
    operator = refusal.culprit.kind if refusal.culprit else "the whole call"
    return Fallback(operator, str(refusal), refusal.source and users_line(refusal.source, caller))


def _kernel_report(statement: Kernel | Sort, seconds: float, caller: Source | None) -> KernelReport:
    if isinstance(statement, Sort):
        sources, unfused = [statement.source] if statement.source else [], "a sort is never fused"
    else:
        sources, unfused = statement.sources[::-1], statement.unfused
    own = (users_line(source, caller) for source in sources)
    lines = {(source.file, source.line): source for source in own}
    return KernelReport(list(lines.values()), unfused, seconds, statement)


def _temporary_bytes(lowered: Program) -> int:
    """The arena, and the most counted memory held at once that is not a result."""
    plan, total, most = lowered.plan, 0, 0
    held: dict[object, int] = {}
    for statement in walk(lowered.body):
        if isinstance(statement, Release):
            total -= held.pop(statement.held, 0)
        elif isinstance(statement, Define):
            buffer = statement.buffer
            if buffer not in plan.offsets and buffer not in plan.results:
                held[buffer] = hint(buffer.size) * buffer.dtype.itemsize
                most = max(most, total := total + held[buffer])
    return plan.arena_bytes + most
