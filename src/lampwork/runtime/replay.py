"""A backward on torch's operators, for when it must have a history itself or cannot be native."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lampwork.ir.graph import Graph, Node
from lampwork.passes.gradients import Joint
from lampwork.passes.gradients.writer import MARKS, NO_GRAD
from lampwork.runtime.interpreter import Environment, Interpreter


@dataclass(frozen=True)
class Replay:
    graph: Graph
    tracked: Collection[int]  # The inputs that require grad.
    cuts: Collection[int]  # The results that others are computed from.

    def gradients(self, joint: Joint, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        creates_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Each gets a node of its own, since one input may have been computed from another.
            own = [_own(x, n in self.tracked) for n, x in enumerate(inputs)]
            env: Environment = dict(zip(self.graph.inputs, own, strict=True))
            walker = _Walker()
            for node in self.graph.nodes():
                walker.run_node(node, env)
                # A result that is an input on this path must still be told from it.
                for y in set(node.outputs).intersection(self.graph.outputs):
                    if any(env[y] is own[n] for n in self.tracked):
                        env[y] = env[y].view_as(env[y])
        results = [env[value] for value in self.graph.outputs]
        given = zip(joint.outputs, cotangents, strict=True)
        seeds = {n: g for n, g in given if g is not None and results[n].requires_grad}
        sources = [*(own[n] for n in joint.inputs), *(results[n] for n in joint.results)]
        wanted = [x for x in sources if x.requires_grad]
        if not (seeds and wanted):
            return [None] * len(sources)
        with ExitStack() as hooks:
            # What flows into a result goes no further here: it comes back as its cotangent.
            for n in self.cuts:
                if (y := results[n]).grad_fn is not None:
                    hook = partial(_replaced, y.output_nr, seeds.get(n))
                    hooks.enter_context(y.grad_fn.register_prehook(hook))
            ends = [results[n] for n in seeds]
            found = torch.autograd.grad(
                ends, wanted, [*seeds.values()], create_graph=creates_graph, allow_unused=True
            )
        remaining = iter(found)
        return [next(remaining) if x.requires_grad else None for x in sources]


def _replaced(place: int, cotangent: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    return (*cotangents[:place], cotangent, *cotangents[place + 1 :])


def _own(x: Any, is_tracked: bool) -> Any:
    """The program may write to an input that is not tracked."""
    return x.view_as(x) if is_tracked else x.detach().clone() if isinstance(x, torch.Tensor) else x


class _Walker(Interpreter):
    def run_node(self, node: Node, env: Environment) -> None:
        if node.kind not in ("prim::SetAttr", *MARKS):
            with torch.no_grad() if NO_GRAD in node.attributes else nullcontext():
                super().run_node(node, env)
