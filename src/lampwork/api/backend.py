"""`torch.compile(model, backend="lampwork")`, and `lw.compile` of an exported program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from lampwork.dispatch.executor import Executor
from lampwork.errors import GuardFailed
from lampwork.frontend.fx.dynamo_inputs import SimplerInputs
from lampwork.frontend.fx.importer import import_graph
from lampwork.hosts.torch.dynamo import hidden_from_dynamo
from lampwork.hosts.torch.fx import ExportedSignature
from lampwork.hosts.torch.values import is_tensor, to_operand
from lampwork.ir.graph import Graph

_SIGNATURES_KEPT = 4096


def backend(
    module: fx.GraphModule, example_inputs: Sequence[object], **settings: object
) -> Callable[..., Any]:
    """What `torch.compile` calls with each graph, having guarded all that it assumed.

    The `settings` are its `mode` and `options`. They tune Inductor, and mean nothing here.
    """
    inputs = SimplerInputs.of(module)
    executor = Executor(import_graph(module, inputs))
    return inputs.adapted(module, lambda *args: executor.call(*args))


class CompiledExport:
    """Runs an exported program on the inputs that torch's own module takes, and refuses others."""

    def __init__(self, program: ExportedProgram) -> None:
        module = program.module()
        self._signature = ExportedSignature(program, module)
        self.graph = import_graph(module)
        self._executor = Executor(self.graph)
        self._accepted: set[object] = set()

    @hidden_from_dynamo
    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        executor, leaves = self.executor_for(args, kwargs)
        return self._signature.results(executor.call(*leaves))

    def graph_for(self, /, *args: object, **kwargs: object) -> Graph:
        executor, leaves = self.executor_for(args, kwargs)
        return executor.graph_for(*leaves)

    def executor_for(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Executor, list[object]]:
        leaves = self._signature.flattened(args, kwargs)
        if (summary := tuple(map(_summary, leaves))) not in self._accepted:
            try:
                self._signature.check(to_operand(leaves))
            except (RuntimeError, AssertionError, IndexError, AttributeError) as error:
                message = f"the program was not exported for these inputs: {error}"
                raise GuardFailed(message) from None
            if len(self._accepted) == _SIGNATURES_KEPT:
                self._accepted.clear()
            self._accepted.add(summary)
        return self._executor, leaves


def _summary(x: Any) -> object:
    """All that the exporter's checks look at."""
    return (x.dtype, x.shape) if is_tensor(x) else (type(x), x)
