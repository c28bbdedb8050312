"""The corpus of `module_db`, PyTorch's own samples of every module in `torch.nn`.

Each is called twice. Its results, arguments, parameters and buffers must be the reference's, and
so must the gradients of its arguments and parameters.
"""

import copy
from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

import torch
from torch import nn
from torch.testing._internal.common_modules import ModuleInfo, module_db

from conformance.gradients import gradients_of, parameters_of, tracked
from conformance.jobs import BACKWARD, Corpus, Job, Trial
from conformance.verdicts import Kind, Verdict, agreed, noting_fallbacks, torch_alone
from conformance.ways import WAYS, Runner, Way, tensors_in

ENTRIES = {entry.name: entry for entry in module_db}
Call = tuple[tuple[Any, ...], dict[str, Any]]


def samples_of(entry: ModuleInfo) -> Iterator[tuple[Any, bool]]:
    """Each with whether to train. Both modes are tried if they differ."""
    for training in (True, False) if entry.train_and_eval_differ else (False,):
        torch.manual_seed(0)
        for sample in entry.module_inputs_func(entry, "cpu", torch.float32, False, training):
            if sample.forward_input is not None:
                yield sample, training


def built(entry: ModuleInfo, sample: Any, training: bool) -> tuple[nn.Module, Call]:
    torch.manual_seed(0)
    made, given = sample.constructor_input, sample.forward_input
    module = entry.module_cls(*made.args, **made.kwargs).float().train(training)
    if entry.is_lazy:  # As for TorchScript, it must have its parameters first.
        module(*given.args, **given.kwargs)
    return module, (tuple(given.args), given.kwargs)


def _arguments(call: Call, is_backward: bool) -> tuple[Call, list[torch.Tensor]]:
    call = copy.deepcopy(call)
    if not is_backward:
        return call, []
    # Eager gives no gradient by the targets of many losses, and raises if one is asked for.
    (args, kwargs), positions = call, len(call[0][:1])
    first, leaves = tracked(args[:positions])
    return ((*first, *args[positions:]), kwargs), leaves


def _behaviour(runner: Runner, call: Call, way: Way, is_backward: bool) -> Any:
    torch.manual_seed(1)
    (args, kwargs), leaves = _arguments(call, is_backward)
    try:
        with torch.set_grad_enabled(is_backward):
            results = [runner.call(*args, **kwargs) for _ in range(2)]
        sources = [*leaves, *parameters_of(runner, way)] if is_backward else []
        return {
            "results": tensors_in(results),
            "arguments": tensors_in((args, kwargs)),
            "gradients": gradients_of(results, sources),
        }
    except Exception as error:
        return error


def check_module(
    module: nn.Module, call: Call, way: Way = WAYS["script"], is_backward: bool = False
) -> Verdict:
    if not way.trains:
        module = copy.deepcopy(module).requires_grad_(False)
    with torch.set_grad_enabled(is_backward):
        make = partial(copy.deepcopy, module)
        ours, new_reference = way.prepare(make, lambda: _arguments(call, is_backward)[0])
    with torch_alone():
        expected = _behaviour(reference := new_reference(), call, way, is_backward)
    with noting_fallbacks() as fallbacks:
        actual = _behaviour(ours, call, way, is_backward)
    if isinstance(actual, Exception) or isinstance(expected, Exception):
        way.check_errors(actual, expected)
        return Verdict(Kind.RAISED)
    if ours.state is not None:
        actual["state"], expected["state"] = ours.state.state_dict(), reference.state.state_dict()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    return agreed(fallbacks)


def _trials(job: Job, seed: int) -> Iterator[Trial]:
    entry = ENTRIES[job.entry]
    samples = list(enumerate(samples_of(entry)))
    Random(f"{job} {seed}").shuffle(samples)
    for number, (sample, training) in samples:
        module, call = built(entry, sample, training)
        check = partial(check_module, module, call, is_backward=job.direction == BACKWARD)
        yield Trial(f"sample {number} ({sample.desc})", check)


CORPUS = Corpus(ENTRIES, _trials)
