"""Programs that write many arguments, whose overlaps are found by sorting."""

import random

import pytest
import torch
from compiled_calls import watching

import lampwork as lw

COUNT = 12


def step(weights, changes):
    for weight, change in zip(weights, changes):  # noqa: B905
        weight.mul_(2).add_(change.flip(0))


def views(memory, starts):
    parts = [memory[start : start + 4] for start in starts]
    return parts[: len(parts) // 2], parts[len(parts) // 2 :]


def agrees(compiled, starts):
    ours, eager = torch.arange(400.0), torch.arange(400.0)
    compiled(*views(ours, starts))
    step(*views(eager, starts))
    return torch.equal(ours, eager)


@pytest.mark.parametrize("first", [0, COUNT], ids=["written", "read"])
def test_an_overlap_is_noticed_wherever_it_is(first):
    compiled, shuffle = lw.script(step), random.Random(0).shuffle
    starts = list(range(0, 8 * COUNT, 4))  # Each ends where the next begins.
    with watching() as variants:
        for _ in range(3):
            shuffle(starts)
            assert agrees(compiled, starts)
        starts[-1] = starts[-2]  # Arguments that are only read may meet.
        assert agrees(compiled, starts)
        assert len(set(map(id, variants))) == 1
        for shift in (1, -3):
            starts = list(range(8, 16 * COUNT + 8, 8))
            starts[first + 3] = starts[7] + shift
            assert agrees(compiled, starts)


@pytest.mark.slow
def test_the_code_grows_in_step_with_the_number_of_tensors():
    def lines(count):
        args = views(torch.zeros(400), range(0, 8 * count, 4))
        return lw.explain(lw.script(step), *args).llvm.count("\n")

    assert lines(4 * COUNT) < 2 * lines(2 * COUNT)
