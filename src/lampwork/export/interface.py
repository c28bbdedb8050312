"""An exported method as C sees it: its name, its parameters and its results."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lampwork.errors import NotNative
from lampwork.export.caller import Located
from lampwork.export.samples import ScalarSample, Shaped, layout
from lampwork.export.variants import Variant
from lampwork.ir.containers import map_leaves
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Graph
from lampwork.ops.symbolic.emission import require
from lampwork.ops.symbolic.host_objects import Local
from lampwork.ops.symbolic.joins import UNDEFINED
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.scalars import Sym, scalar_dtype
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Outcome
from lampwork.signatures.declared import Signature


@dataclass(frozen=True)
class Port:
    """A tensor or number that goes in or comes out. Its name is the user's, and any text."""

    name: str
    dtype: DType
    rank: int | None  # None for a number.


@dataclass(eq=False)
class Method:
    name: str
    graph: Graph
    receiver: Any
    parameter_names: list[str]
    sample: tuple[Any, ...]  # Of its arguments, which have the same form in every signature.
    signatures: list[Signature] = field(default_factory=list)
    variants: list[Variant] = field(default_factory=list)
    results: list[Port] | None = None

    def arguments(self) -> dict[int, Port]:
        """By where each starts in the record."""
        pairs = zip(self.parameter_names, self.sample, strict=True)
        names = [
            name
            for parameter, argument in pairs
            for name, leaf in named_leaves(parameter, argument)
            if isinstance(leaf, (ScalarSample, Shaped))
        ]
        return {
            offset: Port(name, leaf.dtype, leaf.rank if isinstance(leaf, Shaped) else None)
            for name, (offset, leaf) in zip(names, layout(self.sample), strict=True)
        }

    def writes_to(self, offset: int) -> bool:
        places = (parameter.value for variant in self.variants for parameter in variant.written)
        return any(
            isinstance(x, Located) and (x.record, x.offset) == (None, offset) for x in places
        )

    def add(self, variant: Variant) -> None:
        results = self.results
        for outcome in variant.outcomes:
            if outcome.failure is None:
                try:
                    ports = [_port(name, value) for name, value in returned(outcome)]
                    results = ports if results is None else results
                    require(ports == results, "the number, dtypes or ranks of its results vary")
                except NotNative as refusal:
                    refusal.source = outcome.source
                    raise
        self.results = results
        self.variants.append(variant)


@dataclass(frozen=True)
class Symbols:
    """The names of a model's C functions. Its own methods have the first choice."""

    prefix: str
    methods: dict[Method, str]
    filling: dict[Method, str]  # The forms that take buffers for their results.
    seed: str
    reserve: str

    @staticmethod
    def of(prefix: str, methods: Sequence[Method]) -> Symbols:
        taken = {"create", "destroy", "set_threads", "error", "instance", "STACK_BYTES"}

        def symbol(name: str) -> str:
            return f"{prefix}_{identifier(name, taken)}"

        own = {method: symbol(method.name) for method in methods}
        filling = {
            method: symbol(f"{own[method].removeprefix(prefix)}_into")
            for method in methods
            if any(port.rank is not None for port in method.results or ())
        }
        return Symbols(prefix, own, filling, symbol("seed"), symbol("reserve"))


def returned(outcome: Outcome) -> list[tuple[str, Any]]:
    value = outcome.value[0] if len(outcome.value) == 1 else outcome.value

    def spelled_out(part: object, enclosing: tuple[Local, ...] = ()) -> Any:
        """An object that the program makes is returned as its items, or else its attributes."""
        if not isinstance(part, Local) or part in enclosing:
            return part
        attributes, contents = outcome.made[part]
        inner = partial(spelled_out, enclosing=(*enclosing, part))
        return map_leaves(attributes if contents is None else contents, inner)

    found = named_leaves("result", map_leaves(value, spelled_out))
    return [(name, leaf) for name, leaf in found if leaf is not None]


def named_leaves(name: str, value: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (list, tuple)):
        value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if not isinstance(value, dict):
        yield name, value
        return
    for key, item in value.items():
        yield from named_leaves(f"{name}_{key}", item)


def _port(name: str, value: Any) -> Port:
    if isinstance(value, Tensor):
        require(not value.is_conjugate, "it returns a lazy conjugate: call `resolve_conj()` on it")
        return Port(name, value.dtype, value.rank)
    if isinstance(value, Sym) or ScalarSample.fits(value):
        return Port(name, scalar_dtype(value), None)
    if isinstance(value, NativeList):
        reason = "it returns a list of tensors of varying length: stack or concatenate them"
        require(value.kind != "Tensor[]", reason)
        return Port(name, scalar_dtype(0 if value.element is UNDEFINED else value.element), 1)
    raise NotNative("it returns something that is neither a tensor nor a number")


def identifier(text: str, taken: set[str]) -> str:
    """A C identifier like `text` that is not in `taken`, to which it is then added."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    name = name if name[:1].isalpha() else f"x{name}"
    stem, count = name, 1
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    taken.add(name)
    return name
