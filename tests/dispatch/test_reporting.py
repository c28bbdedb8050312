import io
import logging
import sys

import numpy as np
import pytest
import torch

import lampwork as lw
from lampwork.system import disk_cache, progress


@pytest.fixture
def log(caplog):
    """Gives the lines that have been logged since it was last called."""
    caplog.set_level(logging.INFO, "lampwork")

    def take():
        lines = [record.getMessage() for record in caplog.records]
        caplog.clear()
        return lines

    return take


@pytest.fixture
def forbidding():
    yield lw.forbid_compiling
    lw.forbid_compiling(False)


def scale(x, factor=2, mode="sum"):
    return (x * factor).sum() if mode == "sum" else x * factor


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout(0.0))

    def forward(self, x, y):
        return self.inner(x) + y


def test_each_compilation_is_logged_with_the_guard_that_failed(log):
    f = lw.script(scale)
    f(torch.ones(3), 2, "sum")
    (line,) = log()
    assert line.startswith("compiled scale(float32[3], 2, str) in 0.")
    assert line.endswith(" s: it is the first call")
    f(torch.ones(3), 2, "sum")
    assert not log()
    for args, cause in [
        ((torch.ones(3).double(), 2, "sum"), "x was float32 and is now float64"),
        ((torch.ones(3), 2, "all"), "mode was 'sum' and is now 'all'"),
        ((torch.ones(3), 2.5, "all"), "type(factor) was int and is now float"),
        ((torch.ones(3, 1), 2, "all"), "x.ndim was 1 and is now 2"),
        ((torch.ones(4), 2, "all"), "x.size(0) was 3 and is now 4"),
        ((torch.ones(8)[::2], 2, "all"), "x.stride(0) was 1 and is now 2"),
    ]:
        f(*args)
        assert log()[0].endswith(f" s: {cause}")


def test_a_modules_guards_are_named_as_its_attributes(log, forbidding):
    net, x = Net().requires_grad_(False), torch.ones(2, 3)
    f = lw.script(net)
    f(x, x + 1)
    assert log()[0].startswith("compiled Net.forward(float32[2, 3], float32[2, 3])")
    forbidding()
    with pytest.raises(lw.NotCompiled, match=r"y.requires_grad was False and is now True"):
        f(x, torch.ones(2, 3, requires_grad=True))
    net.inner[0].bias = torch.nn.Parameter(torch.ones(1), requires_grad=False)
    with pytest.raises(lw.NotCompiled, match=r"self.inner.*0.*\.bias.size\(0\) was 3 and is now 1"):
        f(x, x + 1)
    net.inner[0].bias = None
    with pytest.raises(lw.NotCompiled, match=r"\.bias\) was Parameter and is now NoneType"):
        f(x, x + 1)


def test_a_guard_on_sizes_is_named_even_in_code_from_the_cache(log, forbidding):
    def halves(x):
        return x.view(2, -1) if x.size(0) % 2 == 0 else x

    for verb in ("compiled", "loaded"):
        f = lw.script(halves)
        f(np.ones(4, np.float32)), f(np.ones(6, np.float32))
        assert log()[1].startswith(verb)
        forbidding()
        assert f(np.ones(10, np.float32)).shape == (2, 5)
        cause = r"`.*x.size\(0\).*2.*` no longer holds, since x.size\(0\) is 7"
        with pytest.raises(lw.NotCompiled, match=rf"halves\(float32\[7\]\) would .* {cause}"):
            f(np.ones(7, np.float32))
    assert not lw.explain(f, np.ones(7, np.float32)).fallbacks
    forbidding(False)
    assert f(np.ones(7, np.float32)).shape == (7,)


def test_a_fallback_is_logged_with_its_line_and_reason(log):
    def spectrum(x):
        return torch.linalg.eigvals(x * 2).abs()

    f = lw.script(spectrum)
    f(torch.eye(3)), f(torch.eye(3))
    line = spectrum.__code__.co_firstlineno + 1
    assert any(f"falls back at aten::linalg_eigvals ({__file__}:{line}): " in x for x in log())


@pytest.mark.posix
def test_a_cache_that_cannot_be_used_is_logged_once(log, monkeypatch, tmp_path):
    monkeypatch.setenv("LAMPWORK_CACHE_DIR", str(tmp_path))
    disk_cache.store(name := disk_cache.digest("shared"), b"code")
    next(tmp_path.glob("*/*")).chmod(0o666)
    assert disk_cache.fetch(name) is disk_cache.fetch(name) is None
    (line,) = log()
    assert f"{tmp_path} is not used: another user owns" in line
    (tmp_path / "file").touch()
    monkeypatch.setenv("LAMPWORK_CACHE_DIR", str(tmp_path / "file"))
    disk_cache.store(name, b"code")
    assert log()[0].startswith(f"the disk cache cannot be written: {tmp_path}")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_shows_itself_only_on_a_terminal(monkeypatch, is_terminal):
    def shift(x):
        return x + (17 if is_terminal else 18)

    monkeypatch.setattr(stream := io.StringIO(), "isatty", lambda: is_terminal)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    lw.script(shift)(torch.ones(2))
    shown = stream.getvalue()
    assert ("lampwork is compiling shift(float32[2])" in shown) == is_terminal
    assert shown.endswith("\r\x1b[K") if is_terminal else not shown
