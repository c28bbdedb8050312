"""Runs an operator's definition once for each kind of call, and copies what it wrote for the rest.

A network calls the same operators on the same shapes in every layer, and is specialised twice.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from lampwork.ir.containers import map_leaves
from lampwork.ir.dtypes import Device
from lampwork.ir.expr import Expr, next_serial
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.loops.program import Define, Update, buffers_read, buffers_written
from lampwork.ir.loops.stencils import Stencil
from lampwork.ops.symbolic.emission import Host, Trace
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract, parts

_PLAIN = frozenset({type(None), bool, int, str, Device, type(...)})
# The host's answers to these are the same throughout one call.
_SETTLED = ("default_dtype", "has_torch")
_NO_SOURCES: frozenset[object] = frozenset()


class _Unrepeatable(Exception):
    """An operand is of a kind that a definition may treat in its own way."""


class _Operands:
    """A call's operands. Those with equal keys differ only in which objects they are."""

    def __init__(self, operands: Abstract, overlapping: Sequence[tuple[Buffer, Buffer]]) -> None:
        self._overlapping = overlapping
        self._numbers: dict[int, int] = {}
        self.objects: list[Any] = []  # Tensors, buffers and the sources of gradients.
        self.key = self._describe(operands)

    def _number(self, thing: object) -> int:
        number = self._numbers.setdefault(id(thing), len(self.objects))
        if number == len(self.objects):
            self.objects.append(thing)
        return number

    def _describe(self, x: Abstract) -> Hashable:
        kind: Any = type(x)
        if kind is int:
            return x  # type: ignore[no-any-return]
        if kind is Tensor:
            view = dict(vars(x))
            buffer, sources = view.pop("buffer"), view.pop("grad_sources")
            is_unique = self._overlapping and any(buffer in pair for pair in self._overlapping)
            return (
                self._number(x),
                self._number(buffer),
                buffer if is_unique else buffer.traits(),
                self._number(sources) if sources else None,
                *map(self._describe, view.values()),
            )
        if kind is list or kind is tuple:
            return kind, *[item if type(item) is int else self._describe(item) for item in x]
        if kind in _PLAIN or isinstance(x, Enum):
            return kind, x
        if kind is float:
            return kind, repr(x)  # The two zeros are equal as numbers.
        if kind is Sym:
            return kind, x.expr
        if kind is slice:
            return kind, *map(self._describe, (x.start, x.stop, x.step))
        raise _Unrepeatable


@dataclass(frozen=True, slots=True)
class _Run:
    """What a definition made of some operands."""

    objects: list[Any]
    verdicts: list[tuple[Expr, Expr]]  # The conditions that it asked about, and what it was told.
    stencil: Stencil
    result: Abstract

    def repeat(self, trace: Trace, operands: _Operands) -> Abstract:
        new = dict(zip(map(id, self.objects), operands.objects, strict=True))
        buffers = {x: new[id(x)] for x in self.objects if type(x) is Buffer}
        trace.block += self.stencil.copy(buffers, [trace.source] if trace.source else [])

        def twin(x: Abstract) -> Abstract:
            if type(x) is not Tensor:
                return x
            if id(x) not in new:
                sources = new[id(x.grad_sources)] if x.grad_sources else _NO_SOURCES
                new[id(x)] = x.moved(buffers[x.buffer], sources)
            return new[id(x)]

        return map_leaves(self.result, twin)


class _Witness:
    """Stands for the host, and notes whether it is asked what may differ next time."""

    def __init__(self, host: Host) -> None:
        self.host, self.was_asked = host, False

    def __getattr__(self, name: str) -> Any:
        self.was_asked |= name not in _SETTLED
        return getattr(self.host, name)


class Repeats:
    """It serves one call of the compiled program, since the host's answers hold for no other."""

    def __init__(self) -> None:
        self._runs: dict[Hashable, _Run] = {}

    def run(
        self,
        trace: Trace,
        kind: str,
        args: Sequence[Abstract],
        kwargs: Mapping[str, Abstract],
        define: Callable[[], Abstract],
    ) -> Abstract:
        """What `define` would write and give, if it runs the operator on these operands."""
        try:
            operands = _Operands((*args, *kwargs.values()), trace.program.overlapping)
        except _Unrepeatable:
            operands = None
        if operands is None or trace.verdicts is not None or trace.substitutes is not None:
            return define()
        key = kind, *kwargs, operands.key
        if (run := self._runs.get(key)) is not None:
            reliance = trace.reliance
            if all(trace.simplify(condition) is verdict for condition, verdict in run.verdicts):
                return run.repeat(trace, operands)
            trace.reliance = reliance
        return self._record(trace, key, operands.objects, define)

    def _record(
        self, trace: Trace, key: Hashable, objects: list[Any], define: Callable[[], Abstract]
    ) -> Abstract:
        start, serial, known = len(trace.block), next_serial(), len(trace.facts)
        guards, witness = len(trace.program.guards), _Witness(trace.host)
        given = {x: x.traits() for x in objects if type(x) is Buffer}
        trace.host, trace.verdicts = witness, []
        try:
            result = define()
        finally:
            verdicts = trace.verdicts
            trace.host, trace.verdicts = witness.host, None
        written = trace.block[start:]
        has_other_effects = (
            witness.was_asked
            or (known, guards) != (len(trace.facts), len(trace.program.guards))
            or not all(isinstance(s, (Define, Update)) for s in written)
            or any(buffer.traits() != traits for buffer, traits in given.items())
        )
        buffers = {*given, *(s.buffer for s in written if isinstance(s, Define))}
        if (
            not has_other_effects
            and all(buffers.issuperset([*buffers_read(s), *buffers_written(s)]) for s in written)
            and all(_can_be_renamed(x, objects, buffers) for x in parts(result))
        ):
            kept = map_leaves(result, lambda x: x)  # The program may change a list.
            self._runs[key] = _Run(objects, verdicts, Stencil(written, serial), kept)
        return result


def _can_be_renamed(x: Abstract, objects: list[Any], buffers: set[Buffer]) -> bool:
    if type(x) is Tensor:
        has_known_sources = not x.grad_sources or any(x.grad_sources is each for each in objects)
        return x.buffer in buffers and has_known_sources
    return type(x) in _PLAIN or isinstance(x, (list, tuple, float, Sym, Enum))
