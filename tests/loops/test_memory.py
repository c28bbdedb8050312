"""Temporaries that use a place in the arena while they fit, or an earlier trip's memory."""

import pytest
import torch
from compiled_calls import agree
from torch import randn

import lampwork as lw


def test_a_temporary_of_symbolic_size_outgrows_its_place_in_the_arena():
    def program(x):
        a, b = x.cumsum(0), x.flip(0).cummax(0).values
        return a.flip(0) - b + x[x > 0].sum()

    sizes = 9, 20, 2048, 2049, 30_000, 7
    agree(program, *[(torch.randint(-4, 5, (size,)).float(),) for size in sizes])


def test_memory_that_is_still_held_is_not_used_again():
    def program(x, steps: int):
        kept, older, oldest = [x], x, x
        for step in range(steps):
            x, older, oldest = x.flip(0) + oldest, x, older
            if step % 4 == 0:
                kept.append(x)
        return kept, x, older, oldest

    agree(program, (randn(5), 2), (randn(5), 23), (randn(6), 14), (randn(3000), 14))


def test_a_carried_tensor_may_change_its_size():
    def program(x, steps: int):
        for step in range(steps):
            x = torch.cat([x, x[:1] + 1]) if step % 5 < 3 else x[1:] * 2
        return x

    agree(program, (randn(5), 2), (randn(2040), 60))


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.t().masked_select(x.t() > 0),
        lambda x: x.masked_scatter(x > 0, x[0]),
        lambda x: x.unique_consecutive(),
    ],
)
def test_a_mask_takes_no_word_for_each_element(function):
    x = torch.zeros(100, 300, dtype=torch.uint8)
    x[7, 5] = x[99, 299] = 1
    compiled = lw.script(function)
    assert torch.equal(compiled(x), function(x))
    assert lw.explain(compiled, x).temporary_bytes < 3 * x.numel()
