"""Each trap gives what eager gives, and does so natively unless it needs torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import traps.cases  # noqa: F401
from torch import Tensor
from traps.kit import TRAPS, Compiler, Rules, Trap, eager

import lampwork as lw
from lampwork.dispatch.executor import observed

# Random numbers and gradients are torch's own.
NEEDS_TORCH = {
    "random_draws_are_neither_merged_nor_redrawn",
    "train_and_eval_switch_after_compiling",
    "gradients_flow_through_in_place_ops_on_views",
    "backward_notices_a_saved_input_was_overwritten",
}

# (rtol, atol) where a trap states none. Python floats are treated as float32.
TOLERANCES = {
    torch.float64: (1e-10, 1e-12),
    torch.float32: (1e-5, 1e-5),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 1e-2),
}


@dataclass(frozen=True)
class Snapshot:
    """A tensor as it was at the moment it was observed."""

    values: Tensor
    facts: dict[str, object]


def freeze(value: Any, rules: Rules) -> Any:
    """Copy an observation, so that nothing done later can change it."""
    if isinstance(value, Tensor):
        facts: dict[str, object] = {
            "dtype": value.dtype,
            "shape": list(value.shape),
            "requires_grad": value.requires_grad,
        }
        if rules.strides:
            facts["strides"] = [
                s for s, size in zip(value.stride(), value.shape, strict=True) if size > 1
            ]
        return Snapshot(value.detach().clone(), facts)
    if isinstance(value, dict):
        return {key: freeze(item, rules) for key, item in value.items()}
    if isinstance(value, list):
        return [freeze(item, rules) for item in value]
    if isinstance(value, tuple):
        return tuple(freeze(item, rules) for item in value)
    return value


def wrong_elements(got: Tensor, want: Tensor, rules: Rules, tol: tuple[float, float]) -> Tensor:
    if not want.is_floating_point():
        return got != want
    rtol, atol = rules.tol or tol
    wrong = ~torch.isclose(got.double(), want.double(), rtol=rtol, atol=atol, equal_nan=True)
    if rules.signed_zero:
        wrong |= (want == 0) & (got.signbit() != want.signbit())
    return wrong


def differences(got: Any, want: Any, rules: Rules, where: str) -> Iterator[str]:
    if type(got) is not type(want):
        names = ["Tensor" if isinstance(v, Snapshot) else type(v).__name__ for v in (got, want)]
        yield f"{where}: type {names[0]}, eager {names[1]}"
    elif isinstance(want, Snapshot):
        for name, fact in want.facts.items():
            if got.facts[name] != fact:
                yield f"{where}: {name} {got.facts[name]}, eager {fact}"
                return
        tol = TOLERANCES.get(want.values.dtype, (0, 0))
        wrong = wrong_elements(got.values, want.values, rules, tol)
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            yield (
                f"{where}: {int(wrong.sum())} of {wrong.numel()} values differ, first at "
                f"{list(at)}: {got.values[at].item()}, eager {want.values[at].item()}"
            )
    elif isinstance(want, dict):
        if list(got) != list(want):
            yield f"{where}: keys {list(got)}, eager {list(want)}"
        else:
            for key in want:
                yield from differences(got[key], want[key], rules, f"{where}[{key!r}]")
    elif isinstance(want, (list, tuple)):
        if len(got) != len(want):
            yield f"{where}: length {len(got)}, eager {len(want)}"
        else:
            for index, (a, b) in enumerate(zip(got, want, strict=True)):
                yield from differences(a, b, rules, f"{where}[{index}]")
    elif isinstance(want, float):
        pair = torch.tensor([got, want], dtype=torch.float64)
        if wrong_elements(pair[0], pair[1], rules, TOLERANCES[torch.float32]):
            yield f"{where}: {got}, eager {want}"
    elif got != want:
        yield f"{where}: {got!r}, eager {want!r}"


def observe(trap: Trap, script: Compiler) -> Iterator[tuple[str, Any]]:
    torch.manual_seed(0)
    for label, value in trap.run(script):
        yield label, freeze(value, trap.rules)


@pytest.mark.parametrize("name", TRAPS)
def test_trap(name):
    trap = TRAPS[name]
    expected = list(observe(trap, eager))
    token = observed.set(variants := [])
    try:
        actual = list(observe(trap, lw.script))
    finally:
        observed.reset(token)
    assert expected
    for (label, want), (_, got) in zip(expected, actual, strict=True):
        assert list(differences(got, want, trap.rules, label)) == []
    refusals = {str(variant.refusal) for variant in variants if variant.refusal}
    assert variants
    assert name in NEEDS_TORCH or refusals == set()
