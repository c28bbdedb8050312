"""What every corpus needs for a backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from conformance.ways import Runner, Way, tensors_in


def weights_like(y: Any) -> Any:
    return (
        (torch.arange(y.numel(), dtype=torch.float64) * 0.7 + 0.4).sin().to(y.dtype).view(y.shape)
    )


def tracked(arguments: Any) -> tuple[Any, list[Tensor]]:
    """Like arguments that require grad, and the leaves that they come from. They alias as the
    originals do and, being no leaves themselves, may be changed in place."""
    leaves: list[Tensor] = []
    made: dict[int, Tensor] = {}

    def track(x: Tensor) -> Tensor:
        if x.is_floating_point() and id(x) not in made:
            if x._base is None:
                leaves.append(x.detach().clone().requires_grad_())
                made[id(x)] = leaves[-1].clone()
            else:
                made[id(x)] = track(x._base).as_strided(x.shape, x.stride(), x.storage_offset())
        return made.get(id(x), x)

    return tree_map_only(Tensor, track, arguments), leaves


def parameters_of(runner: Runner, way: Way) -> list[Tensor]:
    named = dict(runner.state.named_parameters()) if way.trains and runner.state is not None else {}
    return [named[name] for name in sorted(named) if named[name].requires_grad]


def gradients_of(result: object, sources: Sequence[Tensor]) -> list[Tensor | None]:
    """Those of a weighted sum of the results. It is None for a source that they do not use."""
    outputs = [y for y in tensors_in(result) if y.requires_grad]
    if not outputs or not sources:
        return [None] * len(sources)
    seeds = [weights_like(y) for y in outputs]
    return list(torch.autograd.grad(outputs, sources, seeds, allow_unused=True))
