"""A variant from the disk cache is used only where compiling would have given the same."""

import enum
import io
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytest
import torch
from compiled_calls import assert_same, define, outcome
from torch import nn

import lampwork as lw
from lampwork.compiler import variants as building
from lampwork.runtime.cache import variants
from lampwork.system import source_stamp

X = torch.arange(-3.0, 3.0).view(2, 3)


@pytest.fixture(autouse=True)
def builds(tmp_path, monkeypatch):
    """Grows by one whenever the specialiser runs."""
    monkeypatch.setenv("LAMPWORK_CACHE_DIR", str(tmp_path / "cache"))
    build, seen = building.build_variant, []
    monkeypatch.setattr(building, "build_variant", lambda *args: seen.append(1) or build(*args))
    with torch.no_grad():
        yield seen


def check(builds, programs, *args, compile=lw.script, is_stored=True):
    """Each program gives eager's answer when it is new, and again from the cache."""
    for is_warm in (False, True):
        builds.clear()
        for make in programs:
            assert_same(outcome(compile(make()), args), outcome(make(), args))
        assert bool(builds) != (is_warm and is_stored)


def variations(text, *choices):
    """Edits of one file: in files of other names they would have other keys in any case."""
    text = f"import enum, typing, dataclasses\n{text}"
    return [lambda c=choice: define([text.replace("?", c)], "<edited>") for choice in choices]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "choices"),
    [
        ("def g(x): return x ? 2\ndef f(x): return g(x) + 1", "+-"),
        ("def h(x): return x.?()\ndef g(x): return h(x)\ndef f(x): return g(x)", ["sin", "cos"]),
        ("K = ?\ndef f(x): return x * K, K", ["1", "2", "1.0", "True", "0.0", "-0.0"]),
        ("K = [?]\ndef f(x): return x * K[-1], len(K)", ["1", "2", "1, 2"]),
        ("K = torch.tensor(?)\ndef f(x): return x * K", ["1.", "2.", "[1., 2, 3]", "2"]),
        ("def m(k):\n def f(x): return x + k\n return f\nf = m(?)", "12"),
        ("def g(x, k=?): return x * k\ndef f(x): return g(x)", "23"),
        ("def f(x): return x.to(torch.?), torch.?", ["int64", "float64"]),
        ("class C:\n k = ?\nc = C()\ndef f(x): return x * c.k", "23"),
        ("class C:\n def g(s, x): return x ? 2\nc = C()\ndef f(x): return c.g(x)", "+*"),
        ("class A: pass\nclass B(?): pass\nb = B()\ndef f(x): return isinstance(b, A)", ["A", ""]),
        ("class E(enum.Enum):\n A = ?\ndef f(x): return x * E.A.value, E.A.name", "23"),
        ("class E(enum.IntEnum):\n A = ?\ndef f(x): return E.A + 1", "23"),
        (
            "class E(enum.IntEnum):\n A = 1\n __str__ = enum.Enum.?\ndef f(x): return str(E.A)",
            ["__str__", "__repr__"],
        ),
        (
            "class E(enum.IntFlag, boundary=enum.?):\n A = 1\n C = 4\ndef f(x): return int(~E.A)",
            ["KEEP", "CONFORM"],
        ),
        (
            "P = typing.NamedTuple('P', [(n, int) for n in '?'])\ndef f(x): return P(1, x).a",
            ["ab", "ba"],
        ),
        ("@dataclasses.dataclass\nclass D:\n k: int = ?\ndef f(x): return x * D().k", "23"),
        ("def f(x):\n k = x + ?\n return [(lambda y: y * k)(r) for r in x]", "23"),
        ("def f(x):\n if x.sum() < 0: raise ?(f'{x.size(0)}')\n return x", ["KeyError", "OSError"]),
        ("def f(x): return x.?(0).values, x.add_(1)[0], x.shape", ["max", "min"]),
    ],
)
def test_whatever_was_consulted_is_in_the_key(builds, text, choices):
    check(builds, variations(text, *choices), X)


class Loud(enum.Enum):
    A = 1

    def __str__(self):
        return os.environ["SHOUT"]


def test_what_cannot_be_keyed_is_not_stored(builds, monkeypatch):
    for word in "ab":
        monkeypatch.setenv("SHOUT", word)
        assert lw.script(lambda x: str(Loud.A))(X) == word
    check(builds, [lambda: lambda x: isinstance(x.shape, Sequence)], X, is_stored=False)


def test_a_records_own_code_is_known_whatever_its_module_is_called(builds):
    text = "__name__ = 'namedtuple_types'\nclass P(typing.NamedTuple):\n a: int\n"
    text += " def __repr__(s): return '?'\np = P(1)\ndef f(x): return str(p)"
    check(builds, variations(text, *"ab"), X, is_stored=False)


class Pair(NamedTuple):
    first: torch.Tensor
    names: list


def test_results_are_this_programs_own_objects(builds):
    def program(x, names):
        return Pair(x + 1, names), x.max(0)

    for _ in range(2):
        builds.clear()
        pair, largest = lw.script(program)(X, names := ["a"])
        assert (type(pair), type(largest)) == (Pair, torch.return_types.max)
        assert pair.names is names
    assert not builds


def test_an_error_names_the_line_where_the_code_now_is():
    for blanks in (0, 2, 0):
        with pytest.raises(IndexError) as raised:
            lw.script(define([*[""] * blanks, "def f(x): return x[x.long() + 5]"], "<moved>"))(X)
        assert f":{blanks + 1}, in f" in "".join(
            [str(raised.value), *getattr(raised.value, "__notes__", ())]
        )


def test_guards_are_written_for_a_restored_variant(builds):
    def program(x, y, k):
        return x.add_(y) * k

    base = torch.arange(12.0)
    for _ in range(2):
        builds.clear()
        compiled = lw.script(program)
        for args in [(X, X + 1, 2), (X, X + 1, 3), (X.T, X.T + 1, 4), (base, base, 5)]:
            assert_same(outcome(compiled, args), outcome(program, args))
    assert not builds
    array = np.ones(3)
    compiled(array, np.ones(3), 2)
    array.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        lw.script(program)(array, np.ones(3), 2)


def test_a_tensor_that_requires_grad_gets_its_history():
    for requires_grad in (False, True, False, True):
        with torch.enable_grad():
            result = lw.script(lambda x: x * 2)(X.clone().requires_grad_(requires_grad))
        assert result.requires_grad is requires_grad


def test_the_default_dtype_is_in_the_key(request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    for dtype in (torch.float32, torch.float64):
        torch.set_default_dtype(dtype)
        assert lw.script(lambda x: x / 2)(X.long()).dtype is dtype


class Counter(nn.Module):
    def __init__(self, seed, width=8, activation=nn.ReLU, is_tied=False):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(3, width), activation(), nn.Linear(width, width))
        self.last = self.layers[2] if is_tied else nn.Linear(width, width)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.last(self.layers(x)) + self.total.add_(1)


def through_file(module):
    lw.save(lw.script(module), stream := io.BytesIO())
    return lw.load(io.BytesIO(stream.getvalue()))


@pytest.mark.slow
@pytest.mark.parametrize("compile", [lw.script, lw.freeze, through_file])
def test_other_weights_share_code_and_other_structures_do_not(builds, compile):
    forms = [{}, {"width": 16}, {"activation": nn.Tanh}, {"is_tied": True}]
    check(builds, [lambda form=form: Counter(0, **form) for form in forms], X, compile=compile)
    compiled, eager = compile(Counter(1)), Counter(1)
    for _ in range(2):
        assert_same(compiled(X), eager(X))
    assert not builds
    for twin in (compiled, eager):
        twin.last.weight.mul_(2)
    assert_same(compiled(X), eager(X))


def test_an_edited_graph_is_another_program():
    for kind in ("aten::add", "aten::sub"):
        compiled = lw.script(lambda x: x + 1)
        (node,) = (node for node in compiled.graph.nodes() if node.kind == "aten::add")
        node.kind = kind
        assert_same(compiled(X), X + (1 if kind == "aten::add" else -1))


def test_other_source_another_processor_and_damage_each_cost_a_compile(
    builds, monkeypatch, tmp_path
):
    def damage():
        for path in tmp_path.glob("cache/*/*"):
            path.write_bytes(path.read_bytes()[:-9])

    def upgrade():
        monkeypatch.setattr(source_stamp, "STAMP", stamp := source_stamp.STAMP[1:])
        monkeypatch.setattr(source_stamp, "_stamp", lambda: stamp)

    def move():
        monkeypatch.setattr(variants, "toolchain", lambda: "another")

    def stop_verifying():
        monkeypatch.delenv("LAMPWORK_VERIFY")

    for change in (damage, damage, upgrade, move, stop_verifying):
        change()
        check(builds, [lambda: lambda x: x + 1], X)


def test_nothing_is_stored_once_the_source_has_changed_under_the_process(builds, monkeypatch):
    monkeypatch.setattr(source_stamp, "STAMP", source_stamp.STAMP[1:])
    check(builds, [lambda: lambda x: x + 1], X, is_stored=False)


def test_a_size_that_is_pinned_is_pinned_again(builds):
    for _ in range(2):
        builds.clear()
        compiled = lw.script(lambda x: x @ torch.ones(3, 2))
        for shape in [(2, 4), (5, 3), (7, 3)]:
            outcome(compiled, [torch.ones(shape)])
        assert_same(compiled(X), X @ torch.ones(3, 2))
    assert not builds


LOADED = """
import sys, numpy, lampwork
print(lampwork.load(sys.argv[1])(numpy.ones((2, 3), numpy.float32)).sum())
print([name for name in sys.modules if name.startswith(tuple(sys.argv[2:]))])
"""
SCRIPTED = """
import sys, torch, lampwork
print(lampwork.script(torch.nn.Softsign())(torch.ones(3)).sum())
print([name for name in sys.modules if name.startswith(tuple(sys.argv[2:]))])
"""
COMPILER = (
    "lampwork.passes",
    "lampwork.loops",
    "lampwork.ops.families",
    "lampwork.ir.loops.program",
)


@pytest.mark.slow
@pytest.mark.parametrize("program", [LOADED, SCRIPTED], ids=["loaded", "scripted"])
def test_a_warm_start_does_not_import_the_compiler(program, tmp_path):
    lw.save(lw.script(Counter(0)), path := tmp_path / "model.lamp")
    command = [sys.executable, "-c", program, path, *COMPILER]
    cold, warm = (subprocess.check_output(command, text=True).splitlines() for _ in range(2))
    assert "lampwork.loops" in cold[1]
    assert warm == [cold[0], "[]"]
