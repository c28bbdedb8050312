"""Python as libraries write it: errors, descriptors, subclasses of tuple, sets and `match`."""

import contextlib
import functools
import inspect
import io
import logging
import math
import os
import warnings

import pytest
import torch
from compiled_calls import agree, assert_same
from torch import distributions, nn

import lampwork as lw

X = torch.arange(6.0).view(2, 3) - 2
TABLE, COUNT, LOG = {"a": 2}, 0, logging.getLogger(__name__)
NATIVE = []


def native(function):
    NATIVE.append(function)
    return function


def reloaded(program):
    lw.save(lw.script(program), file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue()))


@native
def nothing_is_raised(x, n):
    try:
        y = x * n
        if n > 1:
            return y
    except ValueError:
        y = x
    else:
        y = y + 1
    finally:
        x.add_(1)
    return y, x


@native
def a_certain_error_is_caught(x, n):
    stage = 0
    try:
        stage = 1
        x = x.view(n, -1)
        stage = 2 + [0, 1, 2][n]
    except (KeyError, IndexError):
        x = -x
    except RuntimeError:
        x = x + 1
    return x, stage


@native
def an_optional_import(x, n):
    try:
        from no_such_package import fast
    except ImportError:
        fast = None
    with contextlib.suppress(ZeroDivisionError):
        x = x * (1 // (n - 1))
    return x if fast is None else fast(x)


@native
def a_loop_leaves_through_finally(x, n):
    steps = 0
    for i in range(4):
        try:
            if i == 1:
                continue
            if i == n:
                break
            x = x + i
        finally:
            steps += 1
    return x, steps


class Point:
    __match_args__ = ("x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y


@native
def matching(x, n):
    results = []
    for subject in (n, "relu", (n, 1, 2), {"k": n, "j": 1}, Point(n, 0), None, 2.5, x):
        match subject:
            case int(1 | 2):
                results.append("few")
            case int(many) if many > 3:
                results.append(many)
            case str("relu"):
                results.append(x.relu())
            case [first, *others]:
                results.append((first, others))
            case {"k": value, **rest}:
                results.append((value, len(rest)))
            case Point(a, y=0):
                results.append(a)
            case None:
                results.append("none")
            case torch.Tensor(ndim=2) as tensor:
                results.append(tensor + 1)
            case _:
                results.append("other")
    return results


@native
def sets(x, n):
    allowed = {"sum", "mean"} | {"max"}
    ranks = {t.dim() for t in (x, x.T)}
    return "max" in allowed, len(ranks), sorted(set([3, 1, 3]) - {1}), x.dtype in {torch.float32}  # noqa: C405


@functools.cache
def window(size):
    return torch.hann_window(size)


@native
def asking(x, n):
    LOG.debug("unseen %s", x)
    is_special = x.layout == torch.sparse_csc or torch.are_deterministic_algorithms_enabled()
    dtype = torch.get_autocast_dtype(x.device.type)
    total = functools.reduce(lambda a, b: a + b, [x, x])
    return is_special, dtype, total * window(3), math.comb(4, 2), callable(n), x.dtype == 6


class Degree(tuple):
    """Its length and its product are not those of a tuple."""

    def __len__(self):
        raise NotImplementedError

    def __getitem__(self, index):
        return super().__getitem__(index)

    def __mul__(self, other):
        return self[0] * other

    @property
    def dim(self):
        return 2 * self[0] + 1


DEGREES = (Degree((1, -1)), Degree((2, 1)))


@native
def a_subclass_of_tuple(x, n):
    return x * sum(degree.dim for degree in DEGREES) + DEGREES[1] * n + sum(p for _, p in DEGREES)


class Vector:
    def __init__(self, data):
        self.data = data

    def __add__(self, other):
        return type(self)(self.data + other.data)

    def __rmul__(self, factor):
        return self.__class__(self.data * factor)

    @functools.cached_property
    def norm(self):
        return self.data.norm()

    @property
    def first(self):
        return self.data[0]

    @first.setter
    def first(self, value):
        self.data = torch.stack([value, self.data[1]])


@native
def operators_and_descriptors(x, n):
    v = Vector(x) + n * Vector(x)
    before = v.norm
    v.first = v.first * 2
    return before, v.norm, v.data, type(v).__name__


@pytest.mark.parametrize("program", NATIVE)
def test_it_is_native(program):
    for n in (1, 2, 3, 4):
        agree(program, (X, n))


@pytest.mark.parametrize("program", [nothing_is_raised, a_certain_error_is_caught, sets])
def test_it_can_be_saved(program):
    loaded = reloaded(program)
    for n in (1, 3, 4):
        assert_same(loaded(X.clone(), n), program(X.clone(), n))


def test_an_error_that_depends_on_data_is_caught():
    def program(x, index, log):
        y = x
        try:
            y = y + 1
            x.mul_(2)
            y = y[index]
        except IndexError as error:
            log.append(type(error).__name__)
            if index.min() < 0:
                raise
        finally:
            log.append("done")
        return y

    calls = [(X, torch.tensor([at]), []) for at in (1, 5, 0, -9)]
    agree(program, *calls, native=None)


def test_a_handler_that_only_raises_leaves_the_body_native():
    def lookup(x, index):
        try:
            return x[index].sin()
        except IndexError as error:
            if index.max() >= len(x):
                raise ValueError(f"{int(index.max())} is too large") from error
            raise

    def program(x, index, log):
        try:
            return lookup(x * 2, index) + 1
        finally:
            log.append("done")

    compiled = agree(program, *[(X, torch.tensor([at]), []) for at in (1, 5, -9, 0)])
    with pytest.raises(ValueError, match="5 is too large"):
        compiled(X, torch.tensor([5]), [])
    x, index = X.clone().requires_grad_(), torch.tensor([1])
    agree(lookup, (x, index), (x, index + 5), native=None)
    slopes = [torch.autograd.grad(f(x, index).sum(), x) for f in (lw.script(lookup), lookup)]
    assert_same(*slopes)
    assert not lw.explain(lw.script(lookup), x, index).fallbacks


def test_a_handler_sees_what_the_body_assigned_before_it_failed():
    def program(x, log):
        n = int(x)
        try:
            try:
                n = n + 4
                n = 7 // (n % 3)
            finally:
                log.append(n)
                n = n + 10
        finally:
            log.append(n)
        return n

    agree(program, *[(torch.tensor(n), []) for n in range(3)], native=None)


class ShapeError(ValueError):
    def __init__(self, message, *, worst):
        super().__init__(message, 7)
        self.worst = worst


class Checked(nn.Module):
    def forward(self, x):
        if (x > 9).any():
            raise ShapeError("too large", worst=x.max())
        if (x < -9).any():
            raise ValueError(f"{self.__class__.__name__} got a {type(x).__name__}: {x}")
        return x + 1


def test_an_error_is_made_in_python_only_if_it_is_raised():
    compiled = agree(Checked(), (X,), (X * 9,), (X * -3,))
    with pytest.raises(ShapeError) as caught:
        compiled(X * 9)
    assert (caught.value.args, caught.value.worst) == (("too large", 7), 27)
    with pytest.raises(ValueError, match=r"Checked got a Tensor: tensor\(\[\[-12"):
        compiled(X - 10)
    loaded = reloaded(Checked())
    assert_same(loaded(X), X + 1)
    with pytest.raises(ValueError, match="test_library_python"):
        loaded(X - 10)


def test_an_error_keeps_its_cause_and_its_key():
    def program(key):
        try:
            return TABLE[key]
        except KeyError as error:
            raise ValueError(error.args[0]) from error

    with pytest.raises(ValueError, match="missing") as caught:
        lw.script(program)("missing")
    assert caught.value.__cause__.args == ("missing",)


def test_a_global_is_assigned(monkeypatch):
    def program(x):
        global COUNT
        COUNT += 1
        return x * COUNT

    monkeypatch.setitem(globals(), "COUNT", 0)
    compiled = lw.script(program)
    assert_same([compiled(X), compiled(X), COUNT], [X, X * 2, 2])


def test_a_set_that_is_changed_is_pythons_own():
    def program(n):
        seen = {1}
        seen.add(n)
        return seen

    agree(program, (2,), (3,), (2,), native=False)


def test_a_setting_is_read_at_each_call():
    compiled = lw.script(lambda x: x + torch.is_anomaly_enabled())
    assert_same(compiled(X), X)
    with torch.autograd.set_detect_anomaly(True):
        assert_same(compiled(X), X + 1)


def test_the_first_parameter_gives_the_dtype():
    class Casting(nn.Linear):
        def forward(self, x):
            return super().forward(x.to(next(self.parameters()).dtype))

    model = Casting(3, 2).requires_grad_(False)
    compiled = agree(model, (X.double(),))
    assert_same(compiled.double()(X), model(X))


def test_an_encoder_with_a_padding_mask_is_native():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 1, nn.LayerNorm(4)).eval().requires_grad_(False)
    masks = [[0, 0, 0], [0, 1, 1]], [[1, 1, 1], [0, 0, 1]], [[0, 1, 0], [0, 1, 1]]
    x = torch.randn(2, 3, 4)
    with warnings.catch_warnings(action="ignore"):  # Eager's nested tensors are a prototype.
        agree(model, *[(x, None, torch.tensor(mask).bool()) for mask in masks])


def test_distributions_are_native_and_validate():
    def program(x, scale):
        normal = distributions.Independent(distributions.Normal(x, scale, validate_args=True), 1)
        choice = distributions.Categorical(logits=x)
        best = x.argmax(-1)
        return normal.log_prob(x * 2), normal.entropy(), choice.log_prob(best), choice.entropy()

    compiled = agree(program, (X, X.exp()), (X, -X.exp()))
    with pytest.raises(ValueError, match="Expected parameter scale"):
        compiled(X, -X.exp())


class Chunked(nn.Module):
    def step(self, x):
        return x + 1

    def forward(self, x):
        return self.step(x) * len(inspect.signature(self.step).parameters)


def test_a_method_has_its_own_signature():
    agree(Chunked(), (X,))


def test_python_can_call_a_closure_that_is_returned():
    def program(x):
        scale = x + 1
        return [lambda y, by=2: y * scale * by]

    assert_same(lw.script(program)(X)[0](X, by=3), program(X)[0](X, by=3))


def test_results_and_tuples_keep_their_identity():
    agree(lambda x: isinstance(x.max(0), torch.return_types.max), (X,))
    agree(lambda x: isinstance(x.max(0), torch.return_types.min), (X,))

    def program(x):
        pair = (x + 1, 2)
        items = [pair, (x + 1, 2)]
        return [item is pair for item in items]

    agree(program, (X,), native=None)


def test_a_list_may_hold_itself():
    items = [X]
    items.append(items)
    assert_same(lw.script(lambda items: items[1][1][0] + 1)(items), X + 1)


class Generated(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.fx.symbolic_trace(nn.Sequential(nn.ReLU()))
        self.inner.register_buffer("shift", X + 1)
        self.register_buffer("scale_2", X * 2)

    def forward(self, x):
        buffers = dict(self.named_buffers())
        x = x * float(os.environ.get("NO_SUCH_VARIABLE", "2"))
        y = self.inner(x) * buffers[f"scale_{x.dim()}"] + buffers["inner.shift"]
        return y, self.extra_repr.__func__.__name__


def test_fx_modules_named_buffers_and_the_environment_are_native(monkeypatch):
    compiled = agree(model := Generated(), (X,))
    monkeypatch.setenv("NO_SUCH_VARIABLE", "5")
    assert_same(compiled(X), model(X))


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_data_decide_the_size_of_a_resized_patch(mode):
    def paste(patch, box):
        size = int(box[1] - box[0])
        patch = nn.functional.interpolate(patch, (size, 3), mode=mode)
        canvas = torch.zeros(1, 1, 6, 3)
        top = max(box[0], 0)
        bottom = min(box[1], 6)
        canvas[:, :, top:bottom] = patch[:, :, top - box[0] : bottom - box[0]]
        return canvas

    agree(paste, *[(X[None, None], torch.tensor(box)) for box in ([1, 3], [-2, 2], [3, 10])])


def test_data_decide_a_scale_factor():
    def scaled(x, by):
        return nn.functional.interpolate(x, scale_factor=by.item(), mode="bilinear")

    agree(scaled, *[(X[None, None], torch.tensor(by)) for by in (1.5, 2.0, 1.0)])


def test_a_null_context_and_dims_from_arange_are_native():
    def guard(is_needed):
        return torch.no_grad() if is_needed else contextlib.nullcontext(3)

    def program(x, index):
        with guard(False) as factor:
            return x[index].sum(torch.arange(1, x.dim()).tolist()) * factor

    agree(program, (X, torch.tensor([1])), (X, torch.tensor([7])))
    index = torch.tensor([0])
    assert_same(reloaded(program)(X, index), program(X, index))
