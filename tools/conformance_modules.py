"""Run PyTorch's own samples of every module in `torch.nn` through lampwork, and compare with eager.

Each sample of `module_db` is scripted and called twice. Its results, arguments, parameters and
buffers must be eager's, and with `--gradients` so must the gradients of its parameters.
"""

import argparse
import copy
import fnmatch
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator
from contextvars import copy_context
from typing import Any

import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

import lampwork as lw
from lampwork.dispatch.executor import observed


def samples_of(entry: Any) -> Iterator[tuple[Any, Any]]:
    """A module and its input, in training and in evaluation if those differ."""
    for training in (True, False) if entry.train_and_eval_differ else (False,):
        torch.manual_seed(0)
        for sample in entry.module_inputs_func(entry, "cpu", torch.float32, False, training):
            if sample.forward_input is not None:
                made, given = sample.constructor_input, sample.forward_input
                module = entry.module_cls(*made.args, **made.kwargs).float().train(training)
                if entry.is_lazy:  # As for TorchScript, it must have its parameters first.
                    module(*given.args, **given.kwargs)
                yield module, given


def behaviour(module: Any, given: Any, compiles: bool, gradients: bool) -> list[Any]:
    torch.manual_seed(1)
    module, args, kwargs = copy.deepcopy((module, given.args, given.kwargs))
    callee = lw.script(module) if compiles else module
    with torch.set_grad_enabled(gradients):
        results = [callee(*args, **kwargs) for _ in range(2)]
    if ends := [x for x in tree_leaves(results) if getattr(x, "requires_grad", False)]:
        torch.autograd.backward(ends, [torch.rand(x.shape) for x in ends])
    tensors = [x for x in tree_leaves((results, args, kwargs)) if isinstance(x, torch.Tensor)]
    return [tensors, module.state_dict(), [parameter.grad for parameter in module.parameters()]]


def fallbacks_of(module: Any, given: Any, gradients: bool = False) -> list[str]:
    """What did not run natively. Raises if anything differs from eager."""
    expected, context = behaviour(module, given, False, gradients), copy_context()
    context.run(observed.set, variants := [])
    actual = context.run(behaviour, module, given, True, gradients)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    refusals = [variant.refusal for variant in variants if variant.refusal]
    return [f"{why.culprit.kind if why.culprit else 'all'}: {why}" for why in refusals]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="*", help="such as 'nn.Conv*'")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--samples", type=int, default=120, help="at most, spread evenly")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    modules, samples = Counter[str](), Counter[str]()
    for entry in module_db:
        if not fnmatch.fnmatch(entry.name, options.pattern):
            continue
        found = Counter[str]()
        notes = Counter[str]()
        every = list(enumerate(samples_of(entry)))
        for number, (module, given) in every[:: -(-len(every) // options.samples)]:
            try:
                reasons = fallbacks_of(module, given, options.gradients)
            except Exception as error:
                found["wrong"] += 1
                notes[f"sample {number}: {textwrap.shorten(repr(error), 400)}"] += 1
            else:
                found["fell back" if reasons else "native"] += 1
                notes.update(reasons[:1])
        modules[max(found, key=["native", "fell back", "wrong"].index)] += 1
        samples += found
        print(
            entry.name,
            f"of {len(every)}:",
            dict(found),
            *(f"\n    {note}" for note in notes),
            flush=True,
        )
    print(f"Modules, by their worst sample: {dict(modules)}. Samples: {dict(samples)}.")
    return bool(samples["wrong"])


if __name__ == "__main__":
    sys.exit(main())
