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
