import pytest
import torch
from operator_cases import assert_same, cases, randn

import lampwork as lw


def over_rows(x):
    total = torch.zeros(3)
    for row in x.unbind(0):
        total = total * 0.5 + row
    return total


def over_pieces(x):
    for piece in x.split(3):
        piece -= piece.mean(0)
    return x


def chosen(x, index):
    return x.chunk(5, 1)[int(index)]


def with_a_fallback(x):
    total = torch.zeros(3)
    for row in x.split(1):
        total = torch.special.i0e(total * 0.5 + row[0]) + 1
    return total


@cases(
    (over_rows, randn(300, 3)),
    (over_pieces, randn(100, 2)),
    *[(chosen, randn(2, 14), torch.tensor(index)) for index in (1, -1)],
)
def test_same_as_eager(program, arguments):
    assert_same(program, arguments)


def test_an_index_out_of_range():
    with pytest.raises(IndexError):
        lw.script(chosen)(randn(2, 14), torch.tensor(5))


@pytest.mark.parametrize("program", [over_rows, over_pieces, with_a_fallback])
def test_code_does_not_grow_with_the_views(program):
    def kernels(count):
        compiled = lw.script(program)
        torch.testing.assert_close(compiled(randn(count, 3)), program(randn(count, 3)))
        return len(lw.explain(compiled, randn(count, 3)).kernels)

    assert kernels(61) == kernels(91)


def over_columns(x: torch.Tensor):
    total = torch.zeros(3)
    for step, column in enumerate(x.unbind(dim=-1)):
        total = total * 0.5 + column.mul_(step)
    return total


def test_a_loop_over_unbind_takes_any_length():
    compiled = lw.script(over_columns)
    for count in (0, 7, 30, 2000):
        torch.testing.assert_close(compiled(randn(3, count)), over_columns(randn(3, count)))
    assert not lw.explain(compiled, randn(3, 2000)).fallbacks
    with pytest.raises(IndexError):
        compiled(torch.ones(()))
