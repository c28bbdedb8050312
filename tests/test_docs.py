"""Keeps the manual true."""

import os
import platform
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tutorial.py").write_text("\n".join(blocks("docs/tutorial.md", "python")))
    runpy.run_path(str(tmp_path / "tutorial.py"))
    commands = [shlex.split(line) for line in blocks("docs/tutorial.md", "sh")[0].splitlines()]
    for _, *words in (command for command in commands if "bench" not in command):
        subprocess.run([sys.executable, "-m", "lampwork.cli", *words], check=True)
    assert Path("model.h").exists()


SHOW_STAGES = """
x = torch.ones(8)
report = lw.explain(rectify, x)
print(rectify.graph, rectify.graph_for(x), report.loops, report.llvm, report.assembly)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the page shows x86 code")
def test_the_stages_in_the_architecture_are_the_real_ones(tmp_path):
    (program,) = blocks("docs/architecture.md", "python")
    (path := tmp_path / "stages.py").write_text(
        f"import torch, lampwork as lw\n{program}{SHOW_STAGES}"
    )
    settings = os.environ | {"LAMPWORK_CPU": "x86-64", "LAMPWORK_DUMP": "fuse"}
    done = subprocess.run([sys.executable, path], env=settings, capture_output=True, text=True)
    printed = " ".join(re.sub(r"# stages\.py\S*", "", done.stdout + done.stderr).split())
    stages = blocks("docs/architecture.md", "text")
    assert len(stages) == 6
    for stage in stages:
        assert " ".join(stage.split()) in printed


def test_the_api_reference_is_current():
    sections = runpy.run_path(str(ROOT / "tools/api_reference.py"))["sections"]
    assert (ROOT / "docs/api.md").read_text() == "\n".join(sections()), "run `make docs`"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_lead_somewhere(page):
    text = page.read_text()
    for file, anchor in re.findall(
        r"\]\(([\w./-]*)(?:#([\w-]+))?\)", re.sub(r"(?s)```.*?```|`.*?`", "", text)
    ):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
    for path in re.findall(r"`(\w+/[\w/]*\.py)`", text):
        assert (ROOT / path).exists() or (ROOT / "src/lampwork" / path).exists(), path


def test_the_custom_operator_runs(tmp_path):
    (path := tmp_path / "custom.py").write_text(
        "\n".join(blocks("docs/custom-operators.md", "python"))
    )
    runpy.run_path(str(path))
