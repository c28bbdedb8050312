"""The calls that an exported model must accept, and the particular ones that stand for them."""

from __future__ import annotations

import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from lampwork.errors import CompileError
from lampwork.export.samples import ScalarSample, Shaped, atoms
from lampwork.hosts.torch.values import is_tensor
from lampwork.ir.containers import map_leaves
from lampwork.ir.dtypes import DType
from lampwork.ir.hints import TYPICAL_SIZE
from lampwork.runtime import arrays

# Values that tell apart the guards that operators make: on being small, a multiple, or large.
_SIZES = (2, 0, *range(3, 8), *((1 << power) + extra for power in range(3, 21) for extra in (0, 1)))
_VALUES: dict[type, Sequence[Any]] = {
    int: (-1, *_SIZES, -2, -1000),
    float: (0.0, -1.5, 1.0, 2.0, 0.5, 1e-6, 1e6),
    bool: (),
}
_MIXTURES = 32
# Every combination of typical and 1 is compiled, so each symbol doubles the work.
MOST_SYMBOLS = 6


@dataclass(frozen=True)
class Symbol:
    """A size that may differ from call to call. Sizes of one name are equal."""

    name: str
    typical: int | None = None  # What the code is tuned for.


@dataclass(frozen=True)
class AnyTensor:
    dtype: DType
    sizes: tuple[int | Symbol, ...]

    def __repr__(self) -> str:
        sizes = (size.name if isinstance(size, Symbol) else str(size) for size in self.sizes)
        return f"{self.dtype.name.lower()}[{', '.join(sizes)}]"


@dataclass(frozen=True, eq=False)
class AnyNumber:
    kind: type[int] | type[float] | type[bool]
    typical: float | None = None

    def __repr__(self) -> str:
        return self.kind.__name__


Choice = Mapping[str | AnyNumber, Any]  # A value for each symbol's name and each open number.


@dataclass(frozen=True)
class Signature:
    """One way to call a method. An array stands for any of its dtype and sizes, and every other
    plain value only for itself."""

    method: str = "forward"
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.spell(None)

    @property
    def arguments(self) -> tuple[Any, ...]:
        general: tuple[Any, ...] = map_leaves((*self.args, *self.kwargs.values()), _generalise)
        return general

    def spell(self, choice: Choice | None) -> str:
        def fill(value: object) -> Any:
            if choice is not None and isinstance(value, AnyTensor):
                sizes = (choice[n.name] if isinstance(n, Symbol) else n for n in value.sizes)
                return AnyTensor(value.dtype, tuple(sizes))
            return choice[value] if choice is not None and isinstance(value, AnyNumber) else value

        keywords = [""] * len(self.args) + [f"{name}=" for name in self.kwargs]
        pairs = zip(keywords, map_leaves(self.arguments, fill), strict=True)
        return f"{self.method}({', '.join(f'{key}{value!r}' for key, value in pairs)})"

    def typical(self) -> dict[str | AnyNumber, Any]:
        given: dict[str | AnyNumber, Any] = {}
        for part in atoms(self.arguments):
            if isinstance(part, AnyNumber):
                given[part] = part.typical
            for size in part.sizes if isinstance(part, AnyTensor) else ():
                if isinstance(size, Symbol) and given.get(size.name) is None:
                    given[size.name] = size.typical
        # The defaults differ, because sizes that are seen to be equal are taken to be one.
        return {
            key: _kind(key)(TYPICAL_SIZE + 8 * n if value is None else value)
            for n, (key, value) in enumerate(given.items())
        }

    def probes(self, thorough: bool) -> Iterator[tuple[Hashable, Choice]]:
        """The calls to cover, the typical one first. Each is in a series that varies one thing."""
        typical = self.typical()
        pairs = (
            (value, not value if _kind(key) is bool else value if _kind(key) is float else 1)
            for key, value in typical.items()
        )
        bases = [
            dict(zip(typical, values, strict=True)) for values in dict.fromkeys(product(*pairs))
        ]
        yield from enumerate(bases)
        others = {key: _SIZES if isinstance(key, str) else _VALUES[key.kind] for key in typical}
        for key, values in others.items():
            for number, base in enumerate(bases if thorough else bases[:1]):
                if base[key] == typical[key]:
                    for value in values if thorough else values[:1]:
                        yield (number, key), base | {key: value}
        if thorough and len(typical) > 1:
            choose = random.Random(0).choice
            yield "equal", typical | {key: 2 for key in typical if isinstance(key, str)}
            for _ in range(_MIXTURES):
                yield (
                    "mixed",
                    {key: choose(others[key] or (True, False)) or typical[key] for key in typical},
                )

    def sample(self, choice: Choice) -> tuple[Any, ...]:
        def convert(value: Any) -> Any:
            if isinstance(value, AnyNumber):
                return ScalarSample.of(choice[value], varies=True)
            if isinstance(value, AnyTensor):
                sizes = [
                    ScalarSample.of(choice[n.name], varies=True)
                    if isinstance(n, Symbol)
                    else ScalarSample.of(n)
                    for n in value.sizes
                ]
                return Shaped.dense(value.dtype, sizes)
            return ScalarSample.of(value) if ScalarSample.fits(value) else value

        sample: tuple[Any, ...] = map_leaves(self.arguments, convert)
        return sample


def _kind(key: str | AnyNumber) -> type:
    return int if isinstance(key, str) else key.kind


def _generalise(value: Any) -> Any:
    if not is_tensor(value):
        return value
    if (array := arrays.describe(value)) is None:
        raise CompileError(f"exported code has no tensors of {value.dtype}")
    return AnyTensor(array.dtype, array.shape)
