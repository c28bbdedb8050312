import importlib

import pytest
import torch

import lampwork as lw


def test_a_file_edited_since_its_import_is_refused_until_it_is_reloaded(tmp_path, monkeypatch):
    file = tmp_path / "edited_model.py"
    file.write_text("def f(x):\n    return x + 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("edited_model")
    assert lw.script(module.f)(torch.ones(())) == 2
    file.write_text("def f(x):\n    return x - 10\n")
    with pytest.raises(lw.CompileError, match="has changed since it was imported"):
        lw.script(module.f)
    assert lw.script(importlib.reload(module).f)(torch.ones(())) == -9
