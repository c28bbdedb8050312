"""A file that saves runs the call that was made of the program."""

import heapq

import pytest
import torch
from compiled_calls import assert_same
from torch import nn

import lampwork as lw

X = torch.arange(6.0)


class Reducer:
    def __init__(self):
        self.mode = "negated"

    def reduce_mean(self, x):
        return x.mean()

    def after_mean(self, x):
        return x + 1

    def meanCheck(self, x):
        return x * 3

    def negated(self, x):
        return -x


class ByName(nn.Module):
    def __init__(self, find):
        super().__init__()
        self.reducer, self.find = Reducer(), find

    def forward(self, x):
        return self.find(self.reducer, "mean")(x)


FINDERS = [
    lambda owner, kind: getattr(owner, "reduce_{}".format(kind)),  # noqa: UP032
    lambda owner, kind: getattr(owner, "reduce_%s" % kind),  # noqa: UP031
    lambda owner, kind: getattr(owner, f"after_{kind}", torch.cos),
    lambda owner, kind: getattr(owner, kind + "Check"),
    lambda owner, kind: getattr(owner, owner.mode),
]


@pytest.mark.parametrize("find", FINDERS)
def test_a_method_whose_name_is_computed_is_saved(find, tmp_path):
    lw.save(lw.script(model := ByName(find)), tmp_path / "model.lamp")
    assert_same(lw.load(tmp_path / "model.lamp")(X), model(X))


class Passing(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args):
        return self.inner(*args)


def needs_python(x):
    print(end="")  # So that it is not traced.
    return x * heapq.nsmallest(1, [3, 2])[0]


def test_python_behind_starred_arguments_is_refused_by_its_line(tmp_path):
    (compiled := lw.script(Passing(needs_python)))(X)
    with pytest.raises(lw.CompileError, match=r"(?s)cannot save.*return x \* heapq"):
        lw.save(compiled, tmp_path / "model.lamp")
    assert not (tmp_path / "model.lamp").exists()
