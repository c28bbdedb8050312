"""The calls that a model must accept, and the particular ones that stand for them."""

from __future__ import annotations

import math
import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

from lampwork.errors import CompileError
from lampwork.hosts.torch.values import is_tensor
from lampwork.ir.containers import map_leaves, parts
from lampwork.ir.dtypes import DType
from lampwork.ir.hints import TYPICAL_SIZE
from lampwork.ops.symbolic.scalars import MAX_SIZE
from lampwork.runtime import arrays
from lampwork.runtime.guards.symbols import Range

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
# No code is made for a greater size or int, unless the user's range has it.
LARGEST_WITHOUT_RANGE = 4097
# The most calls that a sweep tries in all, or else along each range. Each takes about 0.1 ms.
_MOST_SWEPT = 5000


@dataclass(frozen=True)
class Symbol:
    """A size that may differ from call to call. Sizes of one name are equal."""

    name: str
    typical: int | None = None  # What the code is tuned for.
    bounds: tuple[int, int] | None = None  # Its least and its greatest value.

    def __post_init__(self) -> None:
        _check_bounds(self, least=0)

    def __str__(self) -> str:
        if self.bounds is None:
            return self.name
        return f"{self.name}=" * self.name.isidentifier() + "{}..{}".format(*self.bounds)


@dataclass(frozen=True)
class AnyTensor:
    dtype: DType
    sizes: tuple[int | Symbol, ...]

    def __repr__(self) -> str:
        return f"{self.dtype.name.lower()}[{', '.join(map(str, self.sizes))}]"


@dataclass(frozen=True, eq=False)
class AnyNumber:
    kind: type[int] | type[float] | type[bool]
    typical: float | None = None
    bounds: tuple[int, int] | None = None  # Only an int has them.

    def __post_init__(self) -> None:
        if self.bounds and self.kind is not int:
            raise CompileError(f"{self} has a range, which only a size or an int may have")
        _check_bounds(self, least=-MAX_SIZE)

    def __repr__(self) -> str:
        return self.kind.__name__ + ("({}..{})".format(*self.bounds) if self.bounds else "")


def _check_bounds(part: Symbol | AnyNumber, least: int) -> None:
    if part.bounds is None:
        return
    low, high = part.bounds
    if not least <= low <= high <= MAX_SIZE:
        cause = "must start with its least value" if low > high else "has values that no size has"
        raise CompileError(f"the range of {part} {cause}")
    if part.typical is not None and not low <= part.typical <= high:
        raise CompileError(f"the typical value of {part}, {part.typical}, is outside its range")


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

    @cached_property
    def _open_parts(self) -> dict[str | AnyNumber, Symbol | AnyNumber]:
        """A size's range and typical value may be written at any of the places that name it."""
        found: dict[Any, Any] = {}
        for part in parts(self.arguments):
            if isinstance(part, AnyNumber):
                found[part] = part
            for size in part.sizes if isinstance(part, AnyTensor) else ():
                if isinstance(size, Symbol):
                    found[size.name] = _merged(found.get(size.name, size), size)
        if len(found) > MOST_SYMBOLS:
            raise CompileError(f"{self} leaves more than {MOST_SYMBOLS} sizes and numbers open")
        return found

    def ranges(self) -> dict[str | AnyNumber, Range]:
        """Of the sizes and ints that have bounds."""
        return {
            key: Range(key if isinstance(key, str) else "", *part.bounds)
            for key, part in self._open_parts.items()
            if part.bounds
        }

    def typical(self) -> dict[str | AnyNumber, Any]:
        # The defaults differ, because sizes that are seen to be equal are taken to be one.
        return {
            key: _kind(key)(_typical(part, TYPICAL_SIZE + 8 * n))
            for n, (key, part) in enumerate(self._open_parts.items())
        }

    def is_bounded(self) -> bool:
        """Whether it stands for so few calls that each could have its own code."""
        return all(part.bounds or _kind(key) is bool for key, part in self._open_parts.items())

    def is_moderate(self, choice: Choice) -> bool:
        """Whether each of these values is one that the user has named, or is of a usual size."""
        return all(
            part.bounds
            or _kind(key) is float
            or abs(choice[key]) <= max(LARGEST_WITHOUT_RANGE, 2 * abs(part.typical or 0))
            for key, part in self._open_parts.items()
        )

    def corners(self) -> list[Choice]:
        """Each combination of typical values and of 1, which is never a symbol. The first is all
        typical."""
        typical, ranges = self.typical(), self.ranges()

        def special(key: str | AnyNumber) -> Sequence[Any]:
            value = typical[key]
            other = not value if _kind(key) is bool else value if _kind(key) is float else 1
            return _allowed(ranges.get(key), (value, other))

        combinations = dict.fromkeys(product(*map(special, typical)))
        return [dict(zip(typical, values, strict=True)) for values in combinations]

    def sweep(self) -> Iterator[tuple[Hashable, Choice]]:
        """All the calls in the ranges if they are few, and else all values of one at a time."""
        every = {key: range(x.low, x.high + 1) for key, x in self.ranges().items()}
        together = [[*every]] if math.prod(map(len, every.values())) <= _MOST_SWEPT else []
        for keys in together or ([key] for key in every):
            others = ({**corner, **dict.fromkeys(keys)} for corner in self.corners())
            for number, base in enumerate({tuple(x.values()): x for x in others}.values()):
                for values in product(*(every[key][:_MOST_SWEPT] for key in keys)):
                    yield ("sweep", number, *keys), base | dict(zip(keys, values, strict=True))

    def probes(self, thorough: bool) -> Iterator[tuple[Hashable, Choice]]:
        """The calls to cover, the typical one first. Each is in a series that varies one thing."""
        typical, ranges = self.typical(), self.ranges()

        def allowed(key: str | AnyNumber, values: Sequence[Any]) -> Sequence[Any]:
            return _allowed(ranges.get(key), values)

        def telling(key: str | AnyNumber) -> Sequence[Any]:
            values = allowed(key, _SIZES if isinstance(key, str) else _VALUES[key.kind])
            return [*dict.fromkeys([*values, *ranges[key].bounds])] if key in ranges else values

        bases = [*map(dict, self.corners())]
        yield from enumerate(bases)
        others = {key: telling(key) for key in typical}
        for key, values in others.items():
            for number, base in enumerate(bases if thorough else bases[:1]):
                if base[key] == typical[key]:
                    for value in values if thorough else values[:1]:
                        yield (number, key), base | {key: value}
        if thorough and len(typical) > 1:
            choose = random.Random(0).choice
            sizes = (key for key in typical if isinstance(key, str) and allowed(key, [2]))
            yield "equal", typical | dict.fromkeys(sizes, 2)
            for _ in range(_MIXTURES):
                yield (
                    "mixed",
                    {key: choose(others[key] or (True, False)) or typical[key] for key in typical},
                )


def _allowed(declared: Range | None, values: Sequence[Any]) -> Sequence[Any]:
    return [x for x in values if not declared or declared.low <= x <= declared.high]


def _merged(a: Symbol, b: Symbol) -> Symbol:
    if a.bounds and b.bounds and a.bounds != b.bounds:
        raise CompileError(f"a size has two ranges, {a} and {b}: sizes of one name are equal")
    return Symbol(a.name, b.typical if a.typical is None else a.typical, a.bounds or b.bounds)


def _typical(part: Symbol | AnyNumber, default: int) -> float:
    if part.typical is not None:
        return part.typical
    low, high = part.bounds or (default, default)
    return default if low <= default <= high else (low + high + 1) // 2


def _kind(key: str | AnyNumber) -> type:
    return int if isinstance(key, str) else key.kind


def _generalise(value: Any) -> Any:
    if not is_tensor(value):
        return value
    if (array := arrays.describe(value)) is None:
        raise CompileError(f"native code has no tensors of {value.dtype}")
    return AnyTensor(array.dtype, array.shape)
