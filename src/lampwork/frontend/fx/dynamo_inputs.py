"""Undoes what Dynamo does to a graph's inputs when sizes and numbers are dynamic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx


def example_of(node: fx.Node) -> object:
    return node.meta.get("val", node.meta.get("example_value"))


@dataclass
class SimplerInputs:
    """A size that is passed beside its tensor is read from that, so that the two are known to be
    equal. A float that is passed as a tensor becomes a number, and so may be a constant."""

    sizes: dict[fx.Node, tuple[fx.Node, int]] = field(default_factory=dict)  # A tensor, and a dim.
    floats: set[fx.Node] = field(default_factory=set)

    @staticmethod
    def of(module: fx.GraphModule) -> SimplerInputs:
        examples = {node: example_of(node) for node in module.graph.find_nodes(op="placeholder")}
        tensors: dict[fx.Node, torch.Tensor] = {
            node: x for node, x in examples.items() if isinstance(x, torch.Tensor)
        }
        dims = {
            str(size): (node, dim)
            for node, x in tensors.items()
            for dim, size in enumerate(() if x.is_nested else x.shape)
        }
        sizes = {
            node: dims[str(x)]
            for node, x in examples.items()
            if isinstance(x, torch.SymInt) and str(x) in dims
        }
        return SimplerInputs(sizes, {node for node, x in tensors.items() if _is_float(node, x)})

    def adapted(self, module: fx.GraphModule, call: Callable[..., Any]) -> Callable[..., Any]:
        """`call`, which takes the simpler inputs, as a function of the module's."""
        inputs = enumerate(module.graph.find_nodes(op="placeholder"))
        kept = [(n, node in self.floats) for n, node in inputs if node not in self.sizes]
        if not (self.sizes or self.floats):
            return call
        return lambda *args: call(*[args[n].item() if unwrap else args[n] for n, unwrap in kept])


def _is_float(node: fx.Node, example: torch.Tensor) -> bool:
    is_only_read = all((user.op, user.target) == ("call_method", "item") for user in node.users)
    return example.dim() == 0 and example.dtype is torch.float64 and is_only_read
