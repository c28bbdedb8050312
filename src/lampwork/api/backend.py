"""`torch.compile(model, backend="lampwork")`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from lampwork.dispatch.executor import Executor, graph_watcher
from lampwork.frontend.fx.dynamo_inputs import SimplerInputs
from lampwork.frontend.fx.importer import import_graph
from lampwork.hosts.torch.dynamo import graph_break
from lampwork.system.log import LOGGER


def backend(
    module: fx.GraphModule, example_inputs: Sequence[object], **settings: object
) -> Callable[..., Any]:
    """What `torch.compile` calls with each graph, having guarded all that it assumed.

    The `settings` are its `mode` and `options`. They tune Inductor, and mean nothing here.
    """
    inputs = SimplerInputs.of(module)
    executor, ending = Executor(import_graph(module, inputs)), graph_break(module)
    if ending:
        LOGGER.info("torch.compile breaks its graph at %s: %s", ending.source, ending)

    def run(*args: object) -> Any:
        if watch := graph_watcher.get():
            watch(executor, args, ending)
        return executor.call(*args)

    return inputs.adapted(module, run)
