"""Lists and tuples that are passed in with many lengths, or are long."""

import pytest
import torch
from compiled_calls import assert_same, outcome, watching

import lampwork as lw

X = torch.tensor([1.0, -2.0, 3.0])


def weighted(x, values):
    total = 0.0
    for position, value in enumerate(values):
        total += value * position
    return x * total + values[-1], values[6]


def accumulates(x, tensors):
    for other in tensors:
        x = (x + other.sum()).tanh()
    return x, len(tensors), tensors[5]


def joins(x, tensors):
    return torch.cat(tensors).sum() * x


def scales_in_place(x, tensors):
    for other in tensors:
        other.mul_(x[1])
    return tensors[0] + tensors[-1].sum()


def ragged(count):
    return [torch.full((2 + n % 3,), n / 8) for n in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "make"),
    [
        (weighted, lambda count: [n / 4 for n in range(count)]),
        (weighted, lambda count: tuple(range(count))),
        (accumulates, ragged),
        (joins, ragged),
        (scales_in_place, lambda count: ragged(count // 2) * 2),
    ],
)
def test_any_length_is_one_native_function(function, make):
    compiled = lw.script(function)
    for count in (8, 10, 12, 14, 16, 18, 20, 5):
        args = [X, make(count)]
        assert_same(outcome(compiled, args), outcome(function, args))
    with watching() as variants:
        for count in range(22, 40):
            args = [X, make(count)]
            assert_same(outcome(compiled, args), outcome(function, args))
    whole = {variant for variant in variants if not variant.refusal}
    assert len(whole) <= 2
    assert len(lw.explain(compiled, X, make(50)).graphs) == 1


def test_items_may_turn_out_to_be_of_other_types():
    for function, usual, odd in [
        (weighted, 0.5, [1, True, X]),
        (accumulates, X, [X.double(), X[None], X.clone().requires_grad_()]),
    ]:
        compiled = lw.script(function)
        lists = [[usual] * count for count in range(7, 13)]
        for items in lists + [[usual] * 8 + [item] for item in odd]:
            assert_same(compiled(X, items), function(X, items))


def test_a_long_list_of_numbers_is_not_guarded_item_by_item():
    values = [n * 0.5 for n in range(3000)]
    compiled = lw.script(weighted)
    assert_same(compiled(X, values), weighted(X, values))
    assert not lw.explain(compiled, X, values).fallbacks
