"""Joins a native call to torch's autograd, by nodes whose backwards are native too."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple
from weakref import ref

import torch

from lampwork.autodiff import ASKS, Joint, View
from lampwork.autodiff.checksums import CHANGED
from lampwork.autodiff.differentiable import differentiable_backward
from lampwork.autograd.replay import Gradient, Replay
from lampwork.autograd.shortcut import Shortcut
from lampwork.hosts.torch.autograd import (
    bare_apply,
    hooks_of,
    is_graph_retained,
    on_hook,
    outside_transforms,
    version_of,
    versions_of,
)
from lampwork.hosts.torch.dynamo import hidden_from_dynamo
from lampwork.ir.fragment import Fragment
from lampwork.ir.graph import Graph

Call = Callable[..., Any]
RegionOf = Callable[..., Any]


@dataclass(slots=True)
class Start:
    """What the nodes of one call remember of it."""

    args: Sequence[object]  # Of the native code.
    inputs: Sequence[Any]  # Of the graph that is replayed.
    versions: list[int]
    results: list[tuple[ref[torch.Tensor], int]]  # Each with its version.
    hooks: dict[int, Sized]  # For each result that has been given any.


class Layout(NamedTuple):
    """Each place is in one row: what the native code returns, and then the `folded` values."""

    code: int  # Of the exit that returns.
    width: int  # How many values that exit gives, after its code.
    folded: list[Any]
    results: list[int]
    flags: list[int]
    inputs: list[int]
    saved: list[list[int]]  # For each joint.
    # These five are as in `Differentiated`.
    parts: list[Joint | View]
    replay: Graph
    tangled: set[int]
    tracked: list[int]
    flagged: list[int]
    # The arguments that the call changes, and which input keeps what each held.
    written: Mapping[int, int]
    host_results: list[int]  # How many results each call to the host has.
    is_repeatable: bool

    @property
    def graphs(self) -> list[Graph]:
        backwards = (getattr(part, "backward", None) for part in self.parts)
        return [self.replay, *filter(None, backwards)]

    def around(self, call: Call, region_of: RegionOf) -> Call:
        again = partial(_call_again, call, self.written, self.host_results)
        return Attachment(self, region_of, again if self.is_repeatable else None).around(call)


def _call_again(call: Call, written: Mapping[int, int], counts: list[int], start: Start) -> Any:
    """It writes to copies, which hold what the first call found. Its calls to the host are given
    their first results, which are the last inputs; `counts` says how many each has."""
    args: list[Any] = list(start.args)
    for position, n in written.items():
        x, first = args[position], start.inputs[n]
        args[position] = first.new_empty_strided(first.shape, x.stride()).copy_(first)
    kept, left = iter(start.inputs[len(start.inputs) - sum(counts) :]), iter(counts)

    def host(_: object) -> tuple[object, ...]:
        return tuple(islice(kept, next(left)))

    return call(*args[:-1], id(host)) if counts else call(*args)


def _getter(places: Sequence[int]) -> Call:
    return itemgetter(*places) if len(places) > 1 else lambda row: tuple(row[n] for n in places)


class Attachment:
    """Gives one variant's results their histories.

    All that a call needs is found by its place in one row: what the native code returns, the
    numbers that were folded, and some aliases, which are tensors without their histories.
    """

    def __init__(self, layout: Layout, region_of: RegionOf, repeat: Call | None) -> None:
        self.code, self._width, self._spare = layout.code, layout.width, [*layout.folded]
        self._aliased: list[tuple[int, int, Call]] = []
        self.flagged, self.inputs, self.results = layout.flagged, layout.inputs, layout.results
        # On some paths such a result needs no history, or is an input, which has its own.
        self._unsure = [
            (self.results[n], flag, self._new_place()) for n, flag in enumerate(layout.flags)
        ]
        joints = [part for part in layout.parts if isinstance(part, Joint)]
        replay = Replay(
            layout.replay, layout.tracked, {n for joint in joints for n in joint.results}
        )
        self._targets = [place for *_, place in self._unsure] or self.results
        relayed = (joint.outputs[0] for joint in joints if joint.relays)
        self._relayed = {n: self._alias(self._targets[n]) for n in relayed}
        self._steps: list[Call] = []
        asks = any(node.kind in ASKS for node in layout.replay.walk())
        # A gradient that the program takes itself must still flow through the cuts.
        can_cut = not replay.cuts or (not asks and layout.tangled.isdisjoint(replay.cuts))
        rows = iter(layout.saved)
        for part in layout.parts:
            if isinstance(part, View):
                self._steps.append(_remaker(self.results[part.result], self.results[part.base]))
                continue
            places = next(rows)
            region = part.backward and region_of(Fragment.of(part.backward))
            rows_read = self._outputs(part), self._sources(part), self._kept(part, places)
            node = _Node(part, region, replay, *rows_read)
            if can_cut:
                node.with_history = cache(partial(_with_history, region_of, replay, part))
            node.skips_results = bool(asks or replay.cuts or part.reads_result)
            if repeat is not None:
                node.saved_now = partial(self._saved_now, repeat, places[: part.saved_tensors])
            self._steps.append(node.attach)
        # Torch makes a view's node itself, so ours is not told of its hooks.
        for n in set(replay.cuts).difference(*(joint.outputs for joint in joints)):
            self._steps.append(partial(_watch_hooks, n, self.results[n]))

    def _saved_now(
        self, repeat: Call, places: Sequence[int], start: Start
    ) -> Sequence[torch.Tensor]:
        """What the forward saves when it is run again, if it still takes these arguments."""
        if (row := repeat(start)) is None:
            return ()
        if row[0] != self.code:
            raise RuntimeError(CHANGED)
        return [row[n] for n in places]

    def _outputs(self, joint: Joint) -> list[int]:
        stand_ins = {} if joint.relays else self._relayed
        return [stand_ins.get(n, self._targets[n]) for n in joint.outputs]

    def _sources(self, joint: Joint) -> list[int]:
        sources = [self.inputs[n] for n in joint.inputs] + [self.results[n] for n in joint.results]
        sources += [self._relayed[n] for n in joint.outputs if joint.relays]
        # This stands for the leaves that the program made, which the caller cannot see.
        return sources or [self._new_place(torch.empty(0, device="cpu", requires_grad=True))]

    def _kept(self, joint: Joint, saved: Sequence[int]) -> list[int]:
        """A node that held a result that leads back to it would never be freed, and one that held
        an input would see its `.data` assigned."""
        places = [*saved]
        for n in joint.saved_memory:
            places[n] = self._alias(places[n])
        for n in joint.saved_for_some:  # `data` hides changes from torch, and we look for them.
            places[n] = self._alias(places[n], attrgetter("data"))
        return places

    def _new_place(self, value: object = None) -> int:
        self._spare.append(value)
        return self._width + len(self._spare)

    def _alias(self, place: int, make: Call = torch.Tensor.detach) -> int:
        self._aliased.append((place, self._new_place(), make))
        return self._aliased[-1][1]

    def around(self, call: Call) -> Call:
        """The native call, with its results given a history."""
        code, spare, inputs_of = self.code, self._spare, _getter(self.inputs)
        targets_of = _getter(self._targets)
        flagged, unsure, aliased, steps = self.flagged, self._unsure, self._aliased, self._steps

        def attach(row: list[Any], args: Sequence[object]) -> list[Any]:
            inputs = inputs_of(row)
            for position in flagged:
                inputs[position].requires_grad_()
            for place, flag, target in unsure:
                y = row[place]
                row[target] = y if row[flag] and not y.requires_grad else y.detach()
            for place, alias, make in aliased:
                row[alias] = make(row[place])
            start = Start(args, inputs, versions_of(inputs), [], {})
            for step in steps:
                step(row, start)
            start.results = [(ref(y), version_of(y)) for y in targets_of(row)]
            return row

        finish = attach if torch.is_grad_enabled() else torch.enable_grad()(attach)

        def call_and_attach(*args: object) -> Any:
            results = call(*args)
            if results is None or results[0] != code:
                return results
            return finish([*results, *spare], args)

        return call_and_attach


def _with_history(region_of: RegionOf, replay: Replay, joint: Joint, given: tuple[int, ...]) -> Any:
    outputs = [joint.outputs[k] for k in given]
    graph = differentiable_backward(replay.graph, outputs, joint.inputs, joint.results, replay.cuts)
    return region_of(Fragment.of(graph), is_public=True)


def _remaker(place: int, base: int) -> Call:
    """Torch keeps the history of a view and of its base in step, if it makes the view itself."""

    def remake(row: list[Any], _: Start) -> None:
        view = row[place]
        row[place] = row[base].as_strided(view.shape, view.stride(), view.storage_offset())

    return remake


def _watch_hooks(result: int, place: int, row: list[Any], start: Start) -> None:
    if row[place].grad_fn is not None:
        start.hooks[result] = hooks_of(row[place])


def _check_unchanged(inputs: Sequence[object], versions: list[int]) -> None:
    if versions_of(inputs) != versions:
        message = "one of the variables needed for gradient computation"
        raise RuntimeError(f"{message} has been modified by an inplace operation")


class _Node:
    """What each call makes a node of. Its backward is a region, compiled when it first runs."""

    def __init__(
        self,
        joint: Joint,
        backward: Any,
        replay: Replay,
        outputs: list[int],
        sources: list[int],
        kept: list[int],
    ) -> None:
        self.joint, self.backward, self.replay = joint, backward, replay
        self.is_autocast = torch.is_autocast_enabled("cpu")
        # For `create_graph=True`, by the outputs that have a cotangent.
        self.with_history: Callable[[tuple[int, ...]], Any] | None = None
        self.skips_results = False  # Whether that passes by any that eager's may go through.
        self.saved_now: Callable[[Start], Sequence[torch.Tensor]] | None = None
        self.outputs, self.sources = _getter(outputs), _getter(sources)
        count = joint.saved_tensors
        self.tensors, self.numbers = _getter(kept[:count]), _getter(kept[count:])

    def attach(self, row: list[Any], start: Start) -> None:
        _apply((self, row, start), *self.sources(row))

    def gradients(self, context: Any, cotangents: Sequence[Gradient]) -> Sequence[Gradient]:
        if self.backward is None:
            return [None]
        if all(g is None for g in cotangents):
            return [None] * (len(self.joint.inputs) + len(self.joint.results))
        saved = [*context.saved_tensors] if self.joint.is_freed else []
        start: Start = context.start
        for n, (position, readers) in self.joint.saved_for_some.items():
            if n not in self.joint.saved_memory:
                saved[n] = start.inputs[position]
            if any(cotangents[k] is not None for k in readers):
                _check_unchanged([start.inputs[position]], [start.versions[position]])
        # Autocast that only the backward is under lowers the products of torch's own formulas.
        is_lowered = not self.is_autocast and torch.is_autocast_enabled("cpu")
        if not (torch.is_grad_enabled() or is_lowered):
            variant, results = self.backward.run((*cotangents, *saved, *context.numbers))
            if variant.refusal is None:
                pairs = zip(results[::2], results[1::2], strict=True)
                return [gradient if is_reached else None for gradient, is_reached in pairs]
        # Saved values have no history of their own, so a higher order starts from the inputs again.
        self._check_inputs(start, saved)
        return self._from_inputs(start, cotangents)

    def _check_inputs(self, start: Start, saved: Sequence[torch.Tensor]) -> None:
        """A change through `.data` has no version, but shows in what the forward would save."""
        _check_unchanged(start.inputs, start.versions)
        if self.saved_now is not None and saved:
            with outside_transforms(), torch.no_grad():
                if not all(map(_is_same, saved, self.saved_now(start))):
                    raise RuntimeError(CHANGED)

    def _from_inputs(self, start: Start, cotangents: Sequence[Gradient]) -> Sequence[Gradient]:
        alive = ((n, reference(), version) for n, (reference, version) in enumerate(start.results))
        results = {n: y for n, y, then in alive if y is not None and version_of(y) == then}
        hooked = [n for n, functions in start.hooks.items() if functions]
        is_alike = self.replay.default_dtype == torch.get_default_dtype()
        would_show = self.skips_results and hooked
        if self.with_history and torch.is_grad_enabled() and is_alike and not would_show:
            given = {k: g for k, g in enumerate(cotangents) if g is not None}
            variant, found = self.with_history(tuple(given)).run((*start.inputs, *given.values()))
            if variant.refusal is None:
                if not (self.skips_results and results):
                    return tuple(found)
                call = start.inputs, cotangents, results, start.hooks
                return Shortcut(self.replay, self.joint, *call).offered(found)
        return self.replay.gradients(self.joint, start.inputs, cotangents, results, hooked)


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


class Lampwork(torch.autograd.Function):  # type: ignore[misc]
    """Its outputs have been computed already, and autograd gives those very tensors a history."""

    @staticmethod
    def forward(context: Any, call: tuple[_Node, list[Any], Start], *_: object) -> Any:
        node, row, context.start = call
        context.set_materialize_grads(False)
        context.save_for_backward(*node.tensors(row))
        context.node, context.numbers = node, node.numbers(row)
        return node.outputs(row)

    @staticmethod
    @hidden_from_dynamo
    def backward(context: Any, *cotangents: Any) -> Any:
        joint = context.node.joint
        gradients = context.node.gradients(context, cotangents)
        if joint.is_freed and not is_graph_retained():
            context.start = None
        return None, *gradients, *cotangents[: joint.relays]


def _note_hooks(context: Any, position: int, functions: Sized) -> None:
    if context.start is not None:
        context.start.hooks[context.node.joint.outputs[position]] = functions


on_hook(Lampwork, _note_hooks)
_apply = bare_apply(Lampwork)  # Under `torch.func` no call gets as far as native code.
