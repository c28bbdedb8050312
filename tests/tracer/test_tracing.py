import copy
import dataclasses
import math
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from tracer.traced_calls import Block, agrees, by_rank, kinds, one_row_apart

import lampwork as lw


@pytest.fixture(autouse=True)
def seeded_without_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_graph_shows_operators_as_written():
    traced = lw.trace(Block().eval(), torch.randn(1, 2, 5, 5))
    wanted = {"conv2d", "layer_norm", "scaled_dot_product_attention", "linear"}
    assert {f"aten::{name}" for name in wanted} <= set(kinds(traced.graph))
    assert "Float(1, 8, 3, 3, device=cpu) = aten::conv2d" in str(traced.graph)
    (linear,) = (node for node in traced.graph.walk() if node.kind == "aten::linear")
    assert "self.out(mixed" in linear.source.text


@pytest.mark.slow
def test_other_sizes_need_no_other_trace():
    model = Block().eval()
    traced = lw.trace(model, torch.randn(1, 2, 5, 5))
    graph = traced.graph
    for shape in [(1, 2, 5, 5), (3, 2, 6, 5)]:
        agrees(traced, model, torch.randn(shape))
    assert traced.graph is graph


def test_editing_the_graph_changes_the_next_call():
    x = torch.randn(3)
    traced = lw.trace(lambda x: x.sin(), x)
    traced(x)
    (node,) = (node for node in traced.graph.walk() if node.kind == "aten::sin")
    node.kind = "aten::cos"
    node.touch()
    assert_close(traced(x), x.cos())


@pytest.mark.parametrize("first", [1, 3])
def test_size_one_is_guarded(first):
    traced = lw.trace(one_row_apart, torch.randn(first, 2))
    for rows in (1, 3, 0, 2, 1):
        agrees(traced, one_row_apart, torch.randn(rows, 2))


def test_dynamic_dims_are_traced_at_one_and_beyond():
    traced = lw.trace(one_row_apart, torch.randn(1, 2), dynamic={"x": 0})
    assert "SS(-2)" in str(traced.graph).partition("):")[0]
    alone = lw.compile(traced.graph)
    for rows in (1, 5):
        x = torch.randn(rows, 2)
        assert_close(alone(None, x), one_row_apart(x))


def test_graph_alone_refuses_and_names_the_guard():
    traced = lw.trace(lambda x: x if len(x) < 9 else -x, torch.randn(2), dynamic={0: [0]})
    with pytest.raises(lw.GuardFailed, match=r"(?s)x.size\(0\) < 9.*test_tracing.py"):
        lw.compile(traced.graph)(None, torch.randn(9))


def by_dtype(x):
    return x / 2 if x.dtype == torch.float64 else x + x.is_floating_point()


def by_isinstance(x):
    return x * 2 if isinstance(x.shape[0], int) else x


def by_range(x):
    return sum(x[row] * row for row in range(x.shape[0]))


def by_maths(x):
    return x / math.sqrt(x.size(-1)) + x.numel() ** 0.5 + max(x.shape[0] // 2, 1)


def by_unbinding(x):
    return torch.stack([row * 2 for row in x][::-1])


def by_name(x):
    return x * {"2": 5.0}.get(f"{x.shape[0]}", 7.0)


def through_a_no_op(x):
    return x.float().sum() + x.sum()


def by_legacy_constructor(x):
    return x + torch.Tensor([1.0]) + torch.Tensor(x.shape[0]).zero_().sum()


def by_numpy_on_sizes(x):
    return x.reshape(int(np.prod(x.shape))) * np.float32(2)


def by_recomputed_scale(x):
    line = x.reshape(1, 1, -1)
    return F.interpolate(line, scale_factor=1.5, recompute_scale_factor=True)


def by_older_spellings(x):
    return copy.deepcopy(torch.autograd.Variable(x)).add_(1) * x.data


def with_a_literal(x):
    total = torch.tensor([1.0, x.shape[0]])
    total += x.sum()
    return total, x.max(0), x.max(0).indices, x.shape


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        by_rank, by_dtype, by_isinstance, by_range, by_maths, by_unbinding, by_name,
        through_a_no_op, by_legacy_constructor, by_numpy_on_sizes, by_older_spellings,
        with_a_literal, by_recomputed_scale,
    ],
)  # fmt: skip
def test_is_never_stale(function):
    traced = lw.trace(function, torch.randn(2, 3))
    for x in (torch.randn(2, 3), torch.randn(3), torch.randn(4, 2).double(), torch.randn(2, 3)):
        assert_close(traced(x), function(x))


def test_python_arguments():
    def function(x, count, scale=1.0, mode="add", bias=None, negate=False):
        y = x[:count] + scale if mode == "add" else x[:count] * scale
        return (-y if negate else y) if bias is None else y + bias

    x = torch.randn(9)
    traced = lw.trace(function, (x, 2, 0.5))
    graph = traced.graph
    for count, scale in [(2, 0.5), (3, 1.5), (7, -2.0)]:
        agrees(traced, function, x, count, scale)
    assert traced.graph is graph
    agrees(traced, function, x, 2, 3)
    for options in [{"mode": "mul"}, {"mode": "add"}, {"bias": None}, {"bias": torch.ones(1)}]:
        agrees(traced, function, x, 4, **options)
    for negate in (True, False):
        agrees(traced, function, x, negate=negate, count=4)


def test_one_tensor_given_twice():
    x, y = torch.randn(2, 3)
    agrees(lw.trace(lambda a, b: a - 2 * b, (x, x)), lambda a, b: a - 2 * b, x, y)


def test_branch_on_data_is_guarded():
    def function(x):
        return x.exp() if x.sum() > 0 else x * x.max().item()

    traced = lw.trace(function, torch.ones(3))
    for x in (torch.ones(3), -torch.ones(3), torch.rand(3), -torch.rand(3)):
        agrees(traced, function, x)


def test_branch_on_a_random_number_takes_eagers_path():
    def function(x):
        return x + torch.rand(3) if torch.rand(()) < 0.5 else x

    traced = lw.trace(function, x := torch.ones(3))
    results = []
    for each in (traced, function):
        torch.manual_seed(0)
        results.append([each(x) for _ in range(6)])
    assert_close(*results)
    assert not any("no trace" in each.reason for each in lw.explain(traced, x).fallbacks)


def test_failed_guard_takes_back_earlier_writes():
    def function(x, total):
        total.add_(1)
        x[0] = 5
        return x * 2 if x.sum() > 0 else x - total

    traced = lw.trace(function, (torch.ones(3), torch.zeros(3)))
    for x in (torch.full((3,), -9.0), torch.ones(3)):
        ours, theirs = (x.clone(), torch.zeros(3)), (x.clone(), torch.zeros(3))
        assert_close(traced(*ours), function(*theirs))
        assert_close(ours, theirs)


def test_a_program_that_never_settles_runs_in_python(monkeypatch):
    monkeypatch.setattr("lampwork.api.trace_variants.MOST_TRACES", 4)

    def function(x):
        return x * int(x[0])

    traced = lw.trace(function, torch.zeros(2))
    with pytest.warns(RuntimeWarning, match="lw.script"):
        for value in range(7):
            x = torch.full((2,), float(value))
            assert_close(traced(x), function(x))
    (fallback,) = lw.explain(traced, x).fallbacks
    assert "no trace holds" in fallback.reason


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: torch.from_numpy(x.numpy() * 2), "numpy"),
        (lambda x: x * float(x.sum()), r"\.item\(\)"),
        (lambda x: x.unsqueeze_(0), "new tensor"),
    ],
)
def test_refuses_what_it_cannot_follow(function, advice):
    with pytest.raises(lw.CompileError, match=f"(?s)(?=.*test_tracing.py).*{advice}"):
        lw.trace(function, torch.ones(2))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.calls, self.total = 0, nn.Buffer(torch.zeros(2))

    def forward(self, x):
        self.calls += 1
        self.total += x
        return F.linear(self.total, self.weight) * self.calls


def test_torchscript_callees_keep_their_control_flow_and_state():
    inner, reference = torch.jit.script(by_rank), Counting()
    counting = torch.jit.script(copy.deepcopy(reference))
    traced = lw.trace(lambda x: counting(inner(x)) + counting.bias, torch.ones(2))
    for x in (torch.randn(2), torch.randn(2, 3)):
        assert_close(traced(x), reference(by_rank(x)) + reference.bias)
    assert counting.calls == 2 and lw.explain(traced, x).fallbacks == []


def test_errors_are_eagers_and_leave_nothing_patched():
    before = len, dict(vars(nn.Module)), torch.is_grad_enabled
    with pytest.raises(RuntimeError, match="size"):
        lw.trace(lambda x: x + torch.ones(3), torch.ones(2))
    assert before == (len, dict(vars(nn.Module)), torch.is_grad_enabled)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: lw.trace(by_rank), TypeError),
        (lambda: lw.trace(Block, torch.ones(1)), TypeError),
        (lambda: lw.trace(by_rank, torch.ones(1), fast=True), TypeError),
        (lambda: lw.trace(by_rank, torch.ones(1), dynamic={"y": [0]}), ValueError),
        (lambda: lw.trace(by_rank, torch.ones(1), dynamic={0: [1]}), ValueError),
        (lambda: lw.trace_module(Block(), {"absent": ()}), AttributeError),
    ],
)
def test_bad_requests(call, error):
    with pytest.raises(error):
        call()


Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True, slots=True)
class Summary:
    pair: Pair
    rows: int


def test_nested_inputs_and_outputs():
    def function(batch, *, extra):
        low, high = batch["pair"]
        return {"summary": Summary(Pair(low - extra[0], high), low.shape[0]), "rest": [None, low]}

    def example(rows):
        return {"batch": {"pair": Pair(*torch.randn(2, rows))}, "extra": [torch.randn(rows)]}

    traced = lw.trace(function, example_kwarg_inputs=example(2))
    inputs = example(5)
    result, expected = traced(**inputs), function(**inputs)
    assert (type(result["summary"]), result["summary"].rows) == (Summary, 5)
    assert_close(result["summary"].pair.low, expected["summary"].pair.low)
    assert result["rest"][1] is inputs["batch"]["pair"].low
    assert lw.explain(traced, **inputs).fallbacks == []


@pytest.mark.slow
def test_several_methods_and_freezing():
    model, x = Block().eval(), torch.randn(2, 2, 4, 4)
    traced = lw.trace_module(model, {"forward": x, "embed": (x,)})
    frozen, reference = lw.freeze(traced), copy.deepcopy(model)
    model.conv.weight.mul_(2)
    for compiled, eager in ((traced, model), (frozen, reference)):
        agrees(compiled, eager, x)
        agrees(compiled.embed, eager.embed, x)
    frozen.scale = reference.scale = 5.0
    agrees(frozen, reference, x)
    agrees(lw.trace(model.embed, x), model.embed, x)


def test_numpy_arguments():
    traced = lw.trace(one_row_apart, np.ones((1, 2), np.float32))
    result = traced(np.ones((3, 2), np.float32))
    assert isinstance(result, np.ndarray) and (result == 3).all()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


def with_gradient_rules(x):
    with torch.no_grad():
        scale = x.abs().sum()
    return (Reverse.apply(x) * x.sin() * scale).sum()


def test_gradients_are_eagers_whatever_mode_it_was_traced_in():
    traced = lw.trace(with_gradient_rules, torch.randn(3))
    x = torch.randn(3, requires_grad=True)
    with torch.enable_grad():
        assert_close(*(torch.autograd.grad(f(x), x) for f in (traced, with_gradient_rules)))


def test_other_threads_are_neither_traced_nor_rewound():
    layer, results = nn.Linear(2, 2), []
    is_inside, is_done = threading.Lock(), threading.Lock()
    is_inside.acquire(), is_done.acquire()

    def other():
        with is_inside:
            results.extend([len(layer(torch.ones(3, 2))), torch.rand(3)])
        is_done.release()

    def waits(x):
        x = F.dropout(x) + torch.randn(2) + torch.rand_like(x)
        is_inside.release()
        with is_done:
            return x

    torch.manual_seed(1)
    expected = torch.rand(3), torch.rand(3)
    torch.manual_seed(1)
    (thread := threading.Thread(target=other)).start()
    graph = lw.trace(waits, torch.ones(2)).graph
    thread.join()
    assert "aten::dropout" in kinds(graph) and "aten::linear" not in kinds(graph)
    assert (type(results[0]), results[0]) == (int, 3)
    assert_close((results[1], torch.rand(3)), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (5, 8)),
        (lambda: nn.LSTM(4, 3, batch_first=True), (5, 4)),
        (lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.MaxPool2d(2)), (2, 4, 4)),
        (lambda: nn.Sequential(nn.Unflatten(1, (2, 3)), nn.ReLU(True), nn.GroupNorm(1, 2)), (6,)),
    ],
)
def test_torchs_own_modules(build, shape):
    model = build().eval()
    traced = lw.trace(model, torch.randn(1, *shape))
    agrees(traced, model, torch.randn(3, *shape))


@pytest.mark.slow
def test_encoder_gives_zeros_for_trailing_padding():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1, nn.LayerNorm(4)).eval(), torch.randn(2, 3, 4)
    masks = torch.tensor([[[0, 0, 1], [1, 1, 1]], [[0, 1, 0], [0, 0, 0]]], dtype=torch.bool)
    traced = lw.trace(encoder, (x, None, masks[0]))
    for mask in masks:
        assert_close(traced(x, None, mask), encoder(x, None, mask))


def test_weights_mapped_at_an_odd_address():
    model, x = nn.Linear(5, 3), torch.randn(2, 5)
    mapped = torch.frombuffer(bytearray(61), dtype=torch.float32, offset=1).view(3, 5)
    model.weight = nn.Parameter(mapped.copy_(model.weight))
    agrees(lw.trace(model, x), model, x)


def test_inference_mode_inside():
    traced = lw.trace(torch.inference_mode()(lambda x: x * 2), torch.ones(2))
    with torch.enable_grad():
        assert not traced(torch.ones(2, requires_grad=True)).requires_grad
        assert torch.is_grad_enabled()


def test_a_part_kept_out_of_autocast():
    def function(x):
        with torch.autocast("cpu", enabled=False):
            return x @ x

    x = torch.randn(3, 3)
    traced = lw.trace(function, x)
    agrees(traced, function, x)
    with torch.autocast("cpu"):
        assert_close(traced(x), function(x))


def test_tensors_made_inside_are_new_at_each_call():
    traced = lw.trace(lambda: (torch.Tensor(2).zero_(), torch.Tensor([1.0])), ())
    for tensor in traced():
        tensor.add_(1)
    assert_close(traced(), (torch.zeros(2), torch.ones(1)))


def test_a_caught_error_leaves_no_stale_answer():
    def factor(a):
        try:
            return torch.linalg.cholesky(a)
        except RuntimeError:
            return torch.linalg.cholesky(a + 2 * torch.eye(2))

    traced = lw.trace(factor, -torch.eye(2))
    assert "raised" in str(lw.explain(traced, -torch.eye(2)).fallbacks)
    for a in (-torch.eye(2), torch.eye(2)):
        torch.testing.assert_close(traced(a), factor(a))
