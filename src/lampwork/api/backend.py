"""`torch.compile(model, backend="lampwork")`, and `lw.compile` of an exported program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._export.utils import _check_input_constraints_for_graph
from torch.utils import _pytree as pytree

from lampwork.dispatch.executor import Executor
from lampwork.errors import GuardFailed
from lampwork.frontend.fx.importer import import_graph
from lampwork.hosts.torch.values import is_tensor, to_operand
from lampwork.ir.graph import Graph

_SIGNATURES_KEPT = 4096


def backend(module: Any, example_inputs: Sequence[Any]) -> Any:
    """What `torch.compile` calls with each graph, having guarded all that it assumed."""
    executor = Executor(import_graph(module))
    return lambda *args: executor.call(*args)


class CompiledExport:
    """Runs an exported program on the inputs that it was exported for, and refuses any other."""

    def __init__(self, program: Any) -> None:
        self._program, self._module = program, program.module()
        self._placeholders = self._module.graph.find_nodes(op="placeholder")
        self.graph = import_graph(self._module)
        self._executor = Executor(self.graph)
        self._accepted: set[object] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        executor, leaves = self.executor_for(args, kwargs)
        return pytree.tree_unflatten(executor.call(*leaves), self._program.call_spec.out_spec)

    def graph_for(self, /, *args: Any, **kwargs: Any) -> Graph:
        executor, leaves = self.executor_for(args, kwargs)
        return executor.graph_for(*leaves)

    def executor_for(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Executor, list[Any]]:
        expected = self._program.call_spec.in_spec
        names = expected.child(1).context
        call = tuple(args), {name: kwargs[name] for name in names if name in kwargs} | {**kwargs}
        leaves, structure = pytree.tree_flatten(call)
        if structure != expected:
            raise TypeError(f"the program takes {expected}, but was given {structure}")
        signature = tuple((x.dtype, x.shape) if is_tensor(x) else (type(x), x) for x in leaves)
        if signature not in self._accepted:
            self._check(to_operand(call))
            if len(self._accepted) == _SIGNATURES_KEPT:
                self._accepted.clear()
            self._accepted.add(signature)
        return self._executor, leaves

    def _check(self, call: Any) -> None:
        paths, _ = pytree.tree_flatten_with_path(call)
        try:
            _check_input_constraints_for_graph(
                self._placeholders, paths, self._program.range_constraints
            )
            if guards := getattr(self._module, "_guards_fn", None):
                guards(*(leaf for _, leaf in paths))
        except (RuntimeError, AssertionError) as error:
            raise GuardFailed(f"the program was not exported for these inputs: {error}") from None
        for node, (_, leaf) in zip(self._placeholders, paths, strict=True):
            if isinstance(example := node.meta.get("val"), torch.Tensor):
                _check_unspoken(node.name, example, leaf)


def _check_unspoken(name: str, example: Any, tensor: Any) -> None:
    """What `torch.export` assumes and does not check."""
    if tensor.dtype != example.dtype:
        raise GuardFailed(f"`{name}` was exported as {example.dtype}, but is {tensor.dtype}")
    for dim, size in enumerate(example.shape):
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols and tensor.size(dim) < 2:
            raise GuardFailed(
                f"dim {dim} of `{name}` is {tensor.size(dim)}, and torch.export takes every "
                "dynamic size to be at least 2. Export it at this size, or use lw.trace."
            )
