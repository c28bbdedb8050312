"""Runs a graph: as one native region if it can, and otherwise in parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakMethod

from lampwork.dispatch.regions import Fallbacks, Region, Watchers
from lampwork.dispatch.reporting import Label
from lampwork.hosts.numpy.foreign import call_on_arrays, is_foreign
from lampwork.hosts.torch.loaded import is_torch_loaded, is_torch_tensor
from lampwork.hosts.torch.values import is_tensor
from lampwork.ir.containers import parts
from lampwork.ir.fragment import Fragment
from lampwork.ir.graph import Graph
from lampwork.ops.builtins.objects import ArchiveObject
from lampwork.ops.numpy_code import arrays_are_numpys
from lampwork.runtime.arrays import Unguardable
from lampwork.runtime.fallback.profile import Profile
from lampwork.runtime.variants import Variant, observe, observed
from lampwork.runtime.weights.ownership import PrivateWeights

if TYPE_CHECKING:
    from lampwork.dispatch.mixed import Mixed

__all__ = ["Executor", "graph_watcher", "observed"]

# While this is set, it is called before each graph that `torch.compile` runs: with its executor,
# its arguments, and why Dynamo ended the graph early, if it did.
graph_watcher: ContextVar[Callable[..., None] | None] = ContextVar("graph_watcher", default=None)


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    """Graphs are shared and long-lived, and must not keep alive the code compiled from them."""
    reference = WeakMethod(method)

    def call() -> None:
        if (alive := reference()) is not None:
            alive()

    return call


def _passes_only_torchs(args: tuple[object, ...]) -> bool:
    """A file's arrays are always tensors."""
    if not is_torch_loaded() or (args and isinstance(args[0], ArchiveObject)):
        return False
    tensors = [x for x in parts(args) if is_tensor(x) or is_foreign(x)]
    return bool(tensors) and all(map(is_torch_tensor, tensors))


class Executor:
    """`call` is rebound to the variant that last ran, so a repeated call goes straight to it."""

    def __init__(
        self,
        graph: Graph,
        weights: PrivateWeights | None = None,
        resolve: Callable[[], Graph] | None = None,
        label: Label | None = None,
    ) -> None:
        """`resolve` gives the graph again, when a method that it calls has been replaced."""
        self.graph, self.weights, self._resolve = graph, weights, resolve
        self._label, self._has_compiled = label, False
        self._watchers = Watchers(
            *map(_weakly, (self._forget_regions, self._forget_variants, self._forget_call))
        )
        self._parts: dict[Any, Region | None] = {}
        self._fallbacks = Fallbacks(
            Profile(),
            lambda *state: self._mixed.resume(*state),
            lambda *state: self._mixed.restart(*state),
        )
        self._forget_regions()

    def afresh(self) -> Self:
        """An executor of the same program that has compiled nothing, but knows what varies."""
        other = type(self)(self.graph, self.weights, self._resolve, self._label)
        other.learn_from(self)
        return other

    def learn_from(self, other: Executor) -> None:
        self._fallbacks.profile.learn_from(other._fallbacks.profile)
        if other._whole is not None:
            self._region().learn_from(other._whole)

    def compare_misses_with(self, variants: Sequence[Variant], why_none: str) -> None:
        """For the calls that these prepared variants have not taken."""
        region = self._region()
        region.prepared, region.why_empty = variants, why_none

    def _forget_regions(self) -> None:
        self._whole: Region | None = None
        self._parts.clear()
        if "_mixed" in vars(self):
            self._mixed.forget()
        self.call: Callable[..., Any] = self.dispatch

    def _forget_variants(self) -> None:
        """This may happen in the middle of a call, whose later regions must then see it."""
        for region in filter(None, (self._whole, *self._parts.copy().values())):
            region.variants = []
            region.why_empty = "a weight or an attribute that was constant has been handed out"
        self.call = self.dispatch

    def _forget_call(self) -> None:
        self.call = self.dispatch

    def dispatch(self, *args: object) -> Any:
        if len(args) != len(self.graph.inputs):
            raise TypeError(f"expected {len(self.graph.inputs)} arguments, but got {len(args)}")
        token = arrays_are_numpys.set(_passes_only_torchs(args))
        try:
            return self._dispatch(args)
        finally:
            arrays_are_numpys.reset(token)

    def _dispatch(self, args: tuple[object, ...]) -> Any:
        region = self._region()
        variant, result = region.run(args)
        if variant.refusal is None:
            observe(variant)
            self.call = variant.entry(self.dispatch)
            # Looking only afterwards leaves another thread no gap in which to make it stale.
            if region is not self._whole or not region.holds(variant):
                self.call = self.dispatch
            self._ran_natively(variant)
            return result
        return self._run_refused(variant, args)

    def _ran_natively(self, variant: Variant) -> None:
        """For a subclass, which may rebind `call`."""

    def _run_refused(self, variant: Variant, args: tuple[object, ...]) -> Any:
        region = self._region()
        result = call_on_arrays(partial(self._mixed.run_in_parts, self.graph, variant), args)
        # The guards of a refusal also let through calls that a native variant would take.
        if isinstance(variant.refusal, Unguardable) or not region.has_native_variant:
            shortcut = self._mixed.shortcut(self.graph, variant, args, self.dispatch)
            self.call = shortcut if shortcut and region is self._whole else self.dispatch
        return result

    @cached_property
    def _mixed(self) -> Mixed:
        from lampwork.dispatch.mixed import Mixed

        return Mixed(self.weights, self._watchers, self._parts, self._fallbacks)

    def _region(self) -> Region:
        if self._resolve and not self.graph.assumptions.bindings_hold():
            self.graph = self._resolve()
            self._forget_regions()
        if (region := self._whole) is None:
            self.graph.watchers[self._watchers.of_graphs] = None
            region = Region(
                Fragment.of(self.graph),
                self.weights,
                self._watchers,
                is_public=True,
                fallbacks=self._fallbacks,
                label=self._label,
            )
            if self._has_compiled:
                region.why_empty = "its graph has been edited, or a function that it calls replaced"
            self._whole, self._has_compiled = region, True
        return region

    def compile(self, *args: object) -> Variant:
        """The variant for these arguments, compiled anew and not run."""
        context = copy_context()
        context.run(arrays_are_numpys.set, _passes_only_torchs(args))
        return context.run(self._region().compile, args, anew=True)

    def graph_for(self, *args: object) -> Graph:
        """The graph as compiled for these arguments; as written, if not all of it is native."""
        return self.compile(*args).graph or self.graph
