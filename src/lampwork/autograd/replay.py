"""A backward on torch's operators, for when it must have a history itself or cannot be native."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import torch

from lampwork.autodiff import Joint
from lampwork.autodiff.writer import MARKS, NO_GRAD
from lampwork.hosts.torch.autograd import is_transformed, outside_transforms
from lampwork.ir.graph import Graph, Node
from lampwork.ir.kinds import Kind
from lampwork.runtime.fallback.interpreter import Environment, Interpreter

Gradient: TypeAlias = torch.Tensor | None


@dataclass(frozen=True)
class Replay:
    graph: Graph
    tracked: Collection[int]  # The inputs that require grad.
    cuts: Collection[int]  # The results that others are computed from.
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    def gradients(
        self,
        joint: Joint,
        inputs: Sequence[Any],
        cotangents: Sequence[Gradient],
        held: Mapping[int, torch.Tensor],
        hooked: Collection[int],
    ) -> list[Gradient]:
        """`held` has the call's own results, by number, where somebody may still watch them."""
        # `Replayed` cannot run under a transform, so there the copy grows from the real inputs.
        is_tied = not is_transformed(cotangents)
        with outside_transforms(), torch.enable_grad():
            own = [
                x.view_as(x)
                if n in self.tracked and not is_tied
                else own_copy(x, n in self.tracked)
                for n, x in enumerate(inputs)
            ]
            results = self._forward(own)
        held = held if is_tied else {}
        pairs = [(own[n], inputs[n]) for n in self.tracked]
        pairs += [(results[n], y) for n, y in held.items() if results[n].requires_grad]
        found = Copy(pairs if is_tied else None).gradients(
            [results[n] for n in joint.outputs],
            cotangents,
            [*(own[n] for n in joint.inputs), *(results[n] for n in joint.results)],
            [results[n] for n in self.cuts],
        )
        for n in hooked:
            if n not in held and results[n].requires_grad:
                results[n].register_hook(_refuse_hook)
        return found

    def _forward(self, inputs: Sequence[object]) -> list[torch.Tensor]:
        with torch.autocast("cpu", enabled=False), ExitStack() as modes:
            if self.default_dtype != (present := torch.get_default_dtype()):
                modes.callback(torch.set_default_dtype, present)
                torch.set_default_dtype(self.default_dtype)
            env: Environment = dict(zip(self.graph.inputs, inputs, strict=True))
            walker = _Walker()
            for node in self.graph.nodes():
                walker.run_node(node, env)
                # A result that is an input on this path must still be told from it.
                for y in set(node.outputs).intersection(self.graph.outputs):
                    if any(env[y] is inputs[n] for n in self.tracked):
                        env[y] = env[y].view_as(env[y])
        return [env[value] for value in self.graph.outputs]


def _refuse_hook(gradient: Gradient) -> None:
    if gradient is not None:
        raise RuntimeError(
            "a higher derivative passes through a result of a compiled call that has a hook, and"
            " cannot reach that hook. Keep the result, unchanged, until after the backward with"
            " create_graph=True, and do not batch that backward"
        )


class Copy:
    """A copy of the forward. Each pair is one of its tensors, and the real one it stands for."""

    def __init__(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]] | None) -> None:
        self.is_tied = pairs is not None  # Otherwise its history leads to the real ones already.
        self.pairs = list({id(own): (own, real) for own, real in pairs or ()}.values())

    def gradients(
        self,
        ends: Sequence[torch.Tensor],
        cotangents: Sequence[Gradient],
        sources: Sequence[torch.Tensor],
        cuts: Sequence[torch.Tensor],
    ) -> list[Gradient]:
        """What flows into one of the `cuts` goes no further here: the real tensor passes it on."""
        creates_graph, pairs = torch.is_grad_enabled(), list(self.pairs)
        seeds: dict[torch.Tensor, torch.Tensor] = {}
        for y, g in zip(ends, cotangents, strict=True):
            if g is not None and y.requires_grad:
                if self.is_tied and creates_graph and g.requires_grad:
                    pairs.append((own_copy(g, True), g))
                    g = pairs[-1][0]
                seeds[y] = seeds[y] + g if y in seeds else g
        wanted = [x for x in sources if x.requires_grad]
        if not (seeds and wanted):
            return [None] * len(sources)
        with ExitStack() as hooks:
            for y in (y for y in cuts if y.grad_fn is not None):
                hook = partial(_replaced, y.output_nr, seeds.get(y))
                hooks.enter_context(y.grad_fn.register_prehook(hook))
            found = torch.autograd.grad(
                [*seeds], wanted, [*seeds.values()], True, creates_graph, allow_unused=True
            )
        tied = [g for g in found if g is not None and g.requires_grad]
        if self.is_tied and tied:  # They get a history that leads to the real tensors.
            copy = Copy(pairs)
            tied = Replayed.apply((copy, tied), *(x for _, x in copy.pairs))
        real = iter(tied)
        remaining = (next(real) if g is not None and g.requires_grad else g for g in found)
        return [next(remaining) if x.requires_grad else None for x in sources]


class Replayed(torch.autograd.Function):  # type: ignore[misc]
    """So a hook on a result, or a gradient by it, sees what a higher order sends through it."""

    @staticmethod
    def forward(context: Any, call: tuple[Copy, Sequence[Any]], *_: object) -> Any:
        context.set_materialize_grads(False)
        context.copy, context.values = call
        return tuple(value.detach().clone() for value in context.values)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        own = [x for x, _ in context.copy.pairs]
        # A gradient that is one of the cuts must stop there too.
        with torch.enable_grad():
            ends = [value.view_as(value) for value in context.values]
        return None, *context.copy.gradients(ends, cotangents, own, own)


def _replaced(
    place: int, cotangent: Gradient, cotangents: Sequence[Gradient]
) -> tuple[Gradient, ...]:
    return (*cotangents[:place], cotangent, *cotangents[place + 1 :])


def own_copy(x: Any, is_tracked: bool) -> Any:
    """The program may write to an input that is not tracked."""
    if is_tracked:
        return x.detach().requires_grad_()
    return x.detach().clone() if isinstance(x, torch.Tensor) else x


class _Walker(Interpreter):
    def run_node(self, node: Node, env: Environment) -> None:
        if node.kind not in (Kind.SET_ATTR, *MARKS):
            with torch.no_grad() if NO_GRAD in node.attributes else nullcontext():
                super().run_node(node, env)
