"""The graphs that ordinary code becomes, and the errors that other code gets."""

import importlib.util
import random
import warnings

import pytest
import torch
from torch import Tensor

import lampwork as lw
from lampwork.ir.verify import verify
from lampwork.runtime.fallback.interpreter import Interpreter

SCALE = 2.0


def kinds(function):
    return [node.kind for node in function.graph.walk() if node.kind != "prim::Constant"]


def from_text(folder, text):
    path = folder / "program.py"
    path.write_text(text)
    spec = importlib.util.spec_from_file_location("program", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.program


def test_ordinary_code_uses_torchscripts_operators():
    @lw.script
    def program(x: Tensor, y):
        items = [x[0].type_as(y)]
        items.append(y.detach().add_(1))
        return torch.cat(items) if y is None else x.shape[0]

    assert kinds(program) == [
        "aten::select", "aten::type_as", "prim::ListConstruct", "aten::detach", "aten::add_",
        "aten::append", "aten::__is__", "prim::If", "aten::cat", "aten::size", "aten::__getitem__",
    ]  # fmt: skip


def test_raise_and_return_need_no_flags():
    @lw.script
    def program(x: Tensor, n: int):
        if n < 0:
            raise ValueError("negative")
        if n == 0:
            return x
        return x * n

    branches = [node for node in program.graph.walk() if node.kind == "prim::If"]
    assert [len(node.outputs) for node in branches] == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("word", ["if", "elif"])
def test_long_programs_do_not_overflow_the_stack(tmp_path, word):
    returns = "".join(f"    {word if i else 'if'} n == {i}: return {i * i}\n" for i in range(400))
    text = f"def program(n: int):\n{returns}    return {' + '.join(['n'] * 900)}\n"
    program = lw.script(from_text(tmp_path, text))
    assert [program(n) for n in (0, 30, 399, 400)] == [0, 900, 399**2, 400 * 900]


def random_block(generator, depth, in_loop):
    def name():
        return generator.choice("abc")

    def test():
        single = f"{name()} % {generator.randint(2, 4)}"
        return generator.choice([single, f"{single} and {name()} > 3", f"not {single} or n == 2"])

    def nested(header, in_loop):
        return [header, *(f"    {line}" for line in random_block(generator, depth + 1, in_loop))]

    kinds = ["assign"] * 3 + ["return", "raise"] * (depth > 0) + ["break", "continue"] * in_loop
    kinds += ["if", "if", "if", "for", "while"] * (depth < 3)
    lines = []
    for _ in range(generator.randint(1, 4)):
        match kind := generator.choice(kinds):
            case "assign":
                lines.append(f"{name()} = {name()} + {generator.randint(1, 5)}")
            case "return":
                lines += [f"if {test()}: return {name()}"]
            case "raise":
                lines += [f"if {test()}: raise ValueError()"]
            case "break" | "continue":
                return [*lines, kind]
            case "if":
                lines += nested(f"if {test()}:", in_loop)
            case "for":
                lines += nested(f"for {name()} in range(n):", True)
            case "while":
                lines += nested(f"while (fuel := fuel - 1) > 0 and ({test()}):", True)
        if kind in ("if", "for", "while") and generator.random() < 0.4:
            lines += nested("else:", in_loop)
    return [*lines, f"return {name()}"] if generator.random() < 0.15 else lines


def outcome(function, *args):
    try:
        return function(*args)
    except (ValueError, UnboundLocalError) as error:
        return type(error)


@pytest.mark.parametrize("deepest", [2, 16])
def test_random_control_flow_agrees_with_python(tmp_path, monkeypatch, deepest):
    monkeypatch.setattr("lampwork.frontend.lowering.statements._DEEPEST_NESTING", deepest)
    for seed in range(30):
        body = random_block(random.Random(seed), 0, False)
        lines = ["a, b, fuel = n, 1, 9", "if n != 1: c = 2", *body, "return a, b, c"]
        text = "def program(n: int):\n" + "".join(f"    {line}\n" for line in lines)
        (folder := tmp_path / str(seed)).mkdir()
        program = from_text(folder, text)
        verify(graph := lw.script(program).graph)
        for n in range(5):
            assert outcome(Interpreter().run_graph, graph, [n]) == outcome(program, n), text


def test_editing_a_graph_changes_that_function_alone():
    def program(x):
        return x + 1

    edited, other = lw.script(program), lw.script(program)
    assert edited(5) == 6
    (node,) = (node for node in edited.graph.nodes() if node.kind == "aten::add")
    node.kind = "aten::sub"
    node.touch()
    assert (edited(5), other(5)) == (4, 6)


def test_globals_and_cells_are_read_at_each_call(monkeypatch):
    shift = 1
    program = lw.script(lambda x: x * SCALE + shift)
    assert program(torch.ones(())).item() == 3
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    shift = 2
    assert program(torch.ones(())).item() == 7


def defines_class(x):
    class Local:
        pass

    return x


def unknown_operator(x):
    return torch.no_such_op(x)


def unknown_method(x: Tensor):
    return x.no_such_method()


def unknown_name(x):
    return x + nowhere  # noqa: F821


@pytest.mark.parametrize(
    ("function", "fragments"),
    [
        (defines_class, ["a class definition", "class Local:", "outside the function"]),
        (unknown_operator, ["unknown operator `torch.no_such_op`", "return torch.no_such_op(x)"]),
        (unknown_method, ["no_such_method", "return x.no_such_method()"]),
        (unknown_name, ["`nowhere` is not defined", "return x + nowhere"]),
    ],
)
def test_script_refuses_with_the_line(function, fragments):
    with pytest.raises(lw.CompileError) as caught:
        lw.script(function)
    for fragment in [*fragments, "test_lowering.py:"]:
        assert fragment in str(caught.value)


class Special(Exception):
    pass


def product(a, b):
    return a @ b


def fails(x, how: str, n: int):
    if how == "shapes":
        return product(x, x)
    if how == "index":
        return x[n + 5]
    if how == "zero":
        return 1 // n
    if how == "key":
        return {"a": 1}[how]
    if how == "own":
        raise Special(f"n is {n}")
    if how == "unpack":
        _, _, _ = x
    if n:
        late = 1
    assert how != "assert", "told to"
    return late


@pytest.mark.parametrize(
    ("how", "line"),
    [
        ("shapes", "return product(x, x)"),
        ("index", "return x[n + 5]"),
        ("zero", "return 1 // n"),
        ("key", 'return {"a": 1}[how]'),
        ("own", "n is 0"),
        ("unpack", "_, _, _ = x"),
        ("assert", "told to"),
        ("unbound", "return late"),
    ],
)
def test_errors_keep_their_type_and_gain_the_line(how, line):
    args = torch.ones(2, 3), how, 0
    with pytest.raises(Exception) as eager:
        fails(*args)
    with pytest.raises(eager.type) as compiled:
        lw.script(fails)(*args)
    assert line in str(compiled.value)
    assert "in fails" in str(compiled.value)


def test_wrong_arguments_are_a_type_error():
    with pytest.raises(TypeError, match="missing a required argument: 'b'"):
        lw.script(product)(1)


def test_grad_mode_is_set_and_restored_even_by_an_error():
    @torch.no_grad()
    def decorated(x):
        return x * 2

    @lw.script
    def program(x, i: int):
        with torch.no_grad():
            y = x[i] * 2
        return y, decorated(x), x * 2

    x = torch.ones(2, requires_grad=True)
    assert [y.requires_grad for y in program(x, 0)] == [False, False, True]
    with pytest.raises(IndexError):
        program(x, 2)
    assert torch.is_grad_enabled()


def test_autocast_block_is_left_by_an_error():
    @lw.script
    def program(x, y):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return x @ y

    assert program(torch.ones(2, 2), torch.ones(2, 2)).dtype is torch.bfloat16
    with pytest.raises(RuntimeError):
        program(torch.ones(2, 2), torch.ones(3, 3))
    assert not torch.is_autocast_enabled("cpu")


def test_decorators_of_torch_jit_keep_their_meaning():
    seen = []

    @torch.jit.ignore
    def in_python(dtype):
        seen.append((dtype, {1}))

    @torch.jit.unused
    def never(x):
        return {x}

    @lw.script
    def program(x, forbidden: bool):
        in_python(x.dtype)
        if not torch.jit.is_scripting():
            return {x}
        return never(x) if forbidden else x

    program(torch.ones(1), False)
    assert seen == [(torch.float32, {1})]
    with pytest.raises(RuntimeError, match="unused"):
        program(torch.ones(1), True)


def test_print_and_warn_happen_at_each_call(capsys):
    @lw.script
    def program(x):
        print("sum", x.sum().item(), x.dtype, sep="|")
        warnings.warn("careful", FutureWarning, stacklevel=1)

    for _ in range(2):
        with pytest.warns(FutureWarning, match="careful"):
            program(torch.ones(2))
    assert capsys.readouterr().out == "sum|2.0|torch.float32\n" * 2
