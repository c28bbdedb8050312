"""How native code reads, makes and guards torch's tensors, by the fast binding and the public."""

import warnings

import pytest
import torch
from compiled_calls import assert_same, watching
from native_programs import Program, tensor
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import lampwork as lw
from lampwork.ir.dtypes import DType
from lampwork.runtime.native.binding import Host, TensorParameter
from lampwork.runtime.native.support import support_library

pytestmark = pytest.mark.usefixtures("each_binding")

X = torch.arange(4.0)


def add(a, b):
    return a + b


def warmed(program, *args):
    compiled = lw.script(program)
    compiled(*args)
    with watching() as variants:
        compiled(*args)
    assert not variants
    return compiled


def echo(requires_grad=None):
    f = Program(TensorParameter(Host.TORCH, DType.FLOAT32, 1, requires_grad=requires_grad))
    f.finish(tensor(f.arguments[0]))
    return f.bound(Host.TORCH)


def test_odd_tensors_miss_in_silence(capfd):
    class Tagged(torch.Tensor):
        pass

    with warnings.catch_warnings(action="ignore"):
        odd = [
            X._neg_view(),
            X.as_subclass(Tagged),
            X.to("meta"),
            X.to_sparse(),
            X[None].to_sparse_csr(),
            X.to_mkldnn(),
            X.cfloat().conj(),
            torch.nested.nested_tensor([X[0], X[1]]),
            torch.nested.nested_tensor([X, X[1:]], layout=torch.jagged),
            torch.quantize_per_tensor(X, 1.0, 0, torch.qint8),
            torch._efficientzerotensor(4)[1:],
            torch._to_functional_tensor(X),
            nn.UninitializedParameter(),
            X.numpy(),
            None,
        ]
    call = echo()
    capfd.readouterr()
    assert [call(x) for x in odd] == [None] * len(odd)
    for transform in (torch.vmap, torch.func.functionalize):
        transform(lambda x: odd.append(call(x)) or x)(X[None])
    assert odd[-2:] == [None, None]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("wanted", [None, False, True])
def test_requires_grad_is_checked_where_it_matters(wanted):
    call, leaf, base = echo(wanted), X.clone().requires_grad_(), X.clone()
    view = base[1:]
    base += leaf
    for x in (X, leaf, leaf * 2, view, leaf.detach(), nn.Parameter(X), nn.Parameter(X, False)):
        assert (call(x) is not None) == (wanted in (None, x.requires_grad))


def test_grad_mode_and_requires_grad_change_between_calls():
    compiled, leaf = warmed(add, X, X), X.clone().requires_grad_()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode, torch.enable_grad):
        for args in ((X, X), (X, leaf), (X, X.clone()), (leaf, X), (X, X)):
            with mode():
                got, want = compiled(*args), add(*args)
            assert_same(got, want)
            assert (got.requires_grad, got.is_inference()) == (
                want.requires_grad,
                want.is_inference(),
            )


@pytest.mark.parametrize(
    "device", ["cpu", "cuda", "xpu", "ipu", "hpu", "xla", "mps", "mtia", "maia", "privateuseone"]
)
def test_autocast_is_seen_as_torch_sees_it(device):
    any_is_active = support_library().torch().any_mode_is_active
    assert not any_is_active()
    torch.set_autocast_enabled(device, True)
    try:
        assert bool(any_is_active()) == torch._C._is_any_autocast_enabled()
    finally:
        torch.set_autocast_enabled(device, False)


def test_function_and_dispatch_modes_see_the_operators():
    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return -result if function.__name__.startswith("add") else result

    class Operators(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    compiled, want = warmed(add, X, X), -(X + X)
    for mode in (Functions, Operators):
        with mode():
            got = compiled(X, X)
        assert_same(got, want)
        assert_same(compiled(X, X), X + X)


def test_a_trace_records_the_operators():
    compiled = warmed(add, X, X)
    traced = torch.jit.trace(lambda x: compiled(x, x), X)
    assert_same(traced(X + 1), 2 * X + 2)


def test_forward_mode_carries_its_tangent():
    compiled = warmed(add, X, X)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(X, X + 1)
        assert_same(forward_ad.unpack_dual(compiled(dual, dual)).tangent, 2 * X + 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m[0].register_forward_hook(lambda module, args, y: -y),
        lambda m: m[1].register_forward_pre_hook(lambda module, args: (-args[0],)),
        lambda m: setattr(m[0], "weight", nn.Parameter(torch.eye(4))),
        lambda m: setattr(m[0].bias, "data", X._neg_view()),
        lambda m: setattr(m[0], "bias", None),
        lambda m: setattr(m[0], "__dict__", vars(nn.Linear(4, 4))),
        lambda m: setattr(m, "1", nn.Sigmoid()),
        lambda m: setattr(m[1], "forward", torch.sin),
        lambda m: m[0].weight.requires_grad_(),
    ],
)
def test_a_module_changes_between_calls(change):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).requires_grad_(False)
    compiled = warmed(module, X)
    change(module)
    assert_same(compiled(X), module(X))
    assert compiled(X).requires_grad == module(X).requires_grad


def test_a_view_of_a_view_is_eagers():
    def f(x):
        return x[1:], (x + 1)[2:]

    x = torch.arange(9.0)[3:]
    for got, want in zip(lw.script(f)(x), f(x), strict=True):
        assert_same((got, got._base), (want, want._base))
        assert got.storage_offset() == want.storage_offset()


def test_a_large_result_in_reused_memory_is_like_a_new_one():
    compiled, x = lw.script(add), torch.ones(1024, 512)
    for is_inference, operand in [(False, x), (False, x), (True, x), (False, x.T), (False, x)]:
        with torch.inference_mode(is_inference):
            result = compiled(operand, operand)
            assert (result.is_inference(), result.stride()) == (is_inference, operand.stride())
            assert is_inference or result._version == 0
            assert result.eq(2).all() and result._base is None
            result.add_(1).t_()
        del result


@pytest.mark.parametrize("program", [lambda x: x.t(), lambda x: x[1, 2:], lambda x: x[None, 1:1]])
def test_a_view_is_tied_to_its_base(program):
    x = torch.zeros(4, 6)[1:]
    view, expected = lw.script(program)(x), program(x)
    assert view._base is x._base and view.is_set_to(expected)
    view.add_(1)
    assert x._version == 1 and x.sum() == view.numel()


def test_a_view_beyond_a_shrunken_storage_is_torchs_error():
    x = torch.zeros(4, 6)
    x.untyped_storage().resize_(16)
    with pytest.raises(RuntimeError, match="out of bounds"):
        lw.script(lambda x: x[2])(x)


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_choosing_the_cpu_as_the_default_device_changes_nothing(device):
    def f(x):
        return (x * 2 + torch.ones(4))[1:]

    compiled, cold = warmed(f, X), lw.script(f)
    with torch.device(device), watching() as variants:
        assert_same(compiled(X), f(X))
        assert not variants
        assert_same(cold(X), f(X))
    assert [variant.refusal for variant in variants] == [None]


def test_any_other_default_device_is_followed():
    compiled = warmed(lambda x: torch.ones(x.shape), X)
    with torch.device("meta"):
        assert compiled(X).is_meta
    with torch.device("cpu"), TorchFunctionMode():
        assert support_library().torch().any_mode_is_active()


def test_a_transform_is_a_mode_though_no_argument_is_wrapped():
    compiled = warmed(add, X, X)
    slope = torch.func.grad(lambda r: compiled(X, X).mul_(r).sum())(X)
    assert_same(slope, X + X)
