"""Runs the cases in `files/*.ir`, and the examples in docs/passes.md.

A case starts at `# CASE: what it shows`. The file's `# RUN:` line names the passes. A case has
`# CHECK` lines or says `# UNCHANGED`, and unless it says `# NOT-RUN` it must behave as before.
"""

import re
import runpy
from pathlib import Path

import pytest
import torch
from graph_checks import assert_same_behaviour, interpreted

import lampwork as lw
from lampwork.cli.reducer import example_arguments
from lampwork.hosts.torch.values import to_operand
from lampwork.testing import FileCheck

FILES = sorted((Path(__file__).parent / "files").glob("*.ir"))
DOCUMENT = (Path(__file__).parents[2] / "docs" / "passes.md").read_text()
EXAMPLES = re.findall(r"```llvm\n# RUN: (\S+)\n(.*?)```\s+```llvm\n(.*?)```", DOCUMENT, re.DOTALL)


def cases():
    for file in FILES:
        header, *parts = file.read_text().split("# CASE: ")
        names = re.search(r"# RUN: (\S+)", header)[1].split(",")
        for part in parts:
            title, text = part.split("\n", 1)
            yield pytest.param(names, text, id=f"{file.stem}: {title}")


def arguments(graph, variant):
    args = to_operand(example_arguments(graph))
    if variant == "zeros":
        return [arg if isinstance(arg, torch.Tensor) else type(arg)() for arg in args]
    first_of_type = {}
    for position, value in enumerate(graph.inputs if variant == "aliased" else ()):
        args[position] = first_of_type.setdefault(value.type, args[position])
    return args


def assert_behaves_as(original, graph):
    for variant in ("plain", "zeros", "aliased"):
        assert_same_behaviour(
            interpreted(original), interpreted(graph), lambda v=variant: arguments(original, v)
        )


@pytest.mark.parametrize(("names", "text"), list(cases()))
def test_case(names, text):
    original, graph = lw.parse_ir(text), lw.parse_ir(text)
    changes = [lw.run_pass(name, graph) for name in names]
    if "# UNCHANGED" in text:
        assert str(graph) == str(original)
        assert not any(changes)
    else:
        FileCheck().run(text, graph)
        assert any(changes)
        if "# NOT-RUN" not in text:
            assert_behaves_as(original, graph)


def test_every_pass_has_a_file_and_an_example():
    assert {file.stem for file in FILES} == set(lw.passes.PASSES)
    assert {name for name, _, _ in EXAMPLES} == set(lw.passes.PASSES)


@pytest.mark.parametrize(("name", "before", "after"), EXAMPLES, ids=[e[0] for e in EXAMPLES])
def test_documented_example(name, before, after):
    graph = lw.parse_ir(before)
    assert lw.run_pass(name, graph)
    assert str(graph) == after
    assert_behaves_as(lw.parse_ir(before), graph)


def test_documented_python_runs(tmp_path, capsys):
    path = tmp_path / "documented.py"
    path.write_text("\n".join(re.findall(r"```python\n(.*?)```", DOCUMENT, re.DOTALL)))
    scope = runpy.run_path(str(path))
    assert "aten::sigmoid" in str(scope["logistic"].graph)
    assert "aten::" in capsys.readouterr().out
