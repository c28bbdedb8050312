"""torch's private names are used only in `hosts/`, and only it looks for torch among the modules.

Which folders may import torch at all is import-linter's business.
"""

import ast
from pathlib import Path

import pytest

import lampwork

ROOT = Path(lampwork.__file__).parent


def is_private(name):
    parts = name.split(".")
    # An operator's name may start with an underscore, and is looked up in a public namespace.
    is_torchs = parts[0] == "torch" and parts[1:2] != ["ops"]
    return is_torchs and any(p.startswith("_") and not p.endswith("__") for p in parts)


def is_probe(node):
    """Whether it names `sys.modules` and torch together."""
    own = [ast.unparse(child) for child in ast.iter_child_nodes(node)]
    names_modules = any(text in ("sys.modules", "sys.modules.get") for text in own)
    return names_modules and any(text.startswith("'torch") for text in own)


def trespasses(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Attribute() | ast.Name()):
                names = [ast.unparse(node)]
            case ast.Import():
                names = [alias.name for alias in node.names]
            case ast.ImportFrom():
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            case ast.Call() | ast.Subscript() | ast.Compare() if is_probe(node):
                names = ["torch._probe"]
            case _:
                names = []
        if any(map(is_private, names)):
            yield node.lineno


@pytest.mark.slow
def test_nothing_outside_hosts_trespasses():
    found = []
    for path in ROOT.rglob("*.py"):
        if ROOT / "hosts" not in path.parents and "torch" in (source := path.read_text()):
            found += [f"{path}:{line}" for line in trespasses(source)]
    assert found == []


@pytest.mark.parametrize(
    ("source", "trespass"),
    [
        ("torch._C._is_tracing()", True),
        ("torch.autograd.forward_ad._current_level", True),
        ("from torch.utils import _pytree", True),
        ("import torch._dynamo", True),
        ("'torch' in sys.modules", True),
        ("sys.modules.get('torch.export')", True),
        ("sys.modules['torch']", True),
        ("torch.__version__, torch.ops.aten._softmax, sys.modules[name]", False),
    ],
)
def test_what_counts(source, trespass):
    assert bool([*trespasses(source)]) == trespass
