"""Compares a compiled program's gradients with eager's."""

import copy
from contextlib import nullcontext
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import lampwork as lw
from lampwork.autograd.replay import Replay


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def results_and_gradients(function, args, parameters):
    results = [y for y in tree_leaves(function(*args)) if isinstance(y, torch.Tensor)]
    outputs = [y for y in results if y.requires_grad]
    seeds = [(torch.arange(y.numel()) * 0.7 + 0.4).sin().to(y.dtype).view(y.shape) for y in outputs]
    tensors = [x for x in (*tree_leaves(args), *parameters) if isinstance(x, torch.Tensor)]
    sources = [x for x in tensors if x.requires_grad]
    gradients = torch.autograd.grad(outputs, sources, seeds, allow_unused=True) if outputs else ()
    return results, [y.requires_grad for y in results], gradients, tensors


def check_gradients(program, *calls, native=True, compiler=lw.script):
    """Each call is a list of arguments. Native means that no operator of torch's does any work."""
    twin = copy.deepcopy(program)
    compiled = compiler(program)
    for args in calls:
        states = [
            [*p.parameters(), *p.buffers()] if hasattr(p, "buffers") else []
            for p in (program, twin)
        ]
        expected = results_and_gradients(twin, copy.deepcopy(args), states[1])
        with mock.patch.object(Replay, "gradients", None) if native else nullcontext():
            actual = results_and_gradients(compiled, copy.deepcopy(args), states[0])
        torch.testing.assert_close(actual, expected, equal_nan=True)
        fallbacks = lw.explain(compiled, *copy.deepcopy(args)).fallbacks
        assert bool(fallbacks) != native, fallbacks
    return compiled
