import numpy as np
import pytest
import torch

import lampwork as lw

TEXT = """
graph(%x : Float(2, SS(-2), strides=[*, 1], device=cpu), %y : Float(SS(-2)), %scale : float):
  %sum : Long(1000, strides=[7]) = aten::add(%x, %y)
  %z : Bool() = aten::mul(%sum, %scale)
  return (%z)
"""


@pytest.mark.parametrize("size", [0, 1, 5, 40])
def test_symbols_take_any_size_and_inner_types_are_not_believed(size):
    x, y = torch.randn(2, size), torch.randn(size)
    torch.testing.assert_close(lw.compile(lw.parse_ir(TEXT))(x, y, 2), (x + y) * 2.0)


def test_numpy_in_gives_numpy_out():
    result = lw.compile(lw.parse_ir(TEXT))(np.ones((2, 3), "f"), np.ones(3, "f"), 0.5)
    np.testing.assert_array_equal(result, np.ones((2, 3), "f"), strict=True)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((torch.ones(2, 3).double(), torch.ones(3), 1.0), "argument 0 .* got Double"),
        ((torch.ones(3, 3), torch.ones(3), 1.0), r"argument 0 .* got Float\(3, 3"),
        ((torch.ones(3, 2).t(), torch.ones(3), 1.0), r"got Float\(2, 3, strides=\[1, 2\]"),
        ((torch.ones(2, 3, device="meta"), torch.ones(3), 1.0), "device=meta"),
        ((torch.ones(2, 3), torch.ones(1), 1.0), r"argument 1 .* SS\(-2\) is 3"),
        ((torch.ones(2, 3), torch.ones(3), "1"), "argument 2 .* got str"),
        ((torch.ones(2, 3),), "takes 3 arguments"),
    ],
)
def test_input_types_are_guards(args, cause):
    with pytest.raises(TypeError, match=cause):
        lw.compile(lw.parse_ir(TEXT))(*args)


def test_edits_are_followed():
    graph = lw.parse_ir(TEXT)
    compiled, x, y = lw.compile(graph), torch.ones(2, 3), torch.ones(3)
    assert compiled(x, y, 3.0).sum() == 36
    lw.passes.trim_graph(graph, 1)
    assert compiled(x, y, 3.0).sum() == 12


def test_an_error_points_into_the_text():
    graph = lw.parse_ir("graph(%x):\n  %y = aten::no_such_thing(%x)\n  return (%y)")
    with pytest.raises(lw.CompileError, match=r"(?s)no_such_thing.*<ir>:2"):
        lw.compile(graph)(torch.ones(1))


def test_the_text_of_a_trace_runs_with_its_guards():
    def halve(x):
        return x / 2 if x.sum() > 0 else x

    x = torch.ones(3)
    graph = lw.parse_ir(repr(lw.trace(halve, x).graph))
    assert lw.passes.remove_unused_self_argument(graph)
    torch.testing.assert_close(lw.compile(graph)(x), halve(x))
    with pytest.raises(lw.GuardFailed):
        lw.compile(graph)(-x)
