"""The work of a pass, counted in calls, grows in proportion to the graph."""

import cProfile
import tracemalloc

import pytest

import lampwork as lw

HEAD = """
graph(%x : Float(4, 4, strides=[4, 1], device=cpu)):
  %one : int = prim::Constant[value=1]()
  %true : bool = prim::Constant[value=1]()
  %kept : Tensor[] = prim::ListConstruct()
  %total = aten::sin(%x)
  %v0 = aten::sin(%x)
"""
STAGE = """
  %two{n} : int = aten::add(%one, %one)
  %a{n} = aten::mul(%v{n}, %one)
  %b{n} = aten::add_(%total, %two{n})
  %c{n} = aten::detach(%x)
  %d{n} = aten::cos(%c{n})
  %e{n} = aten::cos(%c{n})
  %f{n} : Tensor[] = prim::ListConstruct(%a{n}, %d{n})
  %g{n} = aten::cat(%f{n})
  %h{n} = aten::tanh(%g{n})
  %i{n} : Tensor[] = aten::append(%kept, %h{n})
  %j{n} : int = aten::len(%kept)
  %k{n} = prim::Loop(%two{n}, %true, %d{n})
    block0(%trip : int, %p : Tensor):
      %q = aten::exp(%x)
      %r = aten::add(%p, %q)
      -> (%true, %r)
  %l{n} = prim::CallFunction[graph=@negate](%k{n})
  %v{following} = aten::type_as(%l{n}, %x)
"""
TAIL = """
  return (%v{n}, %total, %kept)
with @negate = graph(%x):
  %y = aten::neg(%x)
  return (%y)
"""


def calls_made(name, stages):
    body = "".join(STAGE.format(n=n, following=n + 1) for n in range(stages))
    graph = lw.parse_ir(HEAD + body + TAIL.format(n=stages))
    with cProfile.Profile() as profile:
        assert lw.run_pass(name, graph)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.slow
@pytest.mark.parametrize("name", lw.passes.PASSES)
def test_work_is_linear(name):
    calls_made(name, 1)  # Fills the caches.
    assert calls_made(name, 120) < 11 * calls_made(name, 12)


def test_replacing_an_operand_does_not_copy_the_others():
    operands = ", ".join(["%x"] * 20_000)
    graph = lw.parse_ir(f"graph(%x, %y):\n  %l = prim::ListConstruct({operands})\n  return (%l)")
    (node,) = graph.nodes()
    tracemalloc.start()
    node.set_input(7, graph.inputs[1])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert node.inputs[7] is graph.inputs[1] and peak < 20_000
