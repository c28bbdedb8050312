"""A run of nodes with the versions of it that have been compiled, and the compiling of more."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lampwork.errors import NotNative, located
from lampwork.frontend.function import COMPILING
from lampwork.ir.program import Update, walk
from lampwork.ir.types import TensorType
from lampwork.passes.specialise import Fragment, Specialised, specialise
from lampwork.passes.specialise.values import Outside, parts
from lampwork.runtime.arrays import Unguardable
from lampwork.runtime.inputs import Inputs
from lampwork.runtime.native import compile_native, exposed_constants, written_parameters
from lampwork.runtime.shapes import History
from lampwork.runtime.variants import Variant, native_variant, refused_variant
from lampwork.runtime.weights import PrivateWeights

MOST_VARIANTS = 64
MISS: Any = object()


class Region:
    def __init__(
        self,
        fragment: Fragment,
        weights: PrivateWeights | None,
        on_stale: Callable[[], None],
        is_public: bool = False,
    ) -> None:
        self.fragment, self.weights, self.is_public = fragment, weights, is_public
        self.history = History()
        self.variants: list[tuple[Variant, Callable[..., Any]]] = []  # Native ones first.
        self._on_stale = on_stale
        self._branches = False
        for position, value in enumerate(fragment.inputs):
            sizes = value.type.sizes if isinstance(value.type, TensorType) else None
            for dim, size in enumerate(sizes or ()):
                if size is None or size < 0:
                    self.history.declare_varying((position, len(sizes or ()), dim))

    def run(self, args: Sequence[Any]) -> tuple[Variant, Any]:
        """The variant that fits, and its result: for one that is not native, the variant again."""
        for variant, function in self.variants:
            if (result := function(*args)) is not MISS:
                return variant, result
        variant = self.compile(args)
        if variant.refusal is None and (result := variant.entry(_miss)(*args)) is not MISS:
            return variant, result
        if variant.refusal is None:
            self.discard(variant)
            variant = Variant(
                variant.entry, Unguardable("native code cannot take one of its arguments")
            )
        return variant, variant

    def discard(self, variant: Variant) -> None:
        self.variants = [pair for pair in self.variants if pair[0] is not variant]

    def compile(self, args: Sequence[Any]) -> Variant:
        with COMPILING:
            while True:
                inputs = Inputs(self.history, self.weights, args)
                variant = self._compile(inputs, args)
                if variant is not None:
                    break
            watchers = [graph.watchers for graph in inputs.graphs]
            for table in (*watchers, *([self.weights.watchers] if self.weights else [])):
                table[self._on_stale] = None
            if not isinstance(variant.refusal, Unguardable):
                newest_first = [
                    (variant, variant.entry(_miss)),
                    *self.variants[: MOST_VARIANTS - 1],
                ]
                self.variants = sorted(newest_first, key=lambda pair: pair[0].refusal is not None)
            return variant

    def _compile(self, inputs: Inputs, args: Sequence[Any]) -> Variant | None:
        """None if some weights turned out not to be constant, so that it must be done again."""
        widenings = self.history.widenings
        try:
            shown = inputs.start(args)
            # If a guard on symbols has failed once, more would: decide such branches at run time.
            if (
                self.history.widenings == widenings
                and any(v.native for v, _ in self.variants)
                and widenings
            ):
                self._branches = True
            done = specialise(self.fragment, shown, inputs, self._branches)
        except NotNative as refusal:
            return None if inputs.is_stale else refused_variant(inputs, len(args), refusal)
        if self._hand_out(done, inputs) or inputs.is_stale:
            return None
        _check_writable(done, inputs)
        inputs.guard_written_objects()
        native = compile_native(done.program, inputs)
        return native_variant(inputs, len(args), done, native, self.is_public)

    def _hand_out(self, done: Specialised, inputs: Inputs) -> bool:
        if self.weights is None:
            return False
        changed: list[bool] = []
        self.weights.watchers[lambda: changed.append(True)] = None
        note = next(reversed(self.weights.watchers))
        self.weights.hand_out(exposed_constants(done.program, inputs))
        for outcome in done.outcomes:
            for value, is_kept in (
                (outcome.value, self.is_public),
                ([w[2] for w in outcome.writes], True),
            ):
                outsiders = [part.value for part in parts(value) if isinstance(part, Outside)]
                self.weights.hand_out(outsiders, into_objects=is_kept)
        self.weights.watchers.pop(note, None)
        return bool(changed)


def _miss(*_: Any) -> Any:
    return MISS


def _check_writable(done: Specialised, inputs: Inputs) -> None:
    for parameter in written_parameters(done.program, inputs):
        if isinstance(parameter.value, np.ndarray) and not parameter.value.flags.writeable:
            writes = [s for s in walk(done.program.body) if isinstance(s, Update)]
            source = min(writes, key=lambda write: write.buffer is not parameter.symbol).source
            raise ValueError(located("this writes to a NumPy array that is read-only", source))
