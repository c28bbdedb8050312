"""Picks the way that a higher derivative takes, once it is known who is watching.

In eager it may pass through the call's results, where a hook or a gradient by one would see it.
Compiled code goes straight to the inputs. The sums are the same, so it does that unless it shows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import torch

from lampwork.autodiff import Joint
from lampwork.autograd.replay import Copy, Gradient, Replay, own_copy
from lampwork.hosts.torch.autograd import is_whole_backward
from lampwork.hosts.torch.dynamo import hidden_from_dynamo


@dataclass(frozen=True)
class Shortcut:
    """One backward with `create_graph=True`."""

    replay: Replay
    joint: Joint
    inputs: Sequence[Any]
    cotangents: Sequence[Gradient]
    held: Mapping[int, torch.Tensor]  # The results that still exist unchanged.
    hooks: Mapping[int, Sized]

    def offered(self, gradients: Sequence[Gradient]) -> list[Gradient]:
        """Compiled code's gradients, with a history that can go either way."""
        tied = {n: g for n, g in enumerate(gradients) if g is not None and g.requires_grad}
        if tied:
            tied.update(
                zip(tied, Fork.apply((self, tied), *tied.values(), *self.ends), strict=True)
            )
        return [tied.get(n, g) for n, g in enumerate(gradients)]

    @property
    def ends(self) -> list[torch.Tensor]:
        """All that eager's gradients could have been computed from."""
        inputs = (self.inputs[n] for n in self.replay.tracked)
        tensors = (x for x in (*inputs, *self.held.values(), *self.cotangents) if x is not None)
        return list({id(x): x for x in tensors if x.requires_grad}.values())

    def would_show(self) -> bool:
        if any(self.hooks.values()) or any(y.retains_grad for y in self.held.values()):
            return True
        return bool(self.held) and (torch.is_grad_enabled() or not is_whole_backward())

    def long_way(
        self, inputs: Sequence[Any], places: Sequence[int], seeds: Sequence[Gradient]
    ) -> list[Gradient]:
        """The gradient by each of `ends`. `inputs` hold what the call's held at the backward."""
        values = {id(x): then for x, then in zip(self.inputs, inputs, strict=True)}
        leaves = {id(x): own_copy(values.get(id(x), x), True) for x in self.ends}
        inputs = [leaves.get(id(x), values[id(x)]) for x in self.inputs]
        cotangents = [leaves.get(id(g), g) for g in self.cotangents]
        held = {n: leaves.get(id(y), y) for n, y in self.held.items()}
        hooked = [n for n, functions in self.hooks.items() if functions]
        with torch.enable_grad():
            first = self.replay.gradients(self.joint, inputs, cotangents, held, hooked)
        found = [(first[n], seed) for n, seed in zip(places, seeds, strict=True)]
        outputs, seeds = (
            [y for y, _ in found if y is not None],
            [g for y, g in found if y is not None],
        )
        copy = Copy([(leaves[id(x)], x) for x in self.ends])
        return copy.gradients(outputs, seeds, [*leaves.values()], [])


class Fork(torch.autograd.Function):  # type: ignore[misc]
    """It takes compiled code's gradients, and then the shortcut's `ends`."""

    @staticmethod
    def forward(context: Any, call: tuple[Shortcut, Mapping[int, torch.Tensor]], *_: object) -> Any:
        shortcut, gradients = call
        context.set_materialize_grads(False)
        context.shortcut, context.places = shortcut, list(gradients)
        context.inputs = [own_copy(x, False) for x in shortcut.inputs]
        return tuple(g.detach().clone() for g in gradients.values())

    @staticmethod
    @hidden_from_dynamo
    def backward(context: Any, *seeds: Any) -> Any:
        shortcut = context.shortcut
        if shortcut.would_show():
            found = shortcut.long_way(context.inputs, context.places, seeds)
            return None, *[None] * len(seeds), *found
        return None, *seeds, *[None] * len(shortcut.ends)
