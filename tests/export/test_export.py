import copy
import ctypes
import subprocess
from typing import Optional

import numpy as np
import pytest
import torch
from exported_models import (
    INVALID_ARGUMENT,
    NOT_COVERED,
    OUT_OF_MEMORY,
    RAISED,
    Failed,
    Linked,
    needs,
    silero_archive,
)
from torch import Tensor, nn

import lampwork as lw
from lampwork.export import AnyNumber, AnyTensor, DType, Signature, Symbol, export_object

pytestmark = needs("cc")

N, M = Symbol("n"), Symbol("m")


def floats(*sizes):
    return AnyTensor(DType.FLOAT32, sizes)


def forward(*args, **kwargs):
    return Signature("forward", args, kwargs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def link(tmp_path):
    def link(program, *signatures):
        return Linked(export_object(lw.script(program), signatures), tmp_path)

    return link


def assert_same(got, expected):
    if isinstance(expected, tuple | list) and isinstance(got, tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, Tensor):
        torch.testing.assert_close(torch.from_numpy(got.copy()), expected)
    else:
        assert np.array_equal(got, expected)


def replay(linked, module, calls):
    instance, eager = linked(), copy.deepcopy(module)
    for method, *args in calls:
        expected = getattr(eager, method)(*copy.deepcopy(args))
        assert_same(getattr(instance, method)(*args), expected)


def test_a_symbolic_size_takes_every_value(link):
    network = nn.Sequential(nn.Linear(5, 70), nn.GELU(), nn.LayerNorm(70), nn.Linear(70, 3)).eval()
    linked = link(network, forward(floats(N, 5)))
    replay(linked, network, [("forward", torch.randn(n, 5)) for n in (0, 1, 2, 7, 128, 1001)])
    assert not linked.gaps


def test_calls_that_are_not_covered_are_refused(link):
    def scaled(x, y, k: int):
        return (x + y) * k

    instance = link(scaled, forward(floats(N, 3), floats(N, 3), 2))()
    x = torch.randn(4, 3)
    for args in ((x, x[:2], 2), (x, x[:1], 2), (x, x, 3), (x.view(3, 4), x.view(3, 4), 2)):
        with pytest.raises(
            Failed, match=r"forward\(float32\[n, 3\], float32\[n, 3\], 2\)"
        ) as error:
            instance.forward(*args)
        assert error.value.code == NOT_COVERED
    assert "x of sizes [3, 4], y of sizes [3, 4], k = 2" in str(error.value)
    assert_same(instance.forward(x, x, 2), scaled(x, x, 2))


def test_null_pointers_and_negative_sizes(link):
    def twice(x):
        return x * 2

    linked = link(twice, forward(floats(N)))
    instance, call = linked(), linked.function("forward")
    data, one = (ctypes.c_float * 1)(), ctypes.c_int64 * 1
    assert call(None, data, one(1), None, None) == INVALID_ARGUMENT
    for args in ((None, one(1)), (data, None), (data, one(-1))):
        assert call(instance.handle, *args, None, None) == INVALID_ARGUMENT
    assert call(instance.handle, data, one(1 << 60), None, None) == NOT_COVERED
    assert call(instance.handle, None, one(0), None, None) == 0
    with pytest.raises(Failed, match="from 1 to 256, not 0"):
        instance.set_threads(0)


def test_numbers_in_and_out(link):
    def numbers(x, count: int, scale: float, flip: bool):
        y = -x if flip else x
        return y * scale + count, count * 2, scale / 2, bool(y.sum() > 0), 7, None

    open_numbers = map(AnyNumber, (int, float, bool))
    instance, x = link(numbers, forward(floats(3), *open_numbers))(), torch.randn(3)
    for args in ((0, 0.0, False), (-9, 2.5, True), (1 << 20, -1.0, False), (1, 1.0, True)):
        assert_same(instance.forward(x, *args), numbers(x, *args)[:-1])


def test_results_are_dense_whatever_their_strides(link):
    def views(x):
        y = x + 1
        return (
            x,
            x.t(),
            y[:, ::2],
            y.t(),
            y[0].expand(2, 3, -1),
            y.sum(),
            (y > 1).t(),
            y.double().t(),
        )

    instance, x = link(views, forward(floats(N, 5)))(), torch.randn(4, 5)
    results, expected = instance.forward(x), views(x.clone())
    x.zero_()
    assert_same(results, expected)


def test_sizes_and_lists_that_depend_on_data(link):
    def positive(x):
        found: list[int] = []
        for i in range(x.size(0)):
            if x[i] > 0:
                found.append(i)
        return x[x > 0], found

    instance = link(positive, forward(floats(50)))()
    for x in (torch.randn(50), -torch.ones(50)):
        assert_same(instance.forward(x), positive(x))


def test_containers_become_a_parameter_for_each_item(link):
    def combine(inputs: dict[str, Tensor], pair: list[Tensor], *, mode: str):
        total = inputs["a"] + pair[0] if mode == "add" else inputs["a"]
        return {"total": total, "rest": inputs["b"] * pair[1]}

    linked = link(combine, forward({"a": floats(2), "b": floats(2)}, [floats(2)] * 2, mode="add"))
    a, b, c, d = torch.randn(4, 2)
    assert_same(linked().forward(a, b, c, d), (a + c, b * d))
    assert all(f"*{name}," in linked.header for name in ("inputs_b", "pair_1", "result_rest"))


def test_an_argument_that_is_changed_in_place(link):
    def accumulate(total, x):
        total.add_(x.flip(0))

    linked = link(accumulate, forward(floats(N), floats(N)))
    assert "    float *total" in linked.header and "const float *x" in linked.header
    total, x = torch.ones(9), torch.randn(9)
    linked().forward(total, x)
    assert_same(total.numpy(), 1 + x.flip(0))
    with pytest.raises(Failed) as error:
        linked().forward(x, x)
    assert error.value.code == NOT_COVERED


def test_other_dtypes_and_ranks_get_functions_of_their_own(link):
    def twice(x):
        return x * 2

    x, y = torch.randn(3), torch.arange(4).view(2, 2)
    instance = link(twice, forward(x), forward(y))()
    assert_same((instance.forward(x), instance.forward_2(y)), (x * 2, y * 2))


def test_a_result_may_be_the_next_argument(link):
    cell = nn.Linear(6, 6)
    instance, expected = link(cell, forward(floats(6)))(), torch.randn(6)
    hidden = expected.numpy()
    for _ in range(4):
        hidden, expected = instance.forward(hidden), cell(expected)
    assert_same(hidden, expected)


class Checked(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x, index: int):
        self.calls += 1
        if x.sum() < 0:
            raise ValueError(f'100%s "bad" \\00 é {index} after {self.calls}')
        return x[index], self.calls


def test_an_error_keeps_its_text_its_line_and_earlier_writes(link):
    instance = link(Checked(), forward(floats(3), AnyNumber(int, 1)))()
    with pytest.raises(Failed) as error:
        instance.forward(-torch.ones(3), 2)
    assert error.value.code == RAISED
    assert str(error.value).startswith('ValueError: 100%s "bad" \\00 é 2 after 1\n')
    assert "test_export.py:" in str(error.value)
    with pytest.raises(Failed, match=r"(?s)IndexError.*x\[index\]"):
        instance.forward(torch.ones(3), 55)
    assert instance.forward(torch.ones(3), -1)[1] == 3


def test_running_out_of_memory(link):
    def huge(x, count: int):
        return x.expand(count, 1024)

    instance = link(huge, forward(floats(1), AnyNumber(int)))()
    with pytest.raises(Failed) as error:
        instance.forward(torch.ones(1), 1 << 36)
    assert error.value.code == OUT_OF_MEMORY
    assert instance.forward(torch.ones(1), 3).shape == (3, 1024)


class Memory(nn.Module):
    last: Optional[Tensor]  # noqa: UP045

    def __init__(self):
        super().__init__()
        self.last, self.cache, self.steps = None, torch.zeros(0, 3), 0
        self.register_buffer("total", torch.arange(6.0).view(2, 3))
        self.first_row = self.total[0]

    def forward(self, x):
        change = x if self.last is None else x - self.last
        self.last = x
        self.cache = torch.cat([self.cache, change[None]])
        self.steps += 1
        self.total.add_(x)
        return self.cache.sum(0) + self.first_row, self.steps, self.total

    @torch.jit.export
    def forget(self):
        self.last, self.cache = None, torch.zeros(0, 3)


def test_state_lasts_grows_and_can_be_reset(link):
    module = Memory()
    linked = link(module, forward(floats(3)), Signature("forget"))
    steps = [("forward", torch.randn(3)) for _ in range(40)]
    replay(linked, module, [*steps, ("forget",), *steps[:3], ("forget",), ("forget",), *steps[:2]])
    assert module.steps == 0 and module.total[0, 0] == 0


def test_instances_share_nothing_and_keep_no_pointer(link):
    linked, eager = link(Memory(), forward(floats(3))), Memory()
    one, other, buffer = linked(), linked(), torch.empty(3)
    for x in torch.randn(5, 3):
        results = one.forward(buffer.copy_(x))
        other.forward(buffer.fill_(9))
        assert_same(results, eager(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(3, 4)
        self.state = (torch.zeros(1, 4), torch.zeros(1, 4))
        self.kept = torch.zeros(0)

    def forward(self, x):
        self.state = self.cell(x, self.state)
        before = self.kept.sum()
        self.kept = x[x > 0]
        return self.state[0], before


def test_state_in_a_tuple_and_of_a_size_that_depends_on_data(link):
    module = Recurrent().eval()
    calls = [("forward", torch.randn(1, 3)) for _ in range(40)]
    replay(link(module, forward(floats(1, 3))), module, calls)


class Keyed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = {5: torch.ones(2), 9: 3}

    def forward(self, x):
        self.table = {5: self.table[5] + x, 9: self.table[9] * 2}
        return self.table[5], self.table[9]


def test_state_in_a_dict(link):
    replay(link(Keyed(), forward(floats(2))), Keyed(), [("forward", torch.randn(2))] * 20)


def test_a_trace_covers_the_paths_that_it_has_seen(tmp_path):
    def signed(x):
        return x.sin() if x.sum() > 0 else x.cos()

    x = torch.rand(4)
    instance = Linked(export_object(lw.trace(signed, x), [forward(x)]), tmp_path)()
    assert_same(instance.forward(x), signed(x))
    with pytest.raises(Failed) as error:
        instance.forward(-x)
    assert error.value.code == NOT_COVERED


def test_threads_give_the_same_result(link):
    layer, x = nn.Linear(256, 256), torch.randn(600, 256)
    instance = link(layer, forward(x))()
    alone = instance.forward(x).copy()
    instance.set_threads(3)
    assert np.array_equal(instance.forward(x), alone)
    assert_same(alone, layer(x))


@pytest.mark.slow
def test_silero_follows_torchscript_through_every_state(tmp_path):
    path = str(silero_archive())
    signatures = [forward(floats(1, 512), 16000), forward(floats(2, 256), 8000)]
    exported = export_object(lw.load(path), [*signatures, Signature("reset_states")])
    wide, narrow = ("forward", torch.randn(1, 512), 16000), ("forward", torch.randn(2, 256), 8000)
    calls = [wide, wide, narrow, narrow, wide, ("reset_states",), narrow, ("reset_states",), wide]
    replay(Linked(exported, tmp_path), torch.jit.load(path), calls)


def test_a_size_that_shapes_the_code_is_reported(link):
    def pieces(x):
        return torch.stack(x.tensor_split(len(x))[::-1])

    linked = link(pieces, forward(floats(Symbol("n", 9), 2)))
    assert any("float32[17, 2]" in call for call in linked.gaps)
    x = torch.randn(9, 2)
    assert_same(linked().forward(x), pieces(x))
    with pytest.raises(Failed):
        linked().forward(torch.randn(17, 2))


def test_what_needs_the_interpreter_is_refused_with_its_line():
    def factors(x):
        return torch.linalg.ldl_factor(x)

    with pytest.raises(lw.CompileError, match=r"(?s)ldl_factor.*test_export.py:\d+.*interpreter"):
        export_object(lw.script(factors), [forward(floats(3, 3))])


@pytest.mark.parametrize(
    ("signatures", "name", "message"),
    [
        ([forward(floats(2, 4))], "model", "always raises RuntimeError"),
        ([Signature("missing")], "model", "no method `missing`"),
        ([forward(floats(*map(Symbol, "abcdefg")))], "model", "more than 6"),
        ([forward(floats(3))], "my-model", "try my_model"),
        ([forward(floats(3))], "pthread", "pthread_create is taken"),
    ],
)
def test_refusals(signatures, name, message):
    with pytest.raises(lw.CompileError, match=message):
        export_object(lw.script(nn.Linear(3, 2)), signatures, name)


class Awkward(nn.Module):
    @torch.jit.export
    def create(self, double, double_sizes, é, result: dict[str, Tensor], text: str):
        return double + double_sizes + é + result["*/ #error\\"]


@needs("c++")
def test_the_users_text_stays_text_in_the_header(tmp_path):
    args = [floats(2), floats(2), floats(2), {"*/ #error\\": floats(2)}, "*/ ??/\n#error /*"]
    exported = export_object(lw.script(Awkward()), [Signature("create", args)])
    for compiler, language in (("cc", "c"), ("c++", "c++")):
        check = [compiler, "-fsyntax-only", "-Wall", "-Wpedantic", "-Werror", "-x", language, "-"]
        subprocess.run(check, input=exported.header.encode(), check=True)
    x = torch.randn(2)
    assert_same(Linked(exported, tmp_path)().create_2(x, x, x, x), 4 * x)


def test_the_same_model_gives_the_same_bytes():
    model = lw.script(nn.Linear(7, 33))
    first, second = (export_object(model, [forward(floats(5, 7))]) for _ in range(2))
    assert first == second


def test_only_the_declared_ranges_are_compiled(tmp_path):
    def attend(x, k: int):
        weights = (x @ x.transpose(1, 2)).softmax(-1)
        return weights @ x * k if x.size(1) <= 40 else x.sum(1, keepdim=True)

    exported = export_object(lw.script(attend), "float32[b=1..5,n=2..40,8], int(-1..3)")
    assert (exported.variants, exported.gaps) == (2, {})
    instance = Linked(exported, tmp_path)()
    for b, n, k in [(1, 2, -1), (5, 5, 0), (2, 40, 3), (3, 17, 1)]:
        x = torch.randn(b, n, 8)
        assert_same(instance.forward(x, k), attend(x, k))
    for b, n, k in [(6, 2, 1), (1, 41, 1), (2, 2, 4)]:
        with pytest.raises(Failed, match=r"b=1\.\.5") as error:
            instance.forward(torch.randn(b, n, 8), k)
        assert error.value.code == NOT_COVERED
