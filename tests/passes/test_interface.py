import pytest
import torch
from torch import nn

import lampwork as lw
from lampwork.ir.types import TENSOR
from lampwork.ir.verify import verify
from lampwork.testing import FileCheck


class Stateless(nn.Module):
    def forward(self, x, y):
        return x * x + y


def test_a_method_is_made_ready_to_compile():
    graph, x, y = lw.script(Stateless()).graph, torch.randn(4, 6), torch.randn(6)
    with pytest.raises(lw.CompileError, match="3 inputs, but got 2"):
        lw.passes.annotate_input_shapes(graph, [x, y])
    assert lw.passes.remove_unused_self_argument(graph)
    assert not lw.passes.remove_unused_self_argument(graph)
    assert lw.passes.annotate_input_shapes(graph, [x, None])
    assert graph.inputs[1].type == TENSOR
    assert lw.passes.annotate_input_shapes(graph, [None, y])
    assert lw.passes.is_graph_compilable(graph)
    torch.testing.assert_close(lw.compile(graph)(x, y), x * x + y)

    assert lw.passes.make_shapes_symbolic(graph, [6, 9]) == [-2, -3]
    FileCheck().check("Float(4, SS(-2), strides=[*, 1]").check_count("Float(4, SS(-2)", 2).run(
        graph
    )
    assert lw.passes.make_shapes_symbolic(graph, [4]) == [-3]
    compiled = lw.compile(graph)
    for shape in [(4, 6), (7, 3), (1, 50)]:
        x, y = torch.randn(shape), torch.randn(shape[1])
        torch.testing.assert_close(compiled(x, y), x * x + y)


def test_a_self_in_use_stays():
    graph = lw.script(nn.Linear(2, 2)).graph
    assert not lw.passes.remove_unused_self_argument(graph)
    assert len(graph.inputs) == 2


def test_outputs():
    graph = lw.parse_ir("""
    graph(%x, %y, %i : int):
      %both : Tensor[] = prim::ListConstruct(%x, %y)
      return (%both, %i)""")
    with pytest.raises(IndexError, match="no output 2"):
        lw.passes.remove_graph_output(graph, 2)
    assert lw.passes.remove_graph_output(graph, 1)
    assert lw.passes.replace_list_output_with_tuple(graph)
    assert not lw.passes.replace_list_output_with_tuple(graph)
    FileCheck().check_not("ListConstruct").check("prim::TupleConstruct(%x, %y)").run(graph)
    x, y = torch.zeros(1), torch.ones(1)
    assert lw.compile(graph)(x, y, 0) == (x, y)


def test_outputs_of_scripted_functions():
    @lw.script
    def several(n: int):
        return n, n + 1, n + 2

    @lw.script
    def grown(n: int):
        items = [0]
        for i in range(n):
            items.append(i)
        return items

    lw.passes.remove_graph_output(several.graph, 1)
    lw.passes.replace_list_output_with_tuple(grown.graph)
    assert (several(1), grown(2)) == ((1, 3), (0, 0, 1))


def test_trimming_stays_valid_to_the_end():
    @lw.script
    def function(x, y):
        z = torch.cat([x.sin(), y * 2])
        if z.sum() > 0:
            z = z + 1
        return z.relu(), x

    graph = function.graph
    text, sizes = str(graph), [len(graph.nodes())]
    assert not lw.passes.trim_graph(graph, 0)
    assert str(graph) == text
    while lw.passes.trim_graph(graph, 1):
        verify(graph)
        assert function(torch.ones(2), torch.ones(3)) is not None
        sizes.append(len(graph.nodes()))
        assert 0 < sizes[-2] - sizes[-1] <= 3
    assert sizes[-1] == 0


def test_what_is_not_compilable_is_named_with_its_line():
    @lw.script
    def function(x):
        return torch.special.airy_ai(x * 2) + 1

    lw.passes.annotate_input_shapes(function.graph, [torch.ones(3, 3)])
    verdict = lw.passes.is_graph_compilable(function.graph)
    assert not verdict
    (reason,) = verdict.reasons
    FileCheck().check("test_interface.py:").check("special_airy_ai").check("x * 2").run(reason)
