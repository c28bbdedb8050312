"""Subclasses of Tensor and torch's modes see what they would see in eager."""

import pytest
import torch
import torch.nn.functional as F
from compiled_calls import assert_same
from torch.overrides import TorchFunctionMode

import lampwork as lw

X = torch.arange(4.0) - 1


class Opinionated(torch.Tensor):
    def sum(self, dim=None):
        return "sum", dim

    def float(self):
        return "float"

    def __add__(self, other):
        return "plus"

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function in (F.relu, F.layer_norm):
            return function.__name__
        return super().__torch_function__(function, types, args, kwargs)


def test_a_subclass_keeps_its_methods_and_its_functions():
    def function(x):
        plain = x.add(1).tolist(), x.where(x > 0, 7).tolist(), x.double().dtype
        return x.sum(0), x.float(), x + 1, F.relu(x), F.layer_norm(x, [4]), plain

    x = X.as_subclass(Opinionated)
    assert lw.script(function)(x) == function(x)


def test_a_mode_sees_functions_that_are_written_in_python():
    class Swapping(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (F.elu if function is F.relu else function)(*args, **kwargs or {})

    compiled = lw.script(lambda x: F.relu(x) * 2)
    assert_same(compiled(X), X.relu() * 2)
    with Swapping():
        result = compiled(X)
    assert_same(result, F.elu(X) * 2)


def test_gradients_turned_on_in_inference_mode():
    def function(x):
        with torch.enable_grad():
            return x * 3

    compiled, x = lw.script(function), X.clone().requires_grad_()
    with torch.no_grad():
        assert compiled(x).requires_grad
    with torch.inference_mode():
        assert_same(compiled(x), function(x))


def test_a_backward_is_that_of_the_forward_that_ran():
    def function(x):
        return (x.view(2, 2) @ torch.full((2, 2), 0.3)).tanh()

    x = (X / 7).requires_grad_()
    results = [f(x).sum() for f in (lw.script(function), function)]
    with torch.autocast("cpu"):
        assert_same(*(torch.autograd.grad(y, x, retain_graph=True) for y in results))
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(*(torch.autograd.grad(y, x, create_graph=True) for y in results))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_sparse_gradient_stays_sparse():
    x = X.clone().requires_grad_()
    lw.script(lambda x, i: x.gather(0, i, sparse_grad=True))(x, torch.tensor([1])).backward()
    assert x.grad.is_sparse


@pytest.mark.filterwarnings("ignore")
def test_quantized_and_nested_arguments_can_be_explained():
    packed = torch.quantize_per_tensor(X, 0.5, 0, torch.quint4x2)
    assert lw.explain(lw.script(lambda x: x.dequantize()), packed).fallbacks
    assert lw.explain(lw.script(lambda x: x.relu()), torch.nested.nested_tensor([X])).fallbacks


@pytest.mark.parametrize("compile", [lw.script, lambda f: lw.trace(f, torch.ones(2))])
def test_a_subclass_tells_a_function_from_an_operator(compile):
    class Picky(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result * 3 if function in (torch.add, torch.matmul, F.relu) else result

    def program(x):
        y = x.sin()
        return torch.add(x, y), x + y, torch.matmul(y, x), y @ x, F.relu(x), torch.relu(x)

    compiled, x = compile(program), torch.ones(2).as_subclass(Picky)
    for _ in range(4):
        assert [y.tolist() for y in compiled(x)] == [y.tolist() for y in program(x)]
