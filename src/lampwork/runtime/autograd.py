"""Joins a native call to torch's autograd, as one node whose backward is native too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch

from lampwork.ir.graph import Node
from lampwork.ops.values import leaf_key, leaves
from lampwork.passes.gradients import Differentiated
from lampwork.passes.gradients.writer import MARKS, NO_GRAD
from lampwork.passes.specialise import Fragment
from lampwork.runtime.interpreter import Environment, Interpreter
from lampwork.runtime.native import Native

Call = Callable[..., Any]


def attached(native: Native, done: Differentiated, region_of: Callable[[Fragment], Any]) -> Native:
    """Takes the last result off the program's outcome, since the caller is not to see it."""
    backward = done.backward and region_of(Fragment.of(done.backward))
    return replace(native, call=Attachment(done, backward).around(native.call))


class Attachment:
    """One variant's forward and backward. The backward is a region, compiled when first run."""

    def __init__(self, done: Differentiated, backward: Any) -> None:
        self.replay, self.tracked, self.flagged = done.replay, done.tracked, done.flagged
        self.backward = backward
        self.code, outcome = next((n, o) for n, o in enumerate(done.outcomes) if o.failure is None)
        places = {leaf_key(leaf): n for n, leaf in enumerate(outcome.leaves, 1)}
        *outcome.value, (outputs, inputs, saved) = outcome.value
        outcome.value = tuple(outcome.value)
        # A number that was folded is not among the results, and is put after them.
        self.constants = tuple(x for x in (*inputs, *saved) if not leaves(x))
        spare = iter(range(len(places) + 1, len(places) + 1 + len(self.constants)))

        def getter(values: Sequence[Any]) -> Call:
            chosen = [places[leaf_key(x)] if leaves(x) else next(spare) for x in values]
            return itemgetter(*chosen) if len(chosen) > 1 else lambda r: tuple(r[n] for n in chosen)

        self.outputs, self.inputs = getter(outputs), getter(inputs)
        count = done.saved_tensors
        self.tensors, self.numbers = getter(saved[:count]), getter(saved[count:])
        self.has_outputs, self.count = bool(outputs), len(inputs)

    def around(self, call: Call) -> Call:
        """The native call, with its outputs given a history."""
        code, constants, flagged, inputs_of = self.code, self.constants, self.flagged, self.inputs
        attach = _attach if torch.is_grad_enabled() else torch.enable_grad()(_attach)
        attach = attach if self.has_outputs else lambda *_: None

        def call_and_attach(*args: Any) -> Any:
            results = call(*args)
            if results is not None and results[0] == code:
                everything = results + constants
                inputs = inputs_of(everything)
                for position in flagged:
                    inputs[position].requires_grad_()
                attach((self, everything), *inputs)
            return results

        return call_and_attach

    def gradients(self, context: Any, cotangents: Sequence[Any]) -> Any:
        arguments = (*cotangents, *context.saved_tensors, *context.numbers)
        # Saved values have no history of their own, so a higher order starts from the inputs again.
        if not torch.is_grad_enabled():
            variant, results = self.backward.run(arguments)
            if variant.refusal is None:
                pairs = zip(results[::2], results[1::2], strict=True)
                return [gradient if is_reached else None for gradient, is_reached in pairs]
        return self._replayed(context.inputs, context.versions, cotangents)

    def _replayed(self, inputs: Any, versions: Sequence[int], cotangents: Sequence[Any]) -> Any:
        if inputs is None:
            raise RuntimeError("cannot go backward a second time without retain_graph=True")
        if _versions(inputs) != versions:
            message = "an input needed for a higher-order gradient"
            raise RuntimeError(f"{message} has been modified by an inplace operation")
        creates_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Each gets a node of its own, since one input may have been computed from another.
            own = [_own(x, n in self.tracked) for n, x in enumerate(inputs)]
            env: Environment = dict(zip(self.replay.inputs, own, strict=True))
            _Replay().run_block(self.replay, env)
        outputs = zip((env[value] for value in self.replay.outputs), cotangents, strict=True)
        pairs = [(y, g) for y, g in outputs if g is not None and y.requires_grad]
        if not pairs:
            return [None] * len(self.tracked)
        ends, seeds = zip(*pairs, strict=True)
        sources = [own[n] for n in self.tracked]
        return torch.autograd.grad(
            ends, sources, seeds, create_graph=creates_graph, allow_unused=True
        )


def _own(x: Any, is_tracked: bool) -> Any:
    """The program may write to an input that is not tracked."""
    return x.view_as(x) if is_tracked else x.detach().clone() if isinstance(x, torch.Tensor) else x


def _versions(inputs: Sequence[Any]) -> list[int]:
    return [x._version for x in inputs if isinstance(x, torch.Tensor) and not x.is_inference()]


class _Replay(Interpreter):
    def run_node(self, node: Node, env: Environment) -> None:
        if node.kind not in ("prim::SetAttr", *MARKS):
            with torch.no_grad() if NO_GRAD in node.attributes else nullcontext():
                super().run_node(node, env)


class Lampwork(torch.autograd.Function):  # type: ignore[misc]
    """Its outputs have been computed already, and autograd gives those very tensors a history."""

    @staticmethod
    def forward(context: Any, call: tuple[Attachment, Sequence[Any]], *inputs: Any) -> Any:
        attachment, results = call
        context.set_materialize_grads(False)
        context.save_for_backward(*attachment.tensors(results))
        context.attachment, context.numbers = attachment, attachment.numbers(results)
        context.inputs, context.versions = inputs, _versions(inputs)
        return attachment.outputs(results)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        attachment = context.attachment
        results: list[Any] = [None] * (attachment.count + 1)
        gradients = attachment.gradients(context, cotangents)
        for position, gradient in zip(attachment.tracked, gradients, strict=True):
            results[position + 1] = gradient
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            context.inputs = None
        return tuple(results)


# `Function.apply` only adds what functorch needs, whose tensors never get as far as native code.
_attach = super(torch.autograd.Function, Lampwork).apply
