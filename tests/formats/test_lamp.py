"""A .lamp file is data: whatever it says, loading and running it cannot reach Python or memory."""

import io
import json
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import lampwork as lw

FOLDER = Path(__file__).parent / "version_1"
X = np.ones((4, 3), np.float32)
FOUR_FLOATS = np.arange(4, dtype="<f4").view(np.uint8)


def pack(program, storages=None, version="1"):
    text = program if isinstance(program, str) else json.dumps(program)
    metadata = {"lampwork.version": version, "lampwork.program": text}
    return safetensors.numpy.save(storages or {"0": FOUR_FLOATS}, metadata)


def load(data):
    return lw.load(io.BytesIO(data))


def node(op, *inputs, **fields):
    return {"op": op, "inputs": list(inputs), "outputs": [[0, ""]], **fields}


def constant(value):
    return node("prim::Constant", value=value)


def function(*nodes, values=()):
    """A function of `x`, which is value 0, that returns its last node's result."""
    parameters = [{"name": "x", "kind": "positional_or_keyword"}]
    root = {"kind": "function", "name": "f", "captured": 0, "parameters": parameters, "graph": 0}
    graph = {"name": "f", "inputs": [[0, "x"]], "nodes": list(nodes), "outputs": [len(nodes)]}
    return {
        "root": [0],
        "values": [root, *values],
        "graphs": [graph],
        "types": ["Any"],
        "lines": [],
    }


def returning(*values):
    return function(constant([1]), values=values)


def tensor(**changes):
    layout = {"offset": 1, "sizes": [2], "strides": [2]}
    return {"kind": "tensor", "storage": "0", "dtype": "float32", **layout, **changes}


def some_class(kind="object_class", **changes):
    tables = {table: {} for table in ("methods", "getters", "setters", "constants")}
    lists = ("parameters", "buffers", "transient_buffers", "forward_pre_hooks", "forward_hooks")
    return {"kind": kind, "name": "C", "bases": [], **tables, **dict.fromkeys(lists, ()), **changes}


def some_object(**attributes):
    return {"kind": "object", "class": [2], "attributes": attributes}


def nested_blocks(depth):
    block = {"inputs": [], "nodes": [], "outputs": []}
    for _ in range(depth):
        block = {"inputs": [], "nodes": [node("prim::If", 0, blocks=[block])], "outputs": []}
    return block["nodes"][0]


def tuples(count, width):
    chain = [{"kind": "tuple", "items": [[n + 2]] * width} for n in range(count)]
    return [*chain, {"kind": "tuple", "items": []}]


def test_a_file_written_from_the_documentation_runs():
    program = function(constant([1]), node("aten::mul", 0, 1), values=[tensor()])
    assert load(pack(program))(np.ones(2, np.float32)).tolist() == [1, 3]


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (returning(tensor(offset=2)), "reaches element 4"),
        (returning(tensor(strides=[-1])), "negative or too large"),
        (returning(tensor(dtype="float64")), "reaches element"),
        (returning(tensor(dtype="bool")), "other than 0 and 1"),
        (returning(tensor(dtype="index")), "malformed"),
        (returning({"kind": "named", "name": "eval"}), "malformed"),
        (returning({"kind": "list", "items": [[1]]}), "nests"),
        (returning(*tuples(200, 1)), "nests"),
        (returning(*tuples(60, 2)), "too large"),
        (returning({"kind": "frozenset", "items": [[2]]}, *tuples(61, 2)[1:]), "too large"),
        (returning(some_object(__class__=1), some_class()), "reserved"),
        (returning(some_object(), some_class(constants={"__getattr__": 1})), "reserved"),
        (returning(some_object(), {"kind": "named", "name": "Device"}), "wrong kind"),
        (returning(some_object(child=[1]), some_class("module_class")), "nests"),
        (function(node("aten::sorted", 0, 0, keywords=["key"])), "may not pass a function"),
        (function(node("aten::relu", 1)), "not defined"),
        (function(node("prim::CallFunction", 0, graph=0)), "not defined"),
        (function(node("prim::If", 0)), "needs two blocks"),
        (function(nested_blocks(120)), "nest more than 100"),
        ({**function(), "root": 1}, "neither a module nor a function"),
        ("[" * 100_000, "nests too deeply"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_programs_are_refused_at_load(program, message):
    with pytest.raises(lw.CompileError, match=message):
        load(pack(program))


@pytest.mark.parametrize("kind", ["aten::save", "aten::new", "prim::PythonOp", "py::str_format"])
def test_an_operator_that_is_not_allowed_is_an_error_when_it_is_reached(kind):
    taken = {"inputs": [], "nodes": [node(kind, 0)], "outputs": [1]}
    skipped = {"inputs": [], "nodes": [], "outputs": [0]}
    branching = function(node("prim::If", 0, blocks=[taken, skipped]))
    branching["graphs"][0]["outputs"] = [2]
    assert load(pack(branching))(False) is False
    operator = {"kind": "operator", "name": kind, "view": None}
    call = node("prim::CallMethod", 1, 0, name="__call__")
    for program in (branching, function(constant([1]), call, values=[operator])):
        loaded = load(pack(program))
        with pytest.raises(lw.CompileError, match=f"`{kind}` is unknown, or not allowed"):
            loaded(True)


GET = constant([1])
NAMED_CLASS = {"kind": "named", "name": "Device"}
MEMBER = {"kind": "member", "class": [2], "name": "A"}
RECORD = {"kind": "record", "class": [2], "items": [1]}
RECORD_CLASS = some_class("record_class", fields=["a"])


def enum_class(base, **members):
    return some_class("enum_class", base=base, members=members)


def table(**items):
    return {"kind": "dict", "keys": [*items], "items": [*items.values()]}


def built_with_a_special_attribute(cls):
    values = [cls, table(__array_interface__=None), table()]
    return function(GET, constant([2]), constant([3]), node("py::object", 1, 2, 3), values=values)


@pytest.mark.parametrize(
    "program",
    [
        function(node("prim::GetAttr", 0, name="ctypes")),
        function(node("prim::CallMethod", 0, name="tofile")),
        function(node("prim::SetAttr", 0, 0, name="strides")),
        function(constant("base"), node("py::attribute", 0, 1)),
        function(constant("shape"), node("py::assign", 0, 1, 0)),
        function(GET, node("prim::GetAttr", 1, name="parse"), values=[NAMED_CLASS]),
        function(GET, node("prim::CallMethod", 1, name="__call__"), values=[NAMED_CLASS]),
        function(GET, node("py::apply", 1, 0, 0), values=[NAMED_CLASS]),
        function(GET, node("prim::GetAttr", 1, name="graph"), values=[function()["values"][0]]),
        function(
            GET, node("prim::GetAttr", 1, name="__class__"), values=[some_object(), some_class()]
        ),
        function(constant("{0.__class__}"), node("py::format_fields", 1, 0)),
        *(
            function(GET, node("prim::GetAttr", 1, name=name), values=values)
            for name, values in (
                ("format", [MEMBER, enum_class("StrEnum", A="{0.__class__}")]),
                ("format", [MEMBER, enum_class("str Enum", A="{0.__class__}")]),
                ("_member_type_", [MEMBER, enum_class("Enum", A=1)]),
                ("_make", [RECORD, RECORD_CLASS]),
            )
        ),
        function(
            *(GET, constant("Made"), constant([4]), node("aten::copy", 1, 2, 3)),
            values=[some_object(copy=[3]), some_class(), enum_class("Enum"), table(A=1)],
        ),
        built_with_a_special_attribute({"kind": "named", "name": "OrderedDict"}),
        built_with_a_special_attribute(NAMED_CLASS),
        built_with_a_special_attribute(some_class()),
    ],
)
def test_code_cannot_reach_python(program):
    with pytest.raises((TypeError, ValueError), match="a file may"):
        load(pack(program))(X)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pack(function(), version="3"), "version is 3.*upgrade lampwork"),
        (pack(function())[:-1], "truncated"),
        (pack(function())[:40], "truncated"),
        (pack("{"), "damaged"),
        (safetensors.numpy.save({"weight": X}), "weights but no program"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused_with_the_cause(data, message, tmp_path):
    (path := tmp_path / "model.lamp").write_bytes(data)
    with pytest.raises(lw.CompileError, match=message):
        lw.load(path)


def damaged(data, generator):
    """The file with one part of its description replaced by another part, or by a stray value."""
    size = int.from_bytes(data[:8], "little")
    program = json.loads(json.loads(data[8 : 8 + size])["__metadata__"]["lampwork.program"])

    def some_place():
        holder = program
        while True:
            key = generator.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if (
                not isinstance(holder[key], list | dict)
                or not holder[key]
                or generator.random() < 0.1
            ):
                return holder, key
            holder = holder[key]

    (holder, key), (other, other_key) = some_place(), some_place()
    strays = [None, -1, 2**70, 1.5, "", [], {}, [0], generator.randrange(40)]
    holder[key] = generator.choice([json.loads(json.dumps(other[other_key])), *strays])
    return pack(program, safetensors.numpy.load(data))


@pytest.mark.parametrize("name", ["network.lamp", "function.lamp"])
def test_damage_gives_a_program_or_a_refusal(name):
    data, generator, refused = (FOLDER / name).read_bytes(), random.Random(0), 0
    for _ in range(50):
        try:
            load(damaged(data, generator))
        except lw.CompileError:
            refused += 1
    assert 10 < refused < 50
