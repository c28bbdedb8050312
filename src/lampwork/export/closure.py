"""Compiles a variant for each call in each state that the exported methods can reach.

It plays calls on samples, as the exported code would choose among its variants, and compiles
wherever none applies. Guards are tested again at run time, so a state that is overlooked here gives
an error code and never a wrong answer.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lampwork.codegen.target import Target
from lampwork.errors import CompileError, NotNative
from lampwork.export.caller import Record
from lampwork.export.gaps import Gaps, refuse_if_always_raising
from lampwork.export.interface import Method
from lampwork.export.samples import FORM, ScalarSample, Shaped, atoms, figures, form_of, sample_call
from lampwork.export.state import Attribute, Layout, sample_of
from lampwork.export.variants import (
    Values,
    Variant,
    Words,
    assignments,
    compile_variant,
    guesses,
    sample_after,
)
from lampwork.runtime.weights.ownership import PrivateWeights

MOST_VARIANTS = 128
MOST_STATES = 2048
# How many states are tried that differ only in the values of symbols, as a counter's do.
_MOST_ALIKE = 12


@dataclass(frozen=True)
class _State:
    samples: dict[Attribute, Any]
    is_certain: bool  # Typical calls lead to it whatever the data, so it must be covered.

    def key(self, exact: bool) -> Hashable:
        return tuple(
            (form_of(x), *(f if exact or not f.varies else None for f in figures(x).values()))
            for x in self.samples.values()
        )


class _Outdated(Exception):
    """The layout has grown."""


class Closure:
    def __init__(
        self,
        methods: Sequence[Method],
        target: Target,
        progress: Callable[[str], None],
        weights: PrivateWeights | None = None,
    ) -> None:
        self.methods, self.target, self.progress = methods, target, progress
        self.layout = Layout()
        self.layout.take_encodings(weights.valid_encodings() if weights else [])
        while True:
            try:
                self._explore()
                return
            except _Outdated:
                continue

    def _explore(self) -> None:
        self._version = self.layout.version
        self._served: dict[int, list[Variant]] = {}  # For each signature's typical call.
        self.gaps = Gaps()
        for method in self.methods:
            method.variants, method.results = [], None
        initial = {x: sample_of(x.initial) for x in self.layout.attributes.values()}
        first = _State(self._widened(initial), True)
        pending, seen = deque([(first, True)]), {first.key(True)}
        alike = Counter([first.key(False)])
        while pending:
            for state in self._successors(*pending.popleft()):
                key, kind = state.key(True), state.key(False)
                if key not in seen and alike[kind] < _MOST_ALIKE:
                    pending.append((state, not alike[kind]))
                    seen.add(key)
                    alike[kind] += 1
            if len(seen) > MOST_STATES:
                raise CompileError(f"the model's attributes take more than {MOST_STATES} forms")
        for method in self.methods:
            for signature in method.signatures:
                served = self._served.get(id(signature), ())
                refuse_if_always_raising(signature, [x for v in served for x in v.outcomes])

    def _widened(self, samples: dict[Attribute, Any]) -> dict[Attribute, Any]:
        widened = {key: self.layout.widened(key, sample) for key, sample in samples.items()}
        if self.layout.version != self._version:
            raise _Outdated
        return widened

    def _successors(self, state: _State, thorough: bool) -> Iterator[_State]:
        kind, state_words = state.key(False), _words(state.samples)
        for method in self.methods:
            for signature in method.signatures:
                for series, choice in signature.probes(thorough):
                    must = state.is_certain and series == 0
                    sample = sample_call(signature, choice)
                    words = {None: figures(sample), **state_words}
                    if not (found := _choose(method, words)):
                        tally = id(signature), series, kind
                        if must or self.gaps.allows_attempt(signature, choice, tally):
                            samples: dict[Any, Any] = {None: sample, **state.samples}
                            call = str(signature) if must else signature.spell(choice)
                            if refusal := self._compile(method, samples, call, must):
                                self.gaps.note_refusal(signature, choice, tally, refusal)
                        if not (found := _choose(method, words)):
                            continue
                    self.gaps.note_outcomes(signature, choice, found[0].outcomes)
                    if series == 0:
                        self._served.setdefault(id(signature), []).append(found[0])
                    yield from self._after(state, *found, must)

    def _after(
        self, state: _State, variant: Variant, values: Values, is_certain: bool
    ) -> Iterator[_State]:
        for outcome in sorted(variant.outcomes, key=lambda outcome: outcome.failure is not None):
            assigned = assignments(outcome, self.layout)
            for number, guess in enumerate(guesses(outcome, values) if assigned else ()):
                new = {key: sample_after(value, guess) for key, value in assigned.items()}
                tensors = (part for part in atoms(new) if isinstance(part, Shaped))
                if all(size.word >= 0 for tensor in tensors for size in tensor.sizes):
                    is_sure = is_certain and outcome.failure is None and number == 0
                    yield _State(state.samples | self._widened(new), is_sure)

    def _compile(
        self, method: Method, samples: dict[Record, Any], call: str, must: bool
    ) -> NotNative | None:
        count = sum(len(each.variants) for each in self.methods)
        if count >= MOST_VARIANTS:
            raise CompileError(
                f"these calls need more than {MOST_VARIANTS} variants of the model",
                remedy="Export fewer calls, or fix some of their sizes.",
            )
        self.progress(f"Compiling variant {count + 1}: {call}")
        try:
            variant = compile_variant(
                method.graph, method.receiver, self.layout, samples, self.target
            )
            if variant is None:
                raise _Outdated
            method.add(variant)
        except NotNative as refusal:
            if must:
                blamed = f"at {refusal.culprit.kind}, " if refusal.culprit else ""
                raise CompileError(
                    f"{call} cannot be exported: {blamed}{refusal}",
                    refusal.source,
                    "An object file has no interpreter to fall back on.",
                ) from None
            return refusal
        return None


def _words(samples: dict[Attribute, Any]) -> Words:
    return {
        attribute: {FORM: ScalarSample.of(attribute.form_number(sample)), **figures(sample)}
        for attribute, sample in samples.items()
    }


def _choose(method: Method, words: Words) -> tuple[Variant, Values] | None:
    for variant in method.variants:
        if (values := variant.bind(words)) is not None:
            return variant, values
    return None
