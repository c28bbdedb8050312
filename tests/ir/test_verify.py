import pytest

import lampwork as lw
from lampwork.ir.verify import InvalidGraph, verify

TEXT = """
graph(%x : Tensor, %c : bool):
  %a : Tensor = aten::sin(%x)
  %y : Tensor = prim::If(%c)
    block0():
      %b : Tensor = aten::cos(%a)
      -> (%b)
    block1():
      -> (%a)
  return (%y)
"""


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda graph, sin, branch, cos: sin.move_before(graph.tail), "not defined at this point"),
        (lambda graph, sin, branch, cos: graph.set_outputs(cos.outputs), "not defined"),
        (lambda graph, sin, branch, cos: sin.remove(), "not defined"),
        (lambda graph, sin, branch, cos: sin.output.uses.clear(), "does not list this use"),
        (lambda graph, sin, branch, cos: setattr(cos, "inputs", sin.inputs), "does not make it"),
        (lambda graph, sin, branch, cos: branch.blocks[1].set_outputs([]), "needs two blocks"),
        (lambda graph, sin, branch, cos: setattr(cos, "block", graph), "another block"),
    ],
)
def test_damage_is_found(damage, cause):
    graph = lw.parse_ir(TEXT)
    verify(graph)
    damage(graph, *graph.walk())
    with pytest.raises(InvalidGraph, match=cause):
        verify(graph)
