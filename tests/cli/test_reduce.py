import pytest
from typer.testing import CliRunner

import lampwork as lw
from lampwork.cli import app

TEXT = """graph(%x : Float(3, 2, strides=[1, 3]), %y : Float(2), %c : bool):
  %two : int = prim::Constant[value=2]()
  %a : Tensor = aten::mul(%x, %two)
  %b : Tensor = aten::add(%a, %y)
  %z : Tensor = prim::If(%c)
    block0():
      %s : Tensor = aten::sin(%b)
      %e : Tensor = aten::exp(%s)
      -> (%e)
    block1():
      -> (%b)
  %parts : Tensor[] = prim::ListConstruct(%z, %a)
  %joined : Tensor = aten::cat(%parts)
  return (%joined, %b)
"""


def reduce(*options):
    return CliRunner().invoke(app, ["reduce", "-", *options], input=TEXT)


def assert_only_the_sine_is_left(result):
    graph = lw.parse_ir(result.stdout)
    assert [node.kind for node in graph.walk()] == ["aten::sin"]
    assert len(graph.inputs) == 1


def test_shrinks_while_a_command_fails():
    assert_only_the_sine_is_left(reduce("--command", "! grep -q aten::sin {}"))


def test_shrinks_while_a_faulty_pass_disagrees(monkeypatch):
    def faulty(graph):
        for node in graph.walk():
            node.kind = node.kind.replace("aten::sin", "aten::cos")
        return True

    monkeypatch.setitem(lw.passes.PASSES, "faulty", faulty)
    assert_only_the_sine_is_left(reduce("--passes", "faulty"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ((), "agrees with the interpreter"),
        (("--command", "true"), "the command succeeds"),
        (("--command", "no-such-program"), "cannot run the command"),
    ],
)
def test_nothing_to_reduce(options, cause):
    result = reduce(*options)
    assert result.exit_code == 1
    assert cause in result.stderr
