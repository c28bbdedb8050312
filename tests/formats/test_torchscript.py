"""Archives are made with torch.jit.save, and torch.jit.load is the oracle."""

import enum
import io
import pickle
import random
import subprocess
import sys
import zipfile
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

import lampwork as lw

X = torch.arange(6.0).view(2, 3)


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Pair(NamedTuple):
    count: int
    values: Tensor


class Tally:
    def __init__(self, count: int):
        self.count = count

    def next(self):
        self.count += 1
        return self.count


def add_one(module, args: tuple[Tensor]) -> Tensor:
    return args[0] + 1


def double(module, args: tuple[Tensor], output: Tensor) -> Tensor:
    return output * 2


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
        self.register_buffer("from", torch.ones(1).expand(3))
        self.register_buffer("shifted", torch.arange(6.0)[2:5])
        self.colour, self.table, self.calls = Colour.BLUE, {"a": [1.5]}, 0
        self.register_forward_pre_hook(add_one)
        self.register_forward_hook(double)

    def forward(self, x):
        self.calls += 1
        return self.body(x) + getattr(self, "from") + self.shifted

    @torch.jit.export
    def language(self, x, n: int, ratio: float = 2.0, either: int | str = "é"):
        with torch.no_grad():
            y = x[0, 1:, None].clone()
        y[0] = 2
        sizes = x.size() + [1]  # noqa: RUF005
        sizes.append(n)
        while n < 9:
            n += 2
            if n == 7:
                break
        pair = Pair(Tally(n).next(), x)
        text = either if isinstance(either, str) else "number"
        numbers: list[float] = x[0].tolist()
        colours = self.colour == Colour.RED, self.colour.name, self.table["a"]
        scalars = n**2, round(ratio), ratio, float("-inf"), n / 2, x.size() == [2, 3]
        return y, sizes, pair.count, text, numbers, colours, scalars


def saved(module, **options):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module), file, **options)
    return file.getvalue()


def load(data, **options):
    return lw.load(io.BytesIO(data), **options)


def replaced(data, **members):
    """The archive with each member whose name ends in a key passed through that key's function."""
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            edit = next((f for end, f in members.items() if name.endswith(end)), bytes)
            new.writestr(name, edit(old.read(name)))
    return out.getvalue()


class Identity(nn.Module):
    def forward(self, x):
        return x


def with_code(expression, version=10):
    def code(text):
        return text.replace(b"return x", f"return {expression}".encode())

    return replaced(saved(Identity()), **{".py": code, "version": lambda _: b"%d" % version})


@pytest.fixture(scope="module")
def archive():
    torch.manual_seed(0)
    return saved(Everything().eval(), _extra_files={"note": "hello"})


def test_agrees_with_torch(archive):
    ours, theirs = load(archive), torch.jit.load(io.BytesIO(archive))
    assert_close(ours(X), theirs(X))
    assert_close(ours.forward(x=X), theirs.forward(X))
    for args in [(X, 1), (X, 2, 3, 4)]:
        got, want = ours.language(*args), theirs.language(*args)
        assert_close(got[0], want[0])
        assert repr(got[1:]) == repr(want[1:])
    assert_close(ours.state_dict(), theirs.state_dict())
    assert (ours.calls, ours.training, getattr(ours, "from").stride()) == (2, False, (0,))


def test_behaves_as_a_module(archive):
    extra = {"note": ""}
    module = load(archive, map_location=torch.device("cpu"), _extra_files=extra)
    assert extra == {"note": b"hello"}
    want = module(X)
    outer = nn.Sequential(module).double()
    assert_close(outer(X.double()), want.double())
    assert_close(lw.script(outer)(X.double()), want.double())
    assert [child.training for child in outer.train().modules()] == [True] * 5
    outer(X.double()).sum().backward()
    assert [type(p) for p in outer.parameters() if p.grad is not None] == [nn.Parameter] * 2
    frozen = lw.freeze(module.eval().float())
    module.calls = 10
    assert_close(frozen(X), want)
    assert not frozen(X).requires_grad


def test_changed_weights_are_seen():
    module = load(saved(nn.Linear(3, 1)))
    with torch.no_grad():
        module(X)
        module.load_state_dict({"weight": torch.ones(1, 3), "bias": torch.zeros(1)})
        assert module(X).tolist() == [[3], [12]]


def test_numpy_in_gives_numpy_out(archive):
    module = load(archive)
    assert_close(torch.from_numpy(result := module(X.numpy())), module(X))
    assert isinstance(result, np.ndarray)


def test_loads_without_importing_torch(archive, tmp_path):
    (tmp_path / "model.pt").write_bytes(archive)
    program = (
        "import sys, lampwork\n"
        "module = lampwork.load(sys.argv[1]).train()\n"
        "state = module.to('float64').state_dict()\n"
        "module.load_state_dict({name: array + 1 for name, array in state.items()})\n"
        "print(module.shifted, module.shifted.dtype, len(list(module.parameters())),\n"
        "      module.body.training, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, tmp_path / "model.pt"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output == "[3. 4. 5.] float64 2 True False\n"


def test_traced_numbers_promote_as_numbers():
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(lambda x: (x > 2) * 2.5, X), file)
    assert_close(load(file.getvalue())(X), (X > 2) * 2.5)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 4)
        self.lstm = nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(self.linear(x))


@pytest.mark.filterwarnings("ignore:(?s).*quantiz")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamically_quantized_layers(dtype):
    torch.manual_seed(0)
    data = saved(torch.ao.quantization.quantize_dynamic(Recurrent(), dtype=dtype))
    x = torch.randn(2, 6, 3)
    assert_close(load(data)(x), torch.jit.load(io.BytesIO(data))(x))


def test_ints_wrap():
    data = with_code("torch.full([1], torch.mul(torch.add(torch.len(x), 4611686018427387905), 6))")
    assert_close(load(data)(X), torch.jit.load(io.BytesIO(data))(X))


@pytest.mark.parametrize(
    ("expression", "version"),
    [
        ("torch.div(x, 2)", 3),
        ("torch.div(x, 2)", 4),
        ("torch.div(torch.to(x, 6), 2)", 3),
        ("torch.full([2], 3)", 4),
        ("torch.full([2], 3)", 5),
        ("torch.linspace(0, 1)", 7),
        ("torch.logspace(0, 1)", 8),
    ],
)
def test_old_operator_meanings(expression, version):
    data, x = with_code(expression, version), torch.tensor([-7, 7])
    assert_close(load(data)(x), torch.jit.load(io.BytesIO(data))(x))


def test_old_stft_gives_pairs():
    x = torch.arange(16.0)
    want = torch.view_as_real(torch.stft(x, 8, center=False, window=x[:8], return_complex=True))
    assert_close(
        load(with_code("torch.stft(x, 8, None, None, torch.slice(x, 0, 0, 8))", 3))(x), want
    )


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ('(torch.from_file("f"), torch.save(x, "f"))', "aten::from_file"),
        ("ops.py.attribute(x, x)", "py::attribute"),
        ("ops.prim.PythonOp(x)", "prim::PythonOp"),
        ("self.__class__", "may not use the attribute"),
        ('getattr(self, "__dict__")', "may not use the attribute"),
        ("x.numpy()", "its own classes only"),
        ("x.grad_fn", "its own classes only"),
        ('open("f")', "may not call `open`"),
        ("[lambda: 1]", "not supported"),
        ("x +", "cannot be parsed"),
    ],
)
def test_code_cannot_reach_python(expression, message):
    with pytest.raises((lw.CompileError, TypeError), match=message):
        load(with_code(expression))(X)


def test_an_unknown_operator_matters_only_when_it_is_reached():
    module = load(with_code("x if torch.len(x) else ops.absent.library(x)"))
    assert_close(module(X), X)
    assert not lw.explain(module, X).fallbacks
    with pytest.raises(lw.CompileError, match=r"(?s)`absent::library` is unknown.*in forward"):
        module(X[:0])


def test_format_has_no_fields_but_braces():
    assert load(with_code('torch.format("{0.__class__} {}", 1)'))(X) == "{0.__class__} 1"


def with_pickle(pickled):
    return lambda data: replaced(data, **{"data.pkl": lambda _: pickled})


def checkpoint():
    file = io.BytesIO()
    torch.save({"weight": X}, file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: checkpoint(), "torch.save checkpoint"),
        (lambda data: b"\x08\x08\x12\x07pytorch", "ONNX"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda data: replaced(data, version=lambda _: b"11"), "format version is 11"),
        (lambda data: replaced(data, **{"data/1": lambda old: old[:8]}), "reaches element"),
        (with_pickle(b"cbuiltins\nprint\n)R."), "no Python"),
        (with_pickle(b")" + b"\x85" * 200 + b"."), "nests"),
        (with_pickle(b")" + b"q\0h\0\x86" * 60 + b"."), "too large"),
        (with_pickle(pickle.dumps((), 2)), "not hold a module"),
    ],
)
def test_bad_files_are_refused_with_the_cause(archive, make, message):
    with pytest.raises(lw.CompileError, match=message):
        load(make(archive))


@pytest.mark.parametrize("member", ["data.pkl", ".py", None])
def test_damage_gives_a_module_or_a_refusal(archive, member):
    generator, refused = random.Random(0), 0

    def damage(data):
        position = generator.randrange(len(data))
        return data[:position] + generator.randbytes(1) + data[position + 1 :]

    for _ in range(150):
        try:
            load(replaced(archive, **{member: damage}) if member else damage(archive))
        except lw.CompileError:
            refused += 1
    assert refused > 20


def test_ints_wrap_in_native_code():
    wrapping = "torch.add(torch.mul(torch.mul(int(x), 6364136223846793005), torch.len(x)), 1)"
    data = with_code(
        f"torch.full([1], torch.floordiv(torch.sub({wrapping}, torch.__lshift__(int(x), 9)), 3))"
    )
    ours, theirs = load(data), torch.jit.load(io.BytesIO(data))
    for x in torch.tensor([[3], [-(2**63)], [2**63 - 1]]):
        assert_close(ours(x), theirs(x))
    assert not lw.explain(ours, x).fallbacks


def test_sizes_are_a_list_in_native_code():
    text = """graph(%x : Tensor):
      %want : int[] = prim::Constant[value=[2, 3]]()
      %sizes : int[] = aten::size(%x)
      %same : bool = aten::eq(%sizes, %want)
      return (%same)"""
    for program in (
        load(with_code("torch.eq(torch.size(x), [2, 3])")),
        lw.compile(lw.parse_ir(text)),
    ):
        assert [program(x) for x in (X, X[:, :2], X.t(), X)] == [True, False, False, True]


def test_the_receiver_need_not_be_named_self():
    def rename(text):
        return text.replace(b"def forward(self", b"def forward(this").replace(
            b"= self.", b"= this."
        )

    linear = nn.Linear(3, 1)
    assert_close(load(replaced(saved(linear), **{".py": rename}))(X), linear(X))


def test_the_version_may_be_in_either_place():
    data = with_code("torch.div(x, 2)", 3)
    for place in ("version", ".data/version"):
        moved = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(moved, "w") as new:
            for name in old.namelist():
                root = name.partition("/")[0]
                new.writestr(
                    f"{root}/{place}" if name.endswith("version") else name, old.read(name)
                )
        assert load(moved.getvalue())(torch.tensor([-7])).tolist() == [-3]


def test_gelu_of_any_version():
    assert_close(load(with_code("torch.gelu(x)", 9))(X), nn.GELU()(X))
    assert_close(load(with_code('torch.gelu(x, approximate="tanh")'))(X), nn.GELU("tanh")(X))


def test_tensors_from_another_device_need_a_location():
    def on_gpu(pickled):
        return pickled.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0")

    data = replaced(saved(linear := nn.Linear(3, 1)), **{"data.pkl": on_gpu})
    assert_close(load(data, map_location="cpu")(X), linear(X))
    if not torch.cuda.is_available():
        with pytest.raises(lw.CompileError, match="pass map_location='cpu'"):
            load(data)


def test_an_archive_converts_to_our_own_file(archive):
    lw.save(load(archive), file := io.BytesIO())
    ours, theirs = load(file.getvalue()), torch.jit.load(io.BytesIO(archive))
    assert_close([ours(X), ours.forward(X)], [theirs(X), theirs.forward(X)])
    assert repr(ours.language(X, 1)) == repr(theirs.language(X, 1))
    assert_close(ours.state_dict(), theirs.state_dict())
