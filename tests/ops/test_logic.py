import torch
from operator_cases import (
    INTEGERS,
    assert_same,
    cases,
    pairs,
)


@cases(
    *[
        (
            lambda a, b: (a & b, a | b, a ^ b, ~a, a << b, a >> b),
            *pairs([-5, 0, 1, 7, 8, 40, 64], t),
        )
        for t in INTEGERS
    ],
    (lambda a, b: (a & b, a | True, a ^ ~b), *pairs([0, 1], torch.bool)),
    (lambda a, b: (a.logical_and(b), a.logical_or(b), a.logical_xor(b), a.logical_not()), *pairs()),
)
def test_values(program, arguments):
    assert_same(program, arguments)
