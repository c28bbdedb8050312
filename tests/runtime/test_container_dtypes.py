"""Dtypes and devices in the user's containers, both in native code and in the interpreter."""

import copy
import io
from collections import Counter, OrderedDict, UserDict, deque
from contextlib import nullcontext

import pytest
import torch
from compiled_calls import OnTorch

import lampwork as lw

X = torch.ones(2)
FLOATS = frozenset({torch.float32})
TABLES = {
    "limits": {torch.float32: 1, torch.float16: 2},
    "pairs": {("cpu", torch.float32): 3},
    "devices": {torch.device("cpu"): 4},
    "kinds": [torch.int64, torch.float32],
    "rows": [(torch.float32, 1)],
    "sets": ({torch.float32}, frozenset({torch.float32}), deque([torch.float32])),
    "others": (Counter({torch.float32: 0}), UserDict({torch.float32: 1})),
}


@torch.jit.ignore
def in_python(table):
    return torch.float32 in table, {torch.float32: 5}


def look_up(x, tables):
    limits, pairs = tables["limits"], tables["pairs"]
    by_type = limits[x.dtype], limits.get(x.dtype, 0), x.dtype in limits, x.long().dtype in limits
    return by_type, pairs.get((x.device.type, x.dtype)), tables["devices"].get(x.device)


def search(x, tables):
    kinds, rows = tables["kinds"], tables["rows"]
    found = kinds.index(x.dtype), kinds.count(x.dtype), (x.dtype, 1) in rows
    return found, kinds == [torch.int64, x.dtype], rows[0] != (x.dtype, 1)


def go_through(x, tables):
    return [key is x.dtype for key in tables["limits"]], [a is x.dtype for a, _ in tables["rows"]]


def change(x, tables):
    tables["limits"][x.dtype] = 9
    tables["limits"].setdefault(x.long().dtype, x.device)
    tables["pairs"].pop((x.device.type, x.dtype))
    tables["kinds"].remove(x.dtype)
    tables["kinds"].append(x.double().dtype)
    tables["new"] = [x.dtype], {x.dtype: (x.dtype,)}


def other_containers(x, tables):
    counter, custom = tables["others"]
    custom[x.dtype] = 5
    tables["sets"][2][0] = x.long().dtype
    tables["limits"].update(kind=x.dtype)
    pair = x.dtype, x.long().dtype
    tables["kinds"] = list(pair)
    tables["kinds"].remove(x.dtype)
    tables["limits"][6] = "a number"
    return [x.dtype in kinds for kinds in tables["sets"]], x.dtype in FLOATS, counter == Counter()


def describe(x, tables):
    texts = str(x.layout), f"{torch.channels_last}", repr(x.device)
    return texts, isinstance(x.layout, torch.layout), x.dtype.is_signed, x.dtype.to_complex()


def pass_on(x, tables):
    holds, made = in_python({x.dtype: 1})
    return holds, made[x.dtype], {(1, x.dtype): x.dtype}


@pytest.mark.parametrize("mode", [nullcontext, OnTorch])
@pytest.mark.parametrize(
    "function", [look_up, search, go_through, change, other_containers, describe, pass_on]
)
def test_as_eager(function, mode):
    for _ in range(2):  # The second is read from the disk cache.
        ours, theirs = copy.deepcopy(TABLES), copy.deepcopy(TABLES)
        with mode():
            assert lw.script(function)(X, ours) == function(X, theirs)
        assert ours == theirs


def test_ordered_dicts_differ_by_their_order():
    assert lw.script(lambda a, b: a != b)(OrderedDict(p=1, q=2), OrderedDict(q=2, p=1))


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scales = {torch.float32: 2.0, torch.float64: 3.0}

    def forward(self, x):
        return x * self.scales[x.dtype]


@pytest.mark.parametrize("make", [lw.script, lw.freeze, lambda module: lw.trace(module, (X,))])
def test_a_table_by_dtype_is_native_and_can_be_saved(make):
    compiled, file = make(Scaled()), io.BytesIO()
    assert [compiled(x)[0] for x in (X, X.double())] == [2, 3]
    assert not lw.explain(compiled, X).fallbacks
    lw.save(compiled, file)
    assert lw.load(io.BytesIO(file.getvalue()))(X.double())[0] == 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_archive_spells_a_dtype_as_its_number():
    def f(x):
        given, made = {torch.float32: 1}, {x.dtype: 2}
        return given[x.dtype], made[torch.float32], x.dtype in [torch.float16, torch.float32]

    torch.jit.save(torch.jit.script(f), file := io.BytesIO())
    loaded = lw.load(io.BytesIO(file.getvalue()))
    with OnTorch():
        assert loaded(X) == (1, 2, True)
    assert loaded(X) == (1, 2, True)


class Noting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def forward(self, x):
        self.seen[x.dtype] = [x.dtype, x.device]
        return len(self.seen)


def test_dtypes_that_a_loaded_module_has_noted_are_saved_again():
    def reloaded(module):
        lw.save(module, file := io.BytesIO())
        return lw.load(io.BytesIO(file.getvalue()))

    module = reloaded(lw.script(Noting()))
    assert module(X) == 1
    module = reloaded(module)
    assert [module(X), module(X.double())] == [1, 2]
    assert module.seen == {x.dtype: [x.dtype, x.device] for x in (X, X.double())}
