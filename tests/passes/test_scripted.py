"""The passes on graphs from `lw.script`, and in the pipeline."""

import pytest
import torch
import torch.nn.functional as F
from graph_checks import assert_same_behaviour

import lampwork as lw
from lampwork.testing import FileCheck


def literal_updated():
    x = torch.tensor([2, 2])
    x.add_(1)
    y = x + 4
    x.add_(3)
    return x, y


def literals_filled():
    x, y = torch.tensor([2, 2]), torch.tensor([2, 4])
    x.zero_()
    y.fill_(3)
    return x, y


def noise_redrawn():
    return torch.rand(2, 3).normal_()


def joined_after_update():
    x = torch.tensor([1, 2])
    x += 3
    return torch.vstack([x, x]) + 3


@pytest.mark.parametrize(
    "function", [literal_updated, literals_filled, noise_redrawn, joined_after_update]
)
def test_mutation_of_new_tensors_goes(function):
    scripted = lw.script(function)
    assert lw.run_pass("remove_mutation", scripted.graph)
    FileCheck().check_not("_(").check_not("as_written").run(scripted.graph)
    assert_same_behaviour(function, scripted, list)


def test_a_comprehension_becomes_a_constant_that_is_new_on_each_call():
    @lw.script
    def squares():
        return [i * i for i in range(4)]

    for name in ("unroll_loops", "remove_mutation", "propagate_constants"):
        assert lw.run_pass(name, squares.graph)
    FileCheck().check("graph").check_next("[0, 1, 4, 9]").check_next("return").run(squares.graph)
    squares().append(16)
    assert squares() == [0, 1, 4, 9]


def accumulated(x, z):
    y = x * 2
    y += z
    return y


@pytest.mark.parametrize(
    "args",
    [
        (3, 0.5),
        (3, torch.ones(2)),
        (torch.ones(2).half(), torch.ones(2).double()),
        (torch.ones(2).long(), torch.ones(2)),
        (torch.ones(2), torch.ones(3, 2)),
    ],
)
def test_an_untyped_twin_keeps_dtype_shape_and_checks(args):
    scripted = lw.script(accumulated)
    assert lw.run_pass("remove_mutation", scripted.graph)
    assert_same_behaviour(accumulated, scripted, lambda: args)


def test_an_untyped_twin_keeps_gradients():
    scripted = lw.script(accumulated)
    assert lw.run_pass("remove_mutation", scripted.graph)
    args = torch.ones(2, 3, requires_grad=True), torch.ones(3).double().requires_grad_()
    expected, actual = (torch.autograd.grad(f(*args).sum(), args) for f in (accumulated, scripted))
    torch.testing.assert_close(actual, expected)


def test_custom_no_ops():
    text = """
    graph(%x : Tensor, %scale : float):
      %a : Tensor = my::scale_gradient(%x, %scale)
      %b : Tensor = my::scale_gradient(%a, %scale)
      %y : Tensor = aten::sin(%b)
      %c : Tensor = my::scale_gradient(%y, %scale)
      %same : bool = aten::__is__(%c, %y)
      return (%same)"""
    graph = lw.parse_ir(text)
    assert not lw.run_pass("eliminate_no_ops", graph)
    assert lw.run_pass("eliminate_no_ops", graph, custom_ops={"my::scale_gradient"})
    FileCheck().check("aten::sin(%x)").check_next("my::scale_gradient(%y").run(graph)


def test_types_follow_through_calls_and_draws():
    def helper(x):
        return F.gelu(x).sum(0)

    @lw.script
    def function(x):
        return helper(x + torch.rand_like(x)) > 0

    lw.passes.annotate_input_shapes(function.graph, [torch.ones(2, 3)])
    assert lw.run_pass("propagate_shapes", function.graph)
    FileCheck().check("Bool(3, strides=[1]").check_same("aten::gt").run(function.graph)


def activated(x):
    return x.sin() + F.relu(x) + x.sin()


def activated_in_place(x):
    return x.sin() + F.relu(x, inplace=True) + x.sin()


@pytest.mark.parametrize(("function", "sines"), [(activated, 1), (activated_in_place, 2)])
def test_a_call_writes_only_where_its_flags_say(function, sines):
    scripted = lw.script(function)
    lw.run_pass("cse", scripted.graph)
    FileCheck().check_count("aten::sin", sines, exactly=True).run(scripted.graph)
    assert_same_behaviour(function, scripted, lambda: [torch.tensor([-1.0, 2.0])])


def test_inlining_keeps_the_chain_of_callers():
    def inner(x):
        return x.view(7)

    @lw.script
    def outer(x):
        return inner(x)

    assert lw.run_pass("inline", outer.graph)
    with pytest.raises(RuntimeError, match=r"(?s)x\.view\(7\).*return inner\(x\)"):
        outer(torch.ones(2))


def test_inlining_refuses_to_explode():
    def calling(level):
        call = f" = prim::CallFunction[graph=@f{level + 1}]()\n"
        return f"graph():\n{call * 2}return ()\nwith @f{level + 1} = "

    graph = lw.parse_ir("".join(map(calling, range(60))) + "graph():\nreturn ()")
    with pytest.raises(lw.CompileError, match="more than 1,000,000 nodes"):
        lw.run_pass("inline", graph)


def untidy(x, w, steps):
    y = x.detach().sin() * 1
    y.add_(x.sin())
    while steps.sum() > 0:
        y = y + w.exp()
        steps = steps - 1
    return torch.cat([y, x]).tanh()


def test_the_pipeline_runs_the_passes():
    scripted, args = lw.script(untidy), (torch.randn(5), torch.randn(5), torch.tensor([2]))
    graph = scripted.graph_for(*args)
    for gone in ("aten::detach", "aten::mul", "aten::add_"):
        FileCheck().check_not(gone).run(graph)
    FileCheck().check("aten::exp").check("prim::Loop").check_count("aten::tanh", 2).check(
        "aten::cat"
    ).run(graph)
    torch.testing.assert_close(scripted(*args), untidy(*args))


def test_the_pipeline_keeps_gradients():
    def function(x):
        return (x * x.detach()).sum()

    scripted, x = lw.script(function), torch.tensor([3.0])
    scripted(x)
    assert torch.autograd.grad(scripted(x.requires_grad_()), x)[0] == 3


def test_dump(monkeypatch, capsys):
    monkeypatch.setenv("LAMPWORK_DUMP", "cse,peephole")
    lw.script(untidy)(torch.ones(2), torch.ones(2), torch.tensor([0]))
    checks = FileCheck().check("# Before peephole").check("aten::mul").check("# After peephole")
    checks.check_not("aten::mul").check("# Before eliminate_common").run(capsys.readouterr().err)


def test_mistakes_are_named():
    graph = lw.script(untidy).graph
    with pytest.raises(ValueError, match=r"no pass called 'peep'.*peephole"):
        lw.run_pass("peep", graph)
    with pytest.raises(TypeError, match=r"peephole .*'depth'"):
        lw.run_pass("peephole", graph, depth=1)
    with pytest.raises(lw.CompileError, match="after <lambda>, the graph is invalid"):
        lw.run_pass(lambda graph: graph.nodes()[0].remove(), graph)


def counted(x):
    y = x * 2
    before = y
    y += 1
    first, between = before, y
    y += 1
    before += 5
    items = [first]
    items.append(between)
    return before, items[0], y, items[1]


@pytest.mark.parametrize("argument", [3, 0.5, torch.tensor([3])])
def test_augmented_assignment_changes_another_name_only_for_a_tensor(argument):
    scripted = lw.script(counted)
    assert lw.run_pass("remove_mutation", scripted.graph)
    FileCheck().check_not("aten::add_").run(scripted.graph)
    torch.testing.assert_close(scripted(argument), counted(argument))


@pytest.mark.parametrize("argument", [3, torch.tensor([3])])
def test_a_dead_augmented_assignment_changes_another_name_only_for_a_tensor(argument):
    def other_name(x):
        y = x * 2
        before = y
        y += 1
        return before

    scripted = lw.script(other_name)
    assert lw.run_pass("remove_mutation", scripted.graph)
    torch.testing.assert_close(scripted(argument), other_name(argument))


def test_an_unused_division_by_what_may_be_a_number_stays():
    @lw.script
    def divide(x):
        _ = 2 / x, x / 2
        return x

    assert lw.run_pass("dce", divide.graph)
    FileCheck().check_count("aten::div", 1, exactly=True).run(divide.graph)
    with pytest.raises(ZeroDivisionError):
        divide(0)


def test_a_method_that_has_lost_self_says_so():
    class Doubler(torch.nn.Module):
        def forward(self, x):
            return x * 2

    module, x = lw.script(Doubler()), torch.ones(2)
    assert lw.passes.remove_unused_self_argument(module.graph)
    assert lw.compile(module.graph)(x).tolist() == [2, 2]
    with pytest.raises(TypeError, match="expected 1 arguments, but got 2"):
        module(x)
