"""Fallbacks that native code calls, and what happens when one does the unexpected."""

import copy
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compiled_calls import assert_same, watching
from torch import nn

import lampwork as lw

X = torch.tensor([[1.0, -2.0, 3.0], [0.5, 4.0, -1.0]])


@torch.library.custom_op("lampwork_calls::scaled", mutates_args=())
def scaled(x: torch.Tensor, by: float) -> torch.Tensor:
    if by < 0:
        raise ValueError("negative")
    return x * by


@torch.library.custom_op("lampwork_calls::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(1)


@torch.library.custom_op("lampwork_calls::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


scaled.register_autograd(
    lambda context, cotangent: (cotangent * context.by, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "by", inputs[1]),
)
ops = torch.ops.lampwork_calls


def outcome(function, args, seed):
    args = copy.deepcopy(args)
    torch.manual_seed(seed)
    try:
        result = function(*args)
    except (ValueError, RuntimeError) as error:
        result = type(error)
    return result, [x for x in args if isinstance(x, (torch.Tensor, list))], torch.rand(1)


def agree(function, *calls, is_whole=True, wrap=lw.script):
    """Eager's outcome on each call, thrice over, and at last from one native function."""
    theirs, ours = copy.deepcopy(function), wrap(function)
    for seed in range(3):
        for args in calls:
            assert_same(outcome(ours, args, seed), outcome(theirs, args, seed))
    if is_whole is not None:
        report = lw.explain(ours, *calls[-1])
        assert report.fallbacks
        with watching() as variants:
            ours.executor_for(calls[-1], {})[0]._forget_call()
            assert_same(outcome(ours, calls[-1], 0), outcome(theirs, calls[-1], 0))
        assert (len(variants) == 1 + len(variants[0].calls) > 1) == is_whole
    return ours


def between(x):
    y = x.sin()
    return ops.scaled(y + 1, 2.0).cos() + y


def in_a_loop(x):
    total = 0
    while x.abs().sum() < 100:
        x = ops.scaled(x, 1.5) + torch.poisson(x.abs()) * 0.1
        total += 1
    return x, total


def changes_its_operand(x):
    before = x * 2
    y = x + 1
    ops.bump(y[0])
    ops.bump(x)
    y *= 2
    return before, y, x * 3


def gives_several(x):
    values, counts = torch.unique_consecutive(x.round().flatten() // 3, return_counts=True)
    return values * 2, counts.sum(), torch.linalg.eigvals(x @ x.T).real.sum()


def sizes_follow_data(x):
    kept = ops.positives(x)
    return kept * 2, len(kept)


def on_one_path(x):
    if x.sum() < 0:
        x = ops.scaled(x, 3.0)
    return x + 1


def without_grad(x, weight):
    with torch.no_grad():
        y = ops.scaled(weight, 2.0)
    return x + y


@pytest.mark.slow
@pytest.mark.parametrize("function", [between, in_a_loop, changes_its_operand, on_one_path])
def test_an_operator_is_called_from_native_code(function, each_binding):
    agree(function, [X], [-X])


@pytest.mark.slow
def test_sizes_may_vary_and_data_may_decide_them():
    calls = [[torch.linspace(-1, n, n * 2).view(n, 2)] for n in (2, 3, 5, 1, 4)]
    agree(between, *calls)
    agree(sizes_follow_data, [-X.abs()], *calls)
    agree(gives_several, *calls, is_whole=None)


def test_a_call_is_made_in_the_programs_grad_mode():
    agree(without_grad, [X, X.clone().requires_grad_()])


def test_gradients_pass_through_a_fallback():
    def f(x):
        return ops.positives(x.detach()).sum() * ops.scaled(x.sin(), 3.0).tanh()

    compiled = lw.script(f)
    for _ in range(3):
        x = X.clone().requires_grad_()
        got, want = (torch.autograd.grad(g(x).sum(), x) for g in (compiled, f))
        torch.testing.assert_close(got, want)


@pytest.mark.slow
def test_an_error_comes_after_the_writes_before_it_and_names_the_line():
    def f(x, log, by):
        x += 1
        log.append(x.sum())
        return ops.scaled(x, by) * 2

    compiled = agree(f, [X, [], -1.0], [X, [], 2.0], [X, [], -3.0], [X, [], 1.0])
    with pytest.raises(ValueError, match=r"(?s)negative.*return ops.scaled"):
        compiled(X.clone(), [], -1.0)


def test_a_fallback_that_always_raises_is_not_compiled_for_ever(monkeypatch):
    from lampwork.dispatch.regions import Region

    def cut(x):
        return next(iter(map(float, ["nonsense"])), x) * x

    for function in (lambda x: ops.scaled(x + 1, -1.0) * 2, cut):
        compiled = lw.script(function)
        for attempt in range(8):
            if attempt == 5:
                monkeypatch.setattr(Region, "compile", None)
            with pytest.raises(ValueError, match=r"negative|nonsense"):
                compiled(X)
        monkeypatch.undo()


class Helped(nn.Module):
    """`helper` is one of the methods below, which all run in Python."""

    def __init__(self, name):
        super().__init__()
        self.name, self.calls, self.kept, self.scale = name, 0, None, 2.0
        self.register_buffer("state", torch.ones(3))

    def forward(self, x):
        y = x * self.scale + self.state
        for step in range(int(x[0, 0].abs()) + 1):
            z = self.helper(y)
            if isinstance(z, torch.Tensor):
                z += step
                y = y + z.sum() * 0.01
            y.mul_(0.5)
        return y * self.scale + self.state.sum(), z

    @torch.jit.ignore
    def helper(self, y):
        self.calls += 1
        return getattr(self, self.name)(y)

    def computes(self, y):
        return y.tanh()

    def returns_its_argument(self, y):
        return y

    def returns_a_view(self, y):
        return y[0]

    def returns_its_state(self, y):
        return self.state

    def keeps_its_argument(self, y):
        before, self.kept = self.kept, y
        return y * 0 if before is None else before * 1

    def changes_its_state(self, y):
        self.state.add_(1)
        return 3

    def rebinds_its_state(self, y):
        self.state = self.state + 1
        self.scale += 1

    def resizes_its_state(self, y):
        if self.calls % 5 == 0:
            self.state.data = torch.full((3,), float(self.calls))

    def reshapes_its_argument(self, y):
        if self.calls % 4 == 3:
            y.unsqueeze_(0)

    def changes_its_mind(self, y):
        return [y * 2, y.double(), None, (y + 1, "text"), y.T * 1][self.calls // 3 % 5]


STEADY = ["computes", "returns_its_argument", "returns_a_view", "returns_its_state"]
STEADY += ["keeps_its_argument", "changes_its_state"]
UNSTEADY = ["rebinds_its_state", "resizes_its_state", "reshapes_its_argument", "changes_its_mind"]


@pytest.mark.slow
@pytest.mark.parametrize("name", STEADY + UNSTEADY)
def test_python_may_do_anything(name):
    agree(Helped(name), [X], [X * 2], is_whole=True if name in STEADY else None)


class Late(nn.Module):
    """`deed` is done only once native code has taken over from the interpreter."""

    def __init__(self, deed, forward):
        super().__init__()
        self.calls, self.deed, self.run, self.losses = [0], [deed], forward, []

    def forward(self, x):
        return self.run(self, x)

    @torch.jit.ignore
    def helper(self, y):
        self.calls[0] += 1
        return self.deed[0](self, y, self.calls[0] > 2)


def with_a_view(self, x):
    y = x * 2
    row, column = y[0], x[:, 1]
    self.helper(y)
    y += 1
    return y, row * 1, column * 1


def writes_the_result(self, x):
    return self.helper(x * 2).add_(1) * 2


def inside_no_grad(self, x):
    with torch.no_grad():
        self.helper(x * 2)
        inside = torch.is_grad_enabled()
    return inside, torch.is_grad_enabled()


def swaps_memory(self, y, is_late):
    if is_late:
        y.data = y * 7


def gives_an_inference_tensor(self, y, is_late):
    with torch.inference_mode(is_late):
        return y * 2


def turns_gradients_on(self, y, is_late):
    torch.set_grad_enabled(is_late)


def saves_for_a_backward(self, y, is_late):
    loss = (torch.ones(3, requires_grad=True) * y).sum()
    earlier, self.losses[:] = self.losses[:], [loss]
    if is_late:
        earlier[0].backward()


@pytest.mark.parametrize(
    ("deed", "forward"),
    [
        (swaps_memory, with_a_view),
        (saves_for_a_backward, with_a_view),
        (gives_an_inference_tensor, writes_the_result),
        (turns_gradients_on, inside_no_grad),
    ],
)
def test_what_python_does_later_is_seen(deed, forward):
    agree(Late(deed, forward), [X], [-X], is_whole=None)


@torch.library.custom_op("lampwork_calls::grown", mutates_args=("x",))
def grown(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    if count:
        x.resize_(int(count)).fill_(2)
    return count * 1


def test_an_operator_may_resize_what_it_writes_and_give_something_else():
    def f(x, count):
        y = x + 1
        return ops.grown(y, count), y * 2

    agree(f, *([X, torch.tensor(count)] for count in (0, 0, 0, 500)), is_whole=None)


def test_python_may_call_the_program_again():
    @torch.jit.ignore
    def again(x, depth):
        return compiled(x, depth - 1) if depth else x * 2

    def f(x, depth):
        y = x + 1
        return again(y * 2, depth) + y

    compiled = lw.script(f)
    for _ in range(3):
        torch.testing.assert_close(compiled(X, 2), 23 * X + 39)


def test_a_list_that_python_keeps_or_changes_is_the_same_list():
    held = [1]

    @torch.jit.ignore
    def shared():
        return held

    @torch.jit.ignore
    def grow(items):
        items.append(2)

    def f(x):
        mine = [x * 2]
        grow(mine)
        shared().append(len(mine))
        return mine

    compiled = lw.script(f)
    for _ in range(4):
        assert_same(compiled(X), [X * 2, 2])
    assert held == [1, 2, 2, 2, 2]


def test_prints_keep_their_order(capsys):
    def f(x):
        for step in range(int(x[1, 1])):
            print(step, x.sum(), sep="|")
            x = x * 2
        return x

    f(X)
    want = capsys.readouterr().out
    report = lw.explain(lw.script(f), X)
    assert capsys.readouterr().out == want
    assert len(report.graphs) == 1
    assert [fallback.operator for fallback in report.fallbacks] == ["prim::Print"]


def test_nothing_is_kept_alive():
    compiled = lw.script(between)
    for _ in range(3):
        x = X.clone()
        references = weakref.ref(x), weakref.ref(compiled(x))
        del x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 5), nn.Linear(5, 4)])

    def forward(self, x):
        for layer in self.layers:
            y = layer(x)
            x = torch.igamma(y.exp(), y * y) + torch.igammac(layer.bias.exp(), y * y) + y
        return x


def saved(model):
    lw.save(lw.script(model), file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "way",
    [
        lw.freeze,
        saved,
        lambda model: lw.trace(model, (X,)),
        lambda model: torch.compile(model, backend="lampwork"),
    ],
    ids=["freeze", "saved", "trace", "backend"],
)
def test_every_way_in_calls_its_fallbacks(way, mode):
    model = Layered().eval()
    with torch.no_grad():
        compiled = way(model)
    with mode(), watching() as variants:
        for _ in range(3):
            torch.testing.assert_close(compiled(X), model(X))
    assert any(variant.calls for variant in variants)


def test_threads_each_have_their_own_call():
    compiled = lw.script(sizes_follow_data)
    inputs = [torch.linspace(-1, n % 7, 12) for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(compiled, inputs)), list(map(sizes_follow_data, inputs)))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        y = ops.scaled(self.norm(self.linear(x)), 2.0)
        self.total += y[0]
        self.total[1] = 0
        return y + self.total


def test_the_interpreted_first_call_leaves_frozen_weights_constant():
    model = Counting().eval()
    frozen = lw.freeze(model)
    with torch.no_grad():
        for _ in range(4):
            torch.testing.assert_close(frozen(X), model(X))
        executor, arguments = frozen.executor_for((X,), {})
        program = executor.compile(*arguments).native.lowered
    assert len(program.parameters) == 3  # The input, the total and the handle on the host.
