"""`torch.compile(model, backend="lampwork")`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from lampwork.dispatch.executor import Executor
from lampwork.frontend.fx.dynamo_inputs import SimplerInputs
from lampwork.frontend.fx.importer import import_graph


def backend(
    module: fx.GraphModule, example_inputs: Sequence[object], **settings: object
) -> Callable[..., Any]:
    """What `torch.compile` calls with each graph, having guarded all that it assumed.

    The `settings` are its `mode` and `options`. They tune Inductor, and mean nothing here.
    """
    inputs = SimplerInputs.of(module)
    executor = Executor(import_graph(module, inputs))
    return inputs.adapted(module, lambda *args: executor.call(*args))
