"""Whatever runs, ships: Python is an error where it is reached, and no sooner."""

import cmath
import dataclasses
import functools
import io
import math
import types
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw

X = torch.linspace(-1, 1, 12).view(4, 3)


def reloaded(program):
    lw.save(program, file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue()))


class Careful(nn.Module):
    @torch.jit.unused
    def slowly(self, x):
        return np.sin(x)

    def forward(self, x, exact: bool = False):
        if x.dim() > 2:
            raise ValueError(f"{self.__class__.__name__} takes no {type(x)} of {x.dim()} dims")
        if exact:
            return self.slowly(x)
        y = x.t().repeat(2, 1)
        if y.size(0) == 2:
            return torch.from_numpy(y.numpy())
        return y


def test_python_that_may_not_be_reached_is_an_error_at_its_line():
    scripted = lw.script(Careful())
    scripted(X)
    loaded = reloaded(scripted)
    assert_close(loaded(X), Careful()(X))
    with pytest.raises(lw.CompileError, match=r"(?s)in Python.*y.numpy\(\)"):
        loaded(X[:, :1])


def test_a_file_must_run_the_calls_that_have_been_made():
    scripted = lw.script(Careful())
    scripted(X[:, :1])
    with pytest.raises(lw.CompileError, match=r"(?s)cannot save.*y.numpy\(\)"):
        reloaded(scripted)


@dataclasses.dataclass(order=True, frozen=True)
class Version:
    major: float
    minor: float = 0.0
    note: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass
class Scaled:
    value: float
    by: dataclasses.InitVar[int] = 3

    def __post_init__(self, by):
        self.value *= by


class Options(NamedTuple):
    scale: float

    def count(self):
        return 7


def with_dataclasses(a, b):
    first, second = Version(a, b, "x"), Version(b, a)
    orders = first == Version(a, b), first != second, first < second, first >= second, first == 1
    return orders, str(first), Scaled(a).value, Scaled(a, by=2).value


def with_maths(a, b):
    z = complex(a, b) + cmath.rect(a, b)
    return z, cmath.isclose(z, z, rel_tol=0.1), math.remainder(a, b), math.comb(5, 2)


def with_unions(a, b):
    x = torch.ones(1)
    return torch.jit.isinstance([a], list[float] | None), isinstance(x, int | torch.Tensor | None)


def with_legacy_tensors(a, b):
    shaped = torch.FloatTensor(2, 3).fill_(a), torch.BoolTensor(torch.Size([1, 2])).fill_(True)
    return torch.LongTensor([1, 2]), torch.Tensor([[1, b]]), torch.Tensor(), shaped


def with_classes(a, b):
    return type(a) is float, type([a]) in (int, tuple), type(b)


def with_records(a, b):
    options = Options(a)
    return getattr(options, "scale", b), getattr(options, "shift", b), options.count()


def with_modes(a, b):
    torch.manual_seed(5)
    x = torch.rand(2, 2)
    with torch.autograd.profiler.record_function("step"), torch.autocast("cpu", torch.bfloat16):
        y = x @ x
    return y, x @ x


def with_unpacked_arguments(a, b):
    nothing, dtype = (), (torch.int32,)
    return torch.ones(1).double(*nothing), torch.ones(1).type(*dtype)


@pytest.mark.parametrize(
    "function",
    [
        with_dataclasses,
        with_maths,
        with_unions,
        with_legacy_tensors,
        with_classes,
        with_records,
        with_modes,
        with_unpacked_arguments,
    ],
)
def test_python_that_a_file_can_hold(function):
    assert repr(reloaded(lw.script(function))(1.0, 2.0)) == repr(function(1.0, 2.0))


def test_getattr_on_the_callers_record():
    def function(options):
        return getattr(options, "scale", 1.0), getattr(options, "shift", 2.0)

    assert reloaded(lw.script(function))(Options(3.0)) == (3.0, 2.0)


class Sized(nn.Module):
    def forward(self, x):
        return x + 1

    def other(self, x, gain=10):
        return x * gain

    @torch.jit.export
    def __len__(self):
        return 2

    @torch.jit.export
    def __getitem__(self, position: int):
        return position * 3


@pytest.mark.parametrize("bind", [types.MethodType, functools.partial])
def test_an_instances_own_forward(bind):
    module = Sized()
    module.forward = bind(Sized.other, module)
    loaded = reloaded(lw.script(module))
    assert_close([loaded(X), loaded.forward(X, gain=2)], [module(X), module(X, gain=2)])


def test_exported_special_methods():
    loaded = reloaded(lw.script(Sized()))
    assert (len(loaded), loaded[2], list(loaded)) == (2, 6, [0, 3])


def passed_on(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        return method(*args, **kwargs)

    return wrapper


class Decorated(nn.Module):
    @passed_on
    def __call__(self, x):
        try:
            return super().__call__(x)
        except IndexError:
            return x

    def forward(self, x):
        return x[3]


def test_a_decorated_call_with_a_handler():
    module = nn.Sequential(Decorated())
    loaded = reloaded(lw.script(module))
    assert_close([loaded(X), loaded(X[:2])], [module(X), module(X[:2])])


class Order(tuple):
    @property
    def width(self):
        return 2 * self[0] + 1

    def __len__(self):
        raise NotImplementedError


class Orders(tuple):
    def __getitem__(self, position):
        return super().__getitem__(position - 1)


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.orders = Orders([Order([1, 4]), Order([2, 5])])

    def forward(self, x):
        for _, gain in self.orders:
            x = x * gain
        return x + self.orders[0].width + len(self.orders)


def test_subclasses_of_tuple():
    loaded = reloaded(lw.script(Scaling()))
    assert_close(loaded(X), Scaling()(X))
    assert not lw.explain(loaded, X).fallbacks


def test_a_module_that_fx_has_written():
    module = nn.Sequential(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(3, 2), nn.ReLU())))
    assert_close(reloaded(lw.script(module))(X), module(X))


class Shelf(torch.nn.Module):
    def forward(self, x, file: int = 0):
        return x + file


class Cabinet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shelf = Shelf()

    def forward(self, x):
        return self.shelf(x, file=2)


def test_a_parameter_may_be_named_file(tmp_path):
    lw.save(lw.script(Cabinet()), tmp_path / "cabinet.lamp")
    assert lw.load(tmp_path / "cabinet.lamp")(torch.ones(1)).tolist() == [3]
