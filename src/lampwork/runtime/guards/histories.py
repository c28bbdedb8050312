"""Answers what differentiating asks about the caller's autograd, with a guard for each answer."""

from __future__ import annotations

from lampwork.ops.symbolic.host_objects import NeedsTorch
from lampwork.runtime.guards.arguments import Shown
from lampwork.runtime.native.binding import Host


class Histories(Shown):
    """A question about the parameters says how many there are, since more may be shown later."""

    def are_leaves(self, count: int) -> bool:
        from lampwork.hosts.torch.autograd import is_plain_leaf, plain_leaf_test

        tensors = (p for p in self.parameters[:count] if p.array and p.array.host is Host.TORCH)
        verdicts = {p.name: is_plain_leaf(p.value) for p in tensors if p.value.requires_grad}
        for name, verdict in verdicts.items():
            self.expect(f"{plain_leaf_test(name)} is {verdict}")
        return all(verdicts.values())

    def guard_distinct(self, count: int) -> None:
        """A gradient by a tensor that is passed twice is the sum over both of its names."""
        ids = [f"id({p.original or p.name})" for p in self.parameters[:count] if p.array]
        if len(ids) > 1:
            self.expect(f"len({{{', '.join(ids)}}}) == {len(ids)}")

    def guard_outside_inference(self) -> None:
        from lampwork.hosts.torch.modes import is_inference_mode_enabled as mode

        self.expect(f"{self.code.call(mode)} is {mode()}")
        if mode():
            raise NeedsTorch("it turns gradients on in inference mode")
