import pytest
from typer.testing import CliRunner

import lampwork as lw
from lampwork.cli import app

TEXT = """graph(%x : Tensor):
  %dead : Tensor = aten::sin(%x)
  %y : Tensor = aten::exp(%x)
  %z : Tensor = aten::neg_(%y)
  return (%z)
"""


def test_passes_run_in_order(tmp_path):
    result = CliRunner().invoke(app, ["opt", "-", "--passes", "remove_mutation,dce"], input=TEXT)
    assert [node.kind for node in lw.parse_ir(result.stdout).walk()] == ["aten::exp", "aten::neg"]
    CliRunner().invoke(app, ["opt", "-", "-o", str(tmp_path / "out.ir")], input=TEXT)
    assert (tmp_path / "out.ir").read_text() == TEXT


@pytest.mark.parametrize(
    ("content", "passes", "cause"),
    [
        (TEXT.encode(), "peep", "no pass called 'peep'"),
        (TEXT.replace("(%y)", "(%w)").encode(), "dce", "line 4, column 28"),
        (b"PK\x03\x04\xff", "dce", "is not IR text"),
        (None, "dce", "No such file"),
    ],
)
def test_mistakes_get_a_message(tmp_path, content, passes, cause):
    if content:
        (tmp_path / "graph.ir").write_bytes(content)
    result = CliRunner().invoke(app, ["opt", str(tmp_path / "graph.ir"), "--passes", passes])
    assert isinstance(result.exception, SystemExit)
    assert result.exit_code == 1
    assert cause in result.stderr


LOOPS = """program
argument x: float32[64]
define t: float32[64] for (i < 64) { exp(x[i]) }
define y: float32[64] for (i < 64) { t[i] + 1.0 }
exit 0 (tensor(&y[0], 1, [64]))
"""


def on_loops(text, *options):
    return CliRunner().invoke(app, ["opt", "-", "--target", "x86-64-v3", *options], input=text)


def test_a_loop_program_is_lowered_at_once_or_in_steps():
    fused = on_loops(LOOPS, "-p", "fuse").stdout
    assert "y[i] = exp(x[i]) + 1.0" in fused and "schedule" not in fused
    lowered = on_loops(LOOPS, "-p", "lower", "--times")
    assert "lanes (i: 32)" in lowered.stdout and "ms  schedule" in lowered.stderr
    assert on_loops(fused, "-p", "lower").stdout == lowered.stdout


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (LOOPS, ["-p", "dce"], "no loop pass called 'dce'"),
        (LOOPS, ["-p", "schedule"], "schedule takes kernels with no schedule"),
        (LOOPS, ["-p", "lower,fuse"], "fuse takes definitions"),
        (LOOPS, ["--target", "z80"], "unknown target"),
        (LOOPS.replace("t[i]", "u[i]"), [], "line 4, column 38"),
    ],
)
def test_mistakes_with_a_loop_program_get_a_message(text, options, cause):
    result = on_loops(text, *options)
    assert isinstance(result.exception, SystemExit)
    assert cause in result.stderr
