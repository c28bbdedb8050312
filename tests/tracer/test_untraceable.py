"""What no graph can do runs in Python, with eager's answer and the line that is to blame."""

import collections
import contextlib
import io
import itertools
import logging
import random
import sys
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad, functional
from torch.testing import assert_close

import lampwork as lw

X = torch.tensor([-1.0, 0.5, 2.0])
CALLS = 0


def global_counter():
    global CALLS
    CALLS = 0

    def program(x):
        global CALLS
        CALLS += 1
        return x * CALLS

    return program


def class_counter():
    class Counted:
        calls = 0

        def __call__(self, x):
            type(self).calls += 1
            return x * self.calls

    return Counted()


def captured_counter():
    calls = 0

    def program(x):
        nonlocal calls
        calls += 1
        return x * calls

    return program


def ring_buffer():
    recent = collections.deque(maxlen=2)
    return lambda x: recent.append(x) or sum(recent)


def array_written_through_a_tensor():
    total = np.zeros(3, np.float32)
    return lambda x: torch.from_numpy(total).add_(x) * 1


def iterator():
    steps = itertools.count()
    return lambda x: x + next(steps)


def generator():
    steps = (n * n for n in range(99))
    return lambda x: x + next(steps)


def printed_form():
    return lambda x: x * float(f"{x[0]}")


def printed_form_kept_and_printed():
    def program(x):
        text = str(x)
        print(text)
        return x * len(text)

    return program


def hooks_on_saved_tensors():
    def program(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.round, torch.clone):
            return x.sin()

    return program


def forked_generator():
    def program(x):
        with torch.random.fork_rng():
            noise = torch.rand(3)
        return x + noise - torch.rand(3)

    return program


def python_random():
    random.seed(0)
    return lambda x: x * random.uniform(0, 1)


def random_imported_inside():
    def program(x):
        from random import random

        return x * random()

    random.seed(0)
    return program


def numpy_random():
    np.random.seed(0)
    return lambda x: x + np.random.rand()


def numpy_generator():
    source = np.random.default_rng(0)
    return lambda x: x + source.normal()


def torch_generator():
    source = torch.Generator().manual_seed(0)
    return lambda x: x + torch.randn(3, generator=source)


def open_file():
    file = io.StringIO("123456789")
    return lambda x: x * int(file.read(1))


def cumulative_batch_norm():
    norm = nn.BatchNorm1d(1, momentum=None)
    return lambda x: norm(x[:, None]) + norm.running_mean


@pytest.mark.parametrize(
    "build",
    [
        global_counter, class_counter, captured_counter, ring_buffer,
        array_written_through_a_tensor, iterator, generator, python_random, random_imported_inside,
        printed_form, printed_form_kept_and_printed, forked_generator, hooks_on_saved_tensors,
        numpy_random, numpy_generator, torch_generator, open_file, cumulative_batch_norm,
    ],
)  # fmt: skip
def test_state_advances_as_in_eager(build):
    eager = build()
    expected = [eager(X * n) for n in range(5)]
    traced = lw.trace(build(), X)
    assert_close([traced(X * n) for n in range(5)], expected)
    with pytest.raises(lw.CompileError, match=r"(?s)runs in Python.*test_untraceable.py"):
        lw.save(traced, io.BytesIO())


def seeded(x):
    torch.manual_seed(5)
    return x + torch.rand(3)


def dual(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, x.cos()).sin()).tangent


LAYER = nn.Linear(3, 1)


@pytest.mark.parametrize(
    "program",
    [
        seeded,
        dual,
        lambda x: torch.vmap(torch.sin)(x),
        lambda x: torch.func.grad(lambda t: t.sin().sum())(x),
        lambda x: torch.func.jvp(torch.sin, (x,), (x.cos(),)),
        lambda x: functional.jacobian(lambda t: t.sin() * t.sum(), x),
        lambda x: torch.func.functional_call(LAYER, {"weight": x[None], "bias": x[:1]}, (x,)),
        lambda x: x * (time.time() > 0),
    ],
)
def test_explain_names_the_line(program):
    traced = lw.trace(program, X)
    for x in (X, X * 2):
        assert_close(traced(x), program(x))
    (fallback,) = lw.explain(traced, X).fallbacks
    assert "no trace holds" in fallback.reason and fallback.source.file == __file__


class Marked(torch.Tensor):
    pass


def changes_an_array_under_a_tensor(x):
    shared = torch.from_numpy(array := np.zeros(3, np.float32))
    array[0] = 5
    return x + shared


@pytest.mark.parametrize(
    "program",
    [changes_an_array_under_a_tensor, lambda x: (x + 1).as_subclass(Marked).as_subclass(type(X))],
)
def test_memory_shared_behind_torchs_back(program):
    assert_close(lw.trace(program, X)(X * 2), program(X * 2))


def test_lazy_module_is_traced_once_it_has_sizes():
    traced = lw.trace(model := nn.LazyLinear(2), X)
    assert_close(traced(X), model(X))
    assert lw.explain(traced, X).fallbacks == []


def test_call_that_raises_keeps_its_writes_and_the_trace():
    def program(x):
        x.fill_(2)
        return x.view(3) if x.dim() == 1 else x.view(5)

    traced, x = lw.trace(program, X.clone()), torch.zeros(2, 2)
    with pytest.raises(RuntimeError, match="invalid"):
        traced(x)
    with pytest.raises(TypeError):
        traced(x, x)
    assert_close(x, torch.full((2, 2), 2.0))
    lw.save(traced, io.BytesIO())


def test_retain_grad():
    def program(x):
        (y := x * x).retain_grad()
        return y, (y * x).sum()

    x = X.clone().requires_grad_()
    y, total = lw.trace(program, x)(x)
    total.backward()
    assert_close(y.grad, X)


def test_closure_that_outlives_the_call():
    traced = lw.trace(lambda x: lambda: x * 2, X)
    assert_close(traced(X + 1)(), (X + 1) * 2)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)
    backward = staticmethod(lambda context, gradient: -gradient)


def test_apply_that_was_bound_before_the_trace():
    reverse = Reverse.apply
    with torch.no_grad():
        traced = lw.trace(lambda x: reverse(x).sum(), X)
    x = X.clone().requires_grad_()
    assert_close(torch.autograd.grad(traced(x), x)[0], -torch.ones(3))


class LayerDrop(nn.Module):
    def forward(self, x):
        return x if self.training and random.random() < 2 else x + 1


def test_only_the_mode_that_needs_python_runs_there():
    traced = lw.trace(LayerDrop(), X)
    for training in (True, False) * 3:
        assert_close(traced.train(training)(X), X + (not training))
        assert bool(lw.explain(traced, X).fallbacks) is training


def with_except(x, index):
    try:
        return x.index_select(0, index)
    except (KeyError, IndexError, RuntimeError):
        return -x


def with_suppress(x, index):
    with contextlib.suppress(IndexError, RuntimeError):
        return x.index_select(0, index)
    return -x


def with_except_after_a_write(x, index):
    return with_except(x.add_(1), index)


@pytest.mark.parametrize("program", [with_except, with_suppress, with_except_after_a_write])
def test_except_clause_that_the_example_did_not_reach(program):
    traced = lw.trace(program, (X.clone(), torch.tensor([0])))
    for index in torch.tensor([[1], [7], [2]]):
        assert_close(traced(X.clone(), index), program(X.clone(), index))


def test_messages_are_left_out(capsys):
    def program(x):
        print("size", len(x), file=sys.stderr)
        logging.getLogger(__name__).info("at %s", x)
        warnings.warn("once", stacklevel=1)
        return x + 1

    with pytest.warns(UserWarning, match="once"):
        traced = lw.trace(program, X)
    assert lw.explain(traced, X).fallbacks == []


def test_another_trace_function_is_put_back():
    previous, mine = sys.gettrace(), lambda *_: None
    sys.settrace(mine)
    try:
        lw.trace(lambda x: x + 1, X)
        lw.trace(python_random(), X)
        assert sys.gettrace() is mine
    finally:
        sys.settrace(previous)


def test_module_imported_during_a_trace_keeps_no_stand_in(tmp_path):
    (tmp_path / "late.py").write_text("import torch\nKEPT = len, torch.is_grad_enabled\n")
    sys.path.insert(0, str(tmp_path))

    def program(x):
        import late  # noqa: F401

        return x

    try:
        lw.trace(program, X)
        assert (len, torch.is_grad_enabled) == sys.modules.pop("late").KEPT
    finally:
        sys.path.remove(str(tmp_path))


def test_a_printed_form_may_go_into_messages(capsys):
    log = logging.getLogger(__name__)

    def program(x):
        print(x, f"sum {x.sum():.1f}", "least " + str(x.min()), file=sys.stderr)
        message = f"of {x}"
        message += " and {}".format(x * 2)  # noqa: UP032
        log.debug(message)
        logging.info(f"{x=}")
        return x + 1

    traced = lw.trace(program, X)
    assert "sum 1.5" in capsys.readouterr().err
    assert lw.explain(traced, X).fallbacks == []
