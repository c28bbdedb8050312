import pytest

import lampwork as lw
from lampwork.passes.specialising import refusals


def refused(text):
    return [(node.kind, why) for node, why in refusals(lw.parse_ir(text))]


def unary(declared):
    return f"""
graph(%x : {declared}):
  %y : Tensor = aten::relu(%x)
  %z : Tensor = aten::mul(%y, %y)
  return (%z)"""


@pytest.mark.parametrize("declared", ["Float(4, 3)", "Double(SS(-2), *, device=cpu)", "Long()"])
def test_known_dtype_and_rank_are_enough(declared):
    assert refused(unary(declared)) == []


@pytest.mark.parametrize(
    ("declared", "cause"),
    [("Tensor", "dtype"), ("Float(4, device=cuda:0)", "cuda:0"), ("ComplexHalf(4)", "complex32")],
)
def test_an_input_is_held_against_its_users(declared, cause):
    ((kind, why),) = refused(unary(declared))
    assert kind == "aten::relu"
    assert "%x" in why and cause in why


def test_one_refusal_does_not_hide_the_next():
    text = """
graph(%x : Float(4, 4), %flag : bool, %n : int):
  %a : Float(4, 4) = custom::first(%x)
  %b : Tensor = prim::If(%flag)
    block0():
      %c : Tensor = custom::second(%a)
      %d : Tensor = custom::third(%c)
      -> (%d)
    block1():
      -> (%a)
  %e : Tensor = prim::Loop(%n, %flag, %a)
    block0(%i : int, %f : Tensor):
      %g : Tensor = aten::tanh(%f)
      = prim::Print(%g)
      -> (%flag, %g)
  %h : Tensor = aten::relu(%b)
  return (%h, %e)"""
    kinds = [kind for kind, _ in refused(text)]
    assert kinds == ["custom::first", "custom::second", "custom::third", "prim::Print"]


def test_a_loop_whose_type_depends_on_data():
    text = """
graph(%x : Float(4), %n : int, %z : Bool()):
  %flag : bool = aten::Bool(%z)
  %zero : int = prim::Constant[value=0]()
  %b : Tensor = prim::Loop(%n, %flag, %x)
    block0(%i : int, %y : Tensor):
      %wider : Tensor = aten::unsqueeze(%y, %zero)
      -> (%flag, %wider)
  return (%b)"""
    ((kind, why),) = refused(text)
    assert kind == "prim::Loop" and "on one path" in why
