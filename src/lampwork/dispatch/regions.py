"""A run of nodes with the versions of it that have been compiled, and the compiling of more."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence, Set
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from lampwork.dispatch.reporting import Label, Miss
from lampwork.errors import NotNative
from lampwork.frontend.lowering.function import COMPILING
from lampwork.hosts.torch.values import to_torch
from lampwork.ir.fragment import Fragment
from lampwork.ir.graph import Graph
from lampwork.ir.types import TensorType
from lampwork.ops.symbolic.host_objects import NeedsProfile
from lampwork.ops.symbolic.table import operators
from lampwork.runtime.arrays import Unguardable
from lampwork.runtime.cache.compiled import Compiled, Setting
from lampwork.runtime.cache.variants import MISSING, Transcript, is_watched
from lampwork.runtime.guards.queries import Inputs
from lampwork.runtime.guards.symbols import USUAL_PATIENCE, History, Patience, Range
from lampwork.runtime.native.support import compiled_library, support_library
from lampwork.runtime.python_code import MISS
from lampwork.runtime.variants import (
    Function,
    Variant,
    refused_variant,
    timing,
)
from lampwork.runtime.weights.ownership import PrivateWeights
from lampwork.runtime.weights.paging import release_compiler_memory
from lampwork.system import process
from lampwork.system.gc_tuning import lasting_objects, rare_collections

if TYPE_CHECKING:
    from lampwork.ops.symbolic.host_calls import Site
    from lampwork.runtime.fallback.host_calls import Made, Row
    from lampwork.runtime.fallback.profile import Profile

MOST_VARIANTS = 64
# How often a call compiles again because other threads have changed the state meanwhile.
_MOST_RACES = 8


# A child process must not inherit the lock from a thread that it does not have.
process.at_fork(
    before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release
)


class Watchers(NamedTuple):
    """What to call when a graph that was compiled is edited, when a weight stops being constant,
    and when a variant of the whole call is dropped."""

    of_graphs: Callable[[], None]
    of_weights: Callable[[], None]
    of_calls: Callable[[], None]


class Fallbacks(NamedTuple):
    """What native code needs in order to call a node that has no native form."""

    profile: Profile
    resume: Callable[[Site, Row, object, Row], Any]
    restart: Callable[[Graph, Row, Sequence[Made]], Any]


class Region:
    def __init__(
        self,
        fragment: Fragment,
        weights: PrivateWeights | None,
        watchers: Watchers,
        is_public: bool = False,
        patience: Patience = USUAL_PATIENCE,
        fallbacks: Fallbacks | None = None,
        label: Label | None = None,
    ) -> None:
        self.fragment, self.weights, self.is_public = fragment, weights, is_public
        self.history, self._label = History(patience), label
        self.why_empty = "it is the first call"  # Why it has no variant, when it has none.
        self.prepared: Sequence[Variant] = ()  # Others that have been tried, for saying why not.
        # Native ones first. The list is replaced and never changed, so calls need no lock.
        self._variants: list[tuple[Variant, Function]] = []
        self.latest: Function = _miss  # Of the native variant that last ran.
        self._watchers, self._fallbacks = watchers, fallbacks
        self._branches = False
        self._failures = self._compilations_to_skip = 0  # Of new code to take its own arguments.
        for position, value in enumerate(fragment.inputs):
            sizes = (value.type.sizes if isinstance(value.type, TensorType) else None) or ()
            for dim, size in enumerate(sizes):
                if size is None or size < 0:
                    self.history.declare_varying((position, len(sizes), dim))

    @property
    def variants(self) -> list[tuple[Variant, Function]]:
        return self._variants

    @variants.setter
    def variants(self, variants: list[tuple[Variant, Function]]) -> None:
        self._variants, self.latest = variants, _miss

    def declare_varying(self, key: Hashable, declared: Range | None) -> None:
        """Then branches on symbols are left to run time, since the user wants no more compiling."""
        self.history.declare_varying(key, declared)
        self._branches = True

    def learn_from(self, other: Region) -> None:
        self.history, self._branches = other.history.copy(), other._branches

    def run(self, args: Sequence[object]) -> tuple[Variant, Any]:
        """The variant that fits, and its result: for one that is not native, the variant again."""
        races = 0
        while True:
            tried = self._variants
            for variant, function in tried:
                if (result := function(*args)) is not MISS:
                    if variant.refusal is None:
                        self.latest = function
                        # Looking only afterwards leaves another thread no gap to drop it in.
                        if tried is not self._variants:
                            self.latest = _miss
                    return variant, result
            with COMPILING:
                if tried is not self.variants:  # Another thread may just have compiled it.
                    continue
                if self._compilations_to_skip:
                    self._compilations_to_skip -= 1
                    return _untakeable()
                variant = self.compile(args)
            if variant.refusal is not None:
                return variant, variant
            if (result := variant.entry(_miss)(*args)) is not MISS:
                return variant, result
            if not variant.updates_state or (races := races + 1) > _MOST_RACES:
                self.discard(variant)
                # It may be so on every call, so compiling is tried ever more rarely.
                self._compilations_to_skip = 2**self._failures // 4
                self._failures += 1
                return _untakeable()

    @property
    def has_native_variant(self) -> bool:
        return any(variant.refusal is None for variant, _ in self._variants)

    def holds(self, variant: Variant) -> bool:
        return any(held is variant for held, _ in self.variants)

    def discard(self, variant: Variant) -> None:
        with COMPILING:
            self.variants = [pair for pair in self.variants if pair[0] is not variant]

    def compile(self, args: Sequence[object], anew: bool = False) -> Variant:
        """With `anew`, the variant is to be looked at, and so cannot come from the disk cache."""
        label, known = self._label or Label.of(self.fragment), [v for v, _ in self._variants]
        miss = Miss(
            label, args, [*self.prepared, *known], self.why_empty, is_asked_for=anew or timing.get()
        )
        with miss.handling():
            variant = self._add_variant(args, miss.is_asked_for or is_watched(), miss)
        miss.report(variant)
        return variant

    def _add_variant(self, args: Sequence[object], anew: bool, miss: Miss) -> Variant:
        with COMPILING, rare_collections():
            # If not even that is in the disk cache, the compiler is about to be needed.
            support_library(partial(compiled_library, meanwhile=_compiler))
            variant, widenings = None, self.history.widenings
            pinned: Set[int] = frozenset()
            profile = self._fallbacks.profile if self._fallbacks else None
            while variant is None:
                inputs = Inputs(self.history, self.weights, args, pinned, profile)
                variant = self._compile(inputs, args, widenings, anew, miss)
                pinned = inputs.geometry.pinned
            for graph in inputs.graphs:
                graph.watchers[self._watchers.of_graphs] = None
            if self.weights is not None:
                self.weights.watchers[self._watchers.of_weights] = None
            if isinstance(variant.refusal, (Unguardable, NeedsProfile)):
                return variant
            newest = [(variant, variant.entry(_miss)), *self.variants[: MOST_VARIANTS - 1]]
            self.variants = sorted(newest, key=lambda pair: pair[0].refusal is not None)
            del inputs
            if self.is_public and self.weights is not None and self.weights.is_large:
                release_compiler_memory()
            return variant

    def _compile(
        self, inputs: Inputs, args: Sequence[object], widenings: int, anew: bool, miss: Miss
    ) -> Variant | None:
        """None if it has been learnt what is constant, so that it must be done again."""
        try:
            shown = inputs.start(args)
            if self.fragment.whole:
                inputs.depend_on(self.fragment.whole)
            # If a guard on symbols has failed once, more would: decide such branches at run time.
            has_missed = any(variant.refusal is None for variant, _ in self.variants)
            self._branches |= has_missed and self.history.widenings == widenings > 0
            may_decline = not self.is_public and self._fallbacks is not None
            choices = self._branches, self.is_public, may_decline
            region_of = partial(Region, weights=None, watchers=self._watchers)
            setting = Setting(miss.label.name, len(args), self, region_of)
            transcript = None if anew else Transcript(inputs, self.fragment, shown, *choices)
            if transcript and (kept := transcript.recall()) is not MISSING:
                if isinstance(kept, NotNative):
                    raise kept
                return kept.load(inputs, setting) if isinstance(kept, Compiled) else None
            miss.start_compiling(transcript)
            build = _compiler().build_variant
            built: Variant | None = build(
                self.fragment, shown, inputs, transcript, setting, *choices
            )
            return built
        except NotNative as refusal:
            return None if inputs.is_stale else refused_variant(inputs, len(args), refusal)

    def _note_surprise(self, site: Site) -> None:
        """Native code has left after a call. It is compiled again for what that has shown."""
        assert self._fallbacks is not None
        self._fallbacks.profile.note_surprise(site.node)
        with COMPILING:
            self.variants = [x for x in self.variants if site.refusal not in x[0].calls]
            self.why_empty = f"{site.node.kind} has returned a value of another type"
        if self.is_public:
            self._watchers.of_calls()

    def restart(self, site: Site, arguments: Row, made: Sequence[Made]) -> Any:
        assert self._fallbacks is not None and self.fragment.whole is not None
        if not isinstance(made[-1][1], BaseException):
            self._note_surprise(site)
        return self._fallbacks.restart(self.fragment.whole, arguments, made)

    def resume(self, site: Site, operands: Row, result: object, live: Row) -> Any:
        assert self._fallbacks is not None
        self._note_surprise(site)
        if not self.is_public:
            return self._fallbacks.resume(site, operands, result, live)
        outputs = to_torch(self._fallbacks.resume(site, operands, result, live))
        if self.weights is not None:
            self.weights.hand_out(outputs)
        return outputs[0] if len(outputs) == 1 else outputs or None


@lasting_objects()
def _compiler() -> ModuleType:
    """Imports all that any compilation needs."""
    operators()
    import_module("lampwork.loops.cpu.pipeline")
    return import_module("lampwork.compiler.variants")


def _untakeable() -> tuple[Variant, Variant]:
    variant = Variant(lambda miss: miss, Unguardable("native code cannot take an argument"))
    return variant, variant


def _miss(*_: object) -> Any:
    return MISS
