"""`lw.explain`, its page, and `lampwork explain`."""

import copy
import inspect
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import lampwork as lw
from lampwork.cli import app

GRAPH = """
graph(%x : Float(4, 8)):
  %y = aten::sin(%x)
  %z = aten::add_(%x, %y)
  return (%z)
"""


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, line in enumerate(lines) if text in line)


def chain(x):
    y = x.sin() + 1
    z = y * y
    return z.sort().values.cos()


def noisy(x):
    y = x.exp()
    print("</div><script>alert(1)</script> (%y)")
    return y * torch.rand(4)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.register_buffer("total", torch.zeros(8))
        self.register_buffer("last", torch.zeros(8))
        self.requires_grad_(False).eval()

    def forward(self, x):
        x.mul_(2)
        self.total.add_(x.sum(0))
        self.last = self.last + 1
        return self.norm(self.layer(x)) + self.total + self.last


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    module = Counter()
    torch.jit.save(torch.jit.script(module), "counter.pt")
    return module


def test_kernels_have_their_lines_reasons_and_times():
    report = lw.explain(lw.script(chain), torch.rand(4096))
    first, last = report.kernels[0], report.kernels[-1]
    assert {s.line for s in first.sources} >= {line_of(chain, "sin"), line_of(chain, "y * y")}
    assert [s.line for s in last.sources] == [line_of(chain, "return")]
    assert "result" in last.unfused and "result" not in first.unfused
    assert all(kernel.seconds > 0 and kernel.unfused for kernel in report.kernels)
    assert report.fallbacks == [] and report.temporary_bytes >= 4 * 4096
    assert f"test_explanation.py:{line_of(chain, 'sin')}: y = x.sin() + 1" in str(report)


def test_a_fused_chain_is_one_kernel_and_shows_its_code():
    report = lw.explain(lw.script(lambda x, scale: x.sin() * scale), torch.rand(64), scale=2.0)
    assert (len(report.kernels), report.temporary_bytes) == (1, 0)
    assert "sin" in report.loops and "define " in report.llvm and "ret" in report.assembly


def test_fallbacks_have_their_lines_and_run_once(capsys):
    state = torch.get_rng_state()
    report = lw.explain(lw.script(noisy), torch.ones(4))
    assert torch.equal(torch.get_rng_state(), state)
    assert capsys.readouterr().out.count("alert") == 1
    fallback = report.fallbacks[0]
    assert (fallback.operator, fallback.source.line) == ("prim::Print", line_of(noisy, "print"))
    assert fallback.reason in str(report) and "print(" in str(report)


def test_a_fallback_inside_torch_has_the_users_line():
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.pool = nn.FractionalMaxPool2d(1, output_size=2)

        def forward(self, x):
            y = self.pool(x.sin())
            return self.pool(y)

    report = lw.explain(lw.script(Pooling()), torch.ones(1, 8, 8))
    texts = [fallback.source.text.strip() for fallback in report.fallbacks]
    assert texts == ["y = self.pool(x.sin())", "return self.pool(y)"]
    assert "functional.py" not in report.html()


@pytest.mark.slow
@pytest.mark.parametrize("convert", [torch.clone, lambda x: x.numpy().copy()])
@pytest.mark.parametrize("way", ["script", "load", "freeze", "trace"])
def test_state_and_arguments_are_left_as_they_were(archive, way, convert):
    eager, x = copy.deepcopy(archive), torch.rand(4, 8)
    compiled = {
        "script": lambda: lw.script(archive),
        "load": lambda: lw.load("counter.pt"),
        "freeze": lambda: lw.freeze(lw.script(archive)),
        "trace": lambda: lw.trace(archive, x.clone()),
    }[way]()
    for _ in range(2):
        given = convert(x)
        report = lw.explain(compiled, given)
        assert report.kernels and not report.fallbacks
        assert np.array_equal(given, x)
        torch.testing.assert_close(torch.as_tensor(compiled(given)), eager(x.clone()))
    texts = {source.text for kernel in report.kernels for source in kernel.sources}
    assert any("layer" in text for text in texts), "not the lines inside torch.nn"


def test_a_compiled_graph():
    x = torch.ones(4, 8)
    report = lw.explain(lw.compile(lw.parse_ir(GRAPH)), x)
    assert {source.line for kernel in report.kernels for source in kernel.sources} == {3, 4}
    assert x.eq(1).all() and x._version == 0


def test_an_error_leaves_the_arguments_too():
    @lw.script
    def fail(x, items):
        items.append(x.add_(1))
        raise ValueError("no")

    x, items = torch.zeros(2), []
    with pytest.raises(ValueError, match="no"):
        lw.explain(fail, x, items)
    assert not x.any() and not items


def test_plain_functions_are_refused():
    with pytest.raises(TypeError, match="script, trace"):
        lw.explain(chain, torch.ones(1))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_keeps_text_as_text():
    page = Page(lw.explain(lw.script(noisy), torch.ones(4)).html("<img src=x>"))
    assert page.tags.count("script") == 1 and page.tags.count("section") == 3
    assert not page.attributes & {"src", "href"}
    for text in ("<img src=x>", '"</div><script>alert(1)</script> (%y)"', "Kernel 1"):
        assert text in page.text
    assert "%y : Float(4) = aten::exp(%" in page.text


def test_the_command_needs_no_torch(archive):
    Path("torch.py").write_text("raise SystemExit('torch was imported')")
    words = ["explain", "counter.pt", "float32[4,8]", "--html", "page.html"]
    command = [sys.executable, "-m", "lampwork.cli", *words]
    shown = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "0 fallbacks" in shown and "Fusion stops here" in shown and "__torch__/" not in shown
    assert "Kernel 1" in Page(Path("page.html").read_text()).text


def test_the_command_shows_each_stage_of_a_graph(tmp_path):
    (file := tmp_path / "graph.ir").write_text(GRAPH)
    words = ["explain", str(file), "--graph", "--loops", "--llvm", "--assembly"]
    checks = lw.testing.FileCheck().check("Kernel 1").check("graph(%x").check("kernel (")
    checks.check("define ").check("ret").run(CliRunner().invoke(app, words).output)
    refused = CliRunner().invoke(app, ["explain", str(file), "1"])
    assert refused.exit_code == 1 and "takes no arguments" in refused.output


def test_a_change_of_shape_is_undone_and_a_sparse_argument_is_taken():
    x, sparse = torch.arange(6.0).view(2, 3), torch.eye(3).to_sparse_csr()
    lw.explain(lw.script(lambda s, x: torch.sparse.mm(s, x.t_().add_(1))), sparse, x)
    torch.testing.assert_close(x, torch.arange(6.0).view(2, 3))


def test_it_reports_a_fallback_that_began_when_a_count_varied():
    def slope(x, steps: int):
        h = x
        for _ in range(steps):
            h = h.sin()
        return torch.autograd.grad([h.sum()], [x], create_graph=True)[0]

    compiled, x = lw.script(slope), torch.ones(3, requires_grad=True)
    for steps in (2, 3):
        is_native = "Lampwork" in compiled(x, steps).grad_fn.name()
        assert bool(lw.explain(compiled, x, steps).fallbacks) != is_native
