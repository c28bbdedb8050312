"""What lowering took for granted is tested at each call: names, methods and annotations."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from compiled_calls import agree, assert_same
from torch import nn

import lampwork as lw

X = torch.arange(6.0).view(2, 3) - 2


def inner(x):
    return x + 1


def other(x, by=3):
    return x * by


def outer(x):
    return inner(x).sin()


@torch.jit.ignore
def in_python(x):
    return x


def partly_native(x):
    return outer(in_python(x)) + inner(x)


@pytest.mark.parametrize("program", [outer, partly_native, lambda x: outer(x) * 2])
def test_a_redefined_function_is_followed(program, monkeypatch):
    compiled = lw.script(program)
    for replacement in (inner, other, torch.tanh, inner):
        monkeypatch.setitem(globals(), "inner", replacement)
        assert_same(compiled(X), program(X))


def test_new_code_in_an_old_function_is_followed(monkeypatch):
    compiled = agree(outer, (X,))
    monkeypatch.setattr(inner, "__code__", (lambda x: x - 5).__code__)
    assert_same(compiled(X), (X - 5).sin())


def test_a_rebound_closure_variable_is_followed():
    activation = torch.relu
    compiled = agree(lambda x: activation(x), (X,))
    activation = torch.tanh
    assert_same(compiled(X), X.tanh())


class Base(nn.Module):
    def step(self, x):
        return x + 1

    @property
    def gain(self):
        return 2

    @classmethod
    def bias(cls):
        return 1

    def forward(self, x):
        return self.step(x) * self.gain + self.bias()


class Derived(Base):
    pass


@pytest.mark.parametrize(
    ("cls", "name", "member"),
    [
        (Base, "step", lambda self, x: x - 4),
        (Derived, "step", lambda self, x: x * x),
        (Derived, "forward", lambda self, x, more=2: x + more),
        (Base, "gain", property(lambda self: 7)),
        (Base, "bias", classmethod(lambda cls: 9)),
    ],
)
def test_a_replaced_member_of_a_class_is_followed(cls, name, member, monkeypatch):
    models = Derived(), nn.Sequential(Derived())
    compiled = [agree(model, (X,)) for model in models]
    monkeypatch.setattr(cls, name, member)
    for model, program in zip(models, compiled, strict=True):
        assert_same(program(X), model(X))


def test_a_patched_functional_is_followed(monkeypatch):
    compiled = agree(nn.Sequential(nn.ReLU()), (X,))
    monkeypatch.setattr(F, "relu", lambda x, inplace: x + 1)
    assert_same(compiled(X), X + 1)


def calls_what_comes_later(x):
    return comes_later(x)  # noqa: F821


def test_a_callee_may_name_what_is_defined_later(monkeypatch):
    compiled = lw.script(lambda x: calls_what_comes_later(x))
    with pytest.raises(NameError, match="comes_later"):
        compiled(X)
    monkeypatch.setitem(globals(), "comes_later", inner)
    assert_same(compiled(X), X + 1)


@pytest.mark.slow
def test_a_closure_that_was_passed_in_is_not_kept():
    compiled, weight = lw.script(lambda x, f: f(x)), torch.ones(3)
    reference = weakref.ref(weight)
    compiled(X, (lambda w: lambda x: x * w)(weight))
    del compiled, weight
    gc.collect()
    gc.collect()
    assert reference() is None


def test_a_tensor_given_for_an_int_is_a_tensor():
    def last(start: int, stop: int):
        seen = 0
        while start < stop:
            start += 1
            seen = -start
        return seen

    compiled = agree(last, (0, 3))
    start = torch.tensor(0)
    assert_same(compiled(start, torch.tensor(3)), torch.tensor(-3))
    assert start == 3


def test_other_wrong_annotations_are_not_believed():
    def program(x: torch.Tensor, at: int, sizes: list[int]):
        return x[at], [size + 1 for size in sizes]

    agree(program, (X, torch.tensor([1, 0]), {4: 0}), ([X], 0, (1, 2)), (X, True, [3]))


def test_special_methods_give_what_pythons_do():
    def program(x):
        table, items = {}, [x, x]
        written = table.__setitem__("k", x), items.__setitem__(0, x), x.clone().__setitem__(0, 1.0)
        return written, table.__delitem__("k"), items.__delitem__(0), len(items)

    agree(program, (X,))


def test_the_hash_of_a_tensor_is_its_identity():
    compiled = lw.script(lambda a, b: hash(a) == hash(b))
    assert compiled(X, X)
    assert not compiled(X, X.clone())
