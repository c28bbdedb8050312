"""TorchScript prints every argument by position, which must pick the overload that Python does."""

import pytest
import torch
from operator_cases import randn

import lampwork as lw


def factories(x):
    return (
        torch.arange(5, dtype=torch.int32),
        torch.arange(2, 5, dtype=torch.float64),
        torch.eye(3, dtype=torch.int64),
        torch.zeros([2], dtype=torch.int32),
        torch.full_like(x, 2, dtype=torch.int64),
        torch.tensor([1, x.size(0)]),
        x.new_ones([2]),
    )


def conversions(x):
    return x.to(torch.int32), x.to(x.device), x.to(x.device, x.dtype, copy=True), x.byte(), x.cpu()


def rearrangements(x):
    order = x.sort(dim=1, descending=True, stable=True)[1]
    return (
        x[1:, ::2],
        x[:, order[0]],
        x.repeat_interleave(2, 0),
        torch.constant_pad_nd(x, [1, 0]),
        x.chunk(2)[1],
    )


def totals(x):
    return (
        x.sum(dtype=torch.float64),
        x.mean(dtype=torch.float64),
        x.prod(dtype=torch.int8),
        x.sum(1),
    )


@pytest.mark.parametrize("program", [factories, conversions, rearrangements, totals])
def test_printed_graph(program):
    x = randn(3, 4).abs()
    compiled = lw.compile(lw.parse_ir(str(torch.jit.script(program).graph)))
    torch.testing.assert_close(compiled(x), program(x))
    assert not lw.explain(compiled, x).fallbacks


def test_a_dim_survives_printing():
    x, text = randn(3, 4), str(lw.script(lambda x: x.sum(1) * x.prod(1)).graph)
    torch.testing.assert_close(lw.compile(lw.parse_ir(text))(x), x.sum(1) * x.prod(1))


def test_a_dtype_in_an_archive(tmp_path):
    torch.jit.script(totals).save(str(tmp_path / "totals.pt"))
    torch.testing.assert_close(lw.load(tmp_path / "totals.pt")(randn(3, 4)), totals(randn(3, 4)))
