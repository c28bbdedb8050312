import enum
import inspect
import itertools
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork as lw
from lampwork.ir.dtypes import Device, DType, MemoryFormat
from lampwork.ir.graph import Graph, constant
from lampwork.ir.types import TENSOR, TensorType
from lampwork.ir.verify import verify


def assert_reads(torch_graph):
    def kinds(block):
        for node in block.nodes():
            yield node.kind()
            for nested in node.blocks():
                yield from kinds(nested)

    graph = lw.parse_ir(str(torch_graph))
    verify(graph)
    assert [node.kind for node in graph.walk()] == list(kinds(torch_graph))
    assert str(lw.parse_ir(str(graph))) == str(graph)
    return graph


@pytest.mark.slow
def test_reads_every_function_of_torch_that_scripts():
    count = 0
    for function in [*vars(F).values(), *vars(nn.init).values()]:
        if inspect.isfunction(function):
            try:
                scripted = torch.jit.script(function)
            except Exception:
                continue
            assert_reads(scripted.graph)
            assert_reads(scripted.inlined_graph)
            count += 2
    assert count > 150


STEPS = [
    lambda x: x * 2 + 0.5, lambda x: x.softmax(-1), lambda x: x.t() @ x, lambda x: x[1:, ::2],
    lambda x: x.view(x.size(0), -1) if x.is_contiguous() else x.flip(0), lambda x: x.double(),
    lambda x: torch.cat([x, x], 1), lambda x: x.max(0, keepdim=True)[0], lambda x: x.clamp(-1e-9),
    lambda x: torch.where(x > 0, x, float("-inf")).exp(), lambda x: x[torch.tensor([0, 0])],
    lambda x: F.gelu(x, approximate="tanh"), lambda x: x.chunk(2, 1)[0] + torch.ones(1),
]  # fmt: skip


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_reads_traces_and_computes_what_they_do():
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    for number, (first, second) in enumerate(itertools.product(STEPS, STEPS)):
        traced = torch.jit.trace(lambda x, f=first, g=second: g(f(x)), x, check_trace=False)
        graph = assert_reads(traced.graph)
        if number % (len(STEPS) + 1) == 0:
            torch.testing.assert_close(lw.compile(graph)(x), traced(x))


@pytest.mark.parametrize("x", [torch.arange(4), torch.tensor(3.0)])
def test_a_traced_number_promotes_as_a_number_and_sizes_are_followed(x):
    def function(x):
        flat = (x * 0.5).view(-1)
        return flat.view(flat.size(0), 1)

    graph = assert_reads(torch.jit.trace(function, x).graph)
    graph.outputs[0].type = TENSOR
    lw.run_pass("propagate_shapes", graph)
    assert graph.outputs[0].type.sizes == (x.numel(), 1)
    torch.testing.assert_close(lw.compile(graph)(x), function(x))


class Colour(enum.Enum):
    RED = 1


class Pair(NamedTuple):
    count: int
    values: torch.Tensor


@torch.jit.ignore
def in_python(x: torch.Tensor) -> torch.Tensor:
    return x


def unusual(x, pair: Pair, either: int | str, table: dict[str, list[float]]):
    if isinstance(either, int):
        print(either)
    with torch.no_grad():
        x = torch.jit.wait(torch.jit.fork(torch.neg, in_python(x))).to("cuda:0")
    empty: list[tuple[int, str]] = []
    return x, pair.count, table, Colour.RED, 2j + 1, 'é\n"#', [True], {"a": 1}, float("nan"), empty


def test_reads_unusual_types_and_constants():
    graph = torch.jit.script(unusual).inlined_graph
    torch._C._jit_pass_constant_propagation(graph)
    constants = [node.attributes.get("value") for node in assert_reads(graph).walk()]
    for expected in ['é\n"#', 1 + 2j, [True], {"a": 1}, Device("cuda", 0)]:
        assert expected in constants


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("module", [nn.Linear(2, 3), nn.LSTM(2, 3), nn.BatchNorm1d(2)])
def test_reads_modules(module):
    traced = torch.jit.trace(module.eval(), torch.ones(3, 2))
    assert_reads(traced.inlined_graph)
    assert_reads(torch.jit.freeze(traced).graph)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Tensor", TENSOR),
        ("Float(10, SS(-3), *)", TensorType(DType.FLOAT32, (10, -3, None))),
        ("Byte(device=cuda:1)", TensorType(DType.UINT8, (), (), Device("cuda", 1))),
        ("LongTensor(requires_grad=0)", TensorType(DType.INT64, requires_grad=False)),
        ("Tensor(2, 3, strides=[*, 1])", TensorType(None, (2, 3), (None, 1))),
        ("Tensor(strides=[])", TensorType(None, (), ())),
    ],
)
def test_tensor_types(text, expected):
    graph = lw.parse_ir(f"graph(%x : {text}):\n  return (%x)")
    assert graph.inputs[0].type == expected
    assert f"%x : {text})" in str(graph)


def round_trip(value):
    graph = Graph()
    graph.set_outputs([graph.append(constant(value)).output])
    return lw.parse_ir(str(graph)).nodes()[0].attributes["value"]


@pytest.mark.parametrize(
    "value",
    [
        None, True, 1, 2**70, -0.0, 1e-320, float("-inf"), 0.1 + 0.2, -1.5j, "", "a\\\"'\n#]\0é😀",
        (), (1,), [[1], []], {"a": (1.0, None)}, {}, slice(None, -1, 2), ..., range(3),
        DType.BFLOAT16, MemoryFormat.CHANNELS_LAST, Device("cpu"), (Device("cuda", 1),), KeyError,
        (int, TENSOR), np.array([[0.1, -0.0], [np.nan, 3]], np.float32), np.array(True),
        np.zeros((0, 2), np.int16),
    ],
    ids=repr,
)  # fmt: skip
def test_constants_round_trip(value):
    assert repr(round_trip(value)) == repr(value)


def test_values_without_text_are_named_and_refuse_to_run():
    class Hostile:
        def __repr__(self):
            raise AssertionError

    assert round_trip(Hostile()).text == "<Hostile>"
    weight = torch.randn(100)
    graph = lw.parse_ir(str(torch.jit.trace(lambda x: x + weight, weight.clone()).graph))
    with pytest.raises(lw.CompileError, match=r"<Tensor>.*leaves out"):
        lw.compile(graph)


def doubled(x):
    return x * 2


def with_calls(x, n: int):
    for _ in range(n):
        x = doubled(x).sum(0, keepdim=True)
    if n > 5:
        raise ValueError("too many")
    return x[..., 1:]


def test_scripted_graphs_round_trip_with_their_callees():
    text = str(lw.script(with_calls).graph)
    assert "keepdim=%" in text
    assert "with @doubled = graph(" in text
    graph = lw.parse_ir(text)
    assert str(graph) == text
    x = torch.ones(2, 3)
    torch.testing.assert_close(lw.compile(graph)(x, 2), with_calls(x, 2))
    with pytest.raises(ValueError, match=r"test_parser\.py:\d+"):
        lw.compile(graph)(x, 6)


@pytest.mark.parametrize(
    ("line", "column", "cause"),
    [
        ("%y : Tensor = aten::neg(%z)", 27, "%z is not defined"),
        ("%x : Tensor = aten::neg(%x)", 3, "%x is already defined"),
        ("%y : Tensor = aten::neg(%x %x)", 30, "expected `,` or `\\)`"),
        ("%y : Tensor = neg(%x)", 17, "expected an operator"),
        ("%y : Float(2, strides=[1, 1]) = aten::neg(%x)", 13, "1 sizes have 2 strides"),
        ("%y : Float(-2) = aten::neg(%x)", 14, "a size is a count"),
        ("%y : Tensor = aten::sum(dim=%x, %x)", 35, "a positional argument follows"),
        ("%y : Tensor = prim::If(%x)", 17, "needs two blocks"),
        ("%y : int = prim::Constant[value={[]: 1}]()", 35, "not a valid constant"),
        ('%y : Device = prim::Constant[value="a:b"]()', 17, "does not fit its type"),
        ("%y : Tensor = prim::CallFunction[graph=@f](%x)", 42, "@f is not defined"),
        ("%y : int = prim::Constant[value=" + "[" * 9999, 99, "nested at most"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_errors_give_line_and_column(line, column, cause):
    with pytest.raises(lw.ParseError, match=f"line 2, column {column}: .*{cause}") as caught:
        lw.parse_ir(f"graph(%x : Tensor):\n  {line}\n  return (%x)")
    assert (caught.value.line, caught.value.column) == (2, column)


def test_damaged_text_is_refused_or_valid():
    text = str(lw.script(with_calls).graph)
    refused = 0
    for cut in range(0, len(text), 3):
        for damaged in (text[:cut], text[:cut] + text[cut + 2 :]):
            try:
                verify(lw.parse_ir(damaged))
            except lw.ParseError:
                refused += 1
    assert refused > len(text) // 3


def test_scopes_nesting_and_recursion_are_limited():
    branch = " = prim::If(%c)\nblock0():\n"
    with pytest.raises(lw.ParseError, match="nested at most"):
        lw.parse_ir("graph(%c : bool):\n" + branch * 5000)
    with pytest.raises(lw.ParseError, match="%y is not defined"):
        lw.parse_ir(f"graph(%c):\n{branch}%y = aten::neg(%c)\n-> ()\nblock1():\n-> ()\nreturn (%y)")
    calling = "graph():\n = prim::CallFunction[graph=@f]()\nreturn ()\n"
    with pytest.raises(lw.ParseError, match="@f calls itself"):
        lw.parse_ir(f"{calling}with @f = {calling}")
