"""Decides which sizes, strides and numbers of a call are constants and which are symbols."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Sequence, Set
from itertools import pairwise
from typing import NamedTuple

from lampwork.ir.expr import TRUE, ZERO, Expr, Var, const
from lampwork.ir.hints import hint
from lampwork.ops.symbolic.scalars import MAX_SIZE

_VARIES = object()
_CALLS_REMEMBERED = 16


class Patience(NamedTuple):
    """How many values get code of their own, of what native code needs as a constant."""

    lengths: float = 3  # Of a list, a tuple or a dict.
    texts: float = 8  # A string is often a choice among modes.
    symbols: float = 2  # Before those, one was compiled for when it was not yet a symbol.
    items: float = math.inf  # A container with more gets no code of its own at all.


USUAL_PATIENCE, ENDLESS_PATIENCE = Patience(), Patience(math.inf, math.inf, math.inf)


class Range(NamedTuple):
    """The values that the user has declared for a size or an int. Sizes of one name are equal."""

    name: str
    low: int
    high: int

    @property
    def bounds(self) -> tuple[int, int]:
        return self.low, self.high


class History:
    """Everything starts as a constant, and is a symbol for good once it has been seen to change."""

    def __init__(self, patience: Patience = USUAL_PATIENCE) -> None:
        self.patience = patience
        self._seen: dict[Hashable, object] = {}
        self._compiled_for: dict[Hashable, frozenset[Hashable]] = {}
        self._sizes: deque[dict[Hashable, int]] = deque(maxlen=_CALLS_REMEMBERED)
        self._ranges: dict[Hashable, Range] = {}
        self.widenings = 0

    def copy(self) -> History:
        other = History(self.patience)
        other._seen, other.widenings = dict(self._seen), self.widenings
        other._compiled_for, other._sizes = dict(self._compiled_for), self._sizes.copy()
        other._ranges = dict(self._ranges)
        return other

    def keeps_changing(self, key: Hashable, value: Hashable, most: float) -> bool:
        """For what cannot be a symbol: whether `most` other values have had their own code."""
        values = self._compiled_for.get(key, frozenset()) | {value}
        if len(values) <= most < math.inf:
            self._compiled_for[key] = values
        return len(values) > most

    def new_call(self) -> dict[Hashable, int]:
        """Where to note the sizes of a call that is being compiled."""
        self._sizes.append({})
        return self._sizes[-1]

    def have_differed(self, a: Hashable, b: Hashable) -> bool:
        if a in self._ranges and b in self._ranges:
            return self._ranges[a] != self._ranges[b]
        return any(a in sizes and b in sizes and sizes[a] != sizes[b] for sizes in self._sizes)

    def varies(self, key: Hashable, value: object) -> bool:
        before = self._seen.setdefault(key, value)
        if before is not _VARIES and before != value:
            self.declare_varying(key)
        return self._seen[key] is _VARIES

    def declare_varying(self, key: Hashable, declared: Range | None = None) -> None:
        self.widenings += self._seen.get(key) is not _VARIES
        self._seen[key] = _VARIES
        if declared is not None:
            self._ranges[key] = declared

    def bounds(self, key: Hashable, value: float, widest: tuple[int, int]) -> tuple[int, int]:
        """Of the symbol for `value`. One outside its declared range gets code for any value."""
        declared = self._ranges.get(key)
        if declared is None or not declared.low <= value <= declared.high:
            return widest
        return max(declared.low, widest[0]), min(declared.high, widest[1])


class Geometry:
    """The sizes and strides of one call's tensors. Sizes that were always equal share a symbol.

    Sharing one by chance would cost a batch of sequences a compilation for each pattern of ties.
    """

    def __init__(self, history: History, pinned: Set[int] = frozenset()) -> None:
        """The `pinned` sizes are constants, though they have been seen to change."""
        self.history, self.pinned = history, pinned
        self.guards: list[Expr] = []
        self.keys: dict[Var, Hashable] = {}  # What the history calls each symbol.
        self._symbols: dict[int, list[Var]] = {}
        self._sizes = history.new_call()

    def describe(
        self, key: Hashable, shape: Sequence[int], strides: Sequence[int]
    ) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
        rank = len(shape)
        sizes = tuple(self._size((key, rank, dim), size) for dim, size in enumerate(shape))
        steps = [ZERO] * rank
        spans: dict[int, Expr] = {}  # What an outer dim's stride is if it follows on from these.
        inner_first = sorted(range(rank), key=lambda d: (abs(strides[d]), shape[d] != 1, -d))
        for dim in inner_first:
            stride = strides[dim]
            if stride in spans or stride in (0, 1):
                steps[dim] = spans.get(stride, const(stride))
            elif self.history.varies((key, rank, dim, "stride"), stride):
                bounds = (2, MAX_SIZE) if stride > 0 else (-MAX_SIZE, -1)
                steps[dim] = symbol = Var("stride", hint=stride, bounds=bounds, entry=True)
                self.keys[symbol] = key, rank, dim, "stride"
            else:
                steps[dim] = const(stride)
            if abs(stride * shape[dim]) > 1:
                spans[stride * shape[dim]] = steps[dim] * sizes[dim]
        # Results are laid out by the order of their operands' strides, so that must not change.
        for a, b in pairwise(abs(steps[dim]) for dim in inner_first if shape[dim] != 1):
            order = a < b if hint(a) < hint(b) else a.eq(b)
            if order is not TRUE and not _is_multiple(a, b, sizes):
                self.guards.append(order)
        return sizes, tuple(steps)

    def fixed_by(self, guards: Sequence[Expr]) -> list[int]:
        """The sizes that are symbols, and yet pass these guards with no other value."""
        held = set(guards)
        symbols = self._symbols.items()
        return [size for size, own in symbols if all(symbol.eq(size) in held for symbol in own)]

    def _size(self, key: Hashable, size: int) -> Expr:
        if size > 1:
            self._sizes[key] = size
        if not self.history.varies(key, size) or size < 2 or size in self.pinned:
            return const(size)
        for symbol in self._symbols.setdefault(size, []):
            if not self.history.have_differed(key, self.keys[symbol]):
                return symbol
        bounds = self.history.bounds(key, size, (2, MAX_SIZE))
        symbol = Var("size", hint=size, bounds=bounds, entry=True)
        self._symbols[size].append(symbol)
        self.keys[symbol] = key
        return symbol


def _is_multiple(inner: Expr, outer: Expr, sizes: Sequence[Expr]) -> bool:
    return inner.low > 0 and any(size.low > 1 and inner * size is outer for size in sizes)
