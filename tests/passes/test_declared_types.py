"""Input types that a pass has believed are checked, however the graph comes to be called."""

import io
import sys

import numpy as np
import pytest
import torch

import lampwork as lw
from lampwork.ir import declared_types


def convert(x, y):
    return x.type_as(y) + x.size(0)


def specialised():
    f = lw.script(convert)
    lw.passes.annotate_input_shapes(f.graph, [torch.ones(3), torch.ones(3)])
    assert lw.run_pass("peephole", f.graph)
    lw.testing.FileCheck().check_not("type_as").check_not("aten::size").run(f.graph)
    return f


def direct(f):
    return f


def nested(f):
    return lw.script(lambda x, y: f(x, y))


def inlined(f):
    outer = nested(f)
    lw.run_pass("inline", outer.graph)
    return outer


def reloaded(f):
    lw.save(f, file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("reach", [direct, nested, inlined, reloaded])
def test_other_arguments_are_refused(reach):
    f, x = reach(specialised()), torch.rand(3)
    others = [(x, x.double()), (torch.ones(4), x), (torch.ones(5), x), (torch.ones(6)[::2], x)]
    for args in [*others, (2.0, x), (np.ones(4, "f"), np.ones(3, "f"))]:
        torch.testing.assert_close(f(x, x), convert(x, x))
        with pytest.raises(TypeError, match=r"is declared as `%[xy] : Float\(3"):
            f(*args)
    assert not lw.explain(f, x, x).fallbacks


def test_a_compiled_call_does_not_check_again():
    f, x = specialised(), torch.rand(3)
    f(x, x)
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    f(x, x)
    sys.setprofile(None)
    assert declared_types.__file__ not in files


@pytest.mark.slow
def test_symbols_take_any_size_but_must_agree():
    f = lw.script(convert)
    lw.passes.annotate_input_shapes(f.graph, [torch.ones(3), torch.ones(3)])
    lw.passes.make_shapes_symbolic(f.graph, [3])
    lw.run_pass("peephole", f.graph)
    for size in (3, 4, 5, 1):
        x = torch.rand(size)
        torch.testing.assert_close(f(x, x), convert(x, x))
    with pytest.raises(TypeError, match=r"SS\(-2\) is 4"):
        f(torch.ones(4), torch.ones(5))


def test_annotations_are_checked_only_once_a_pass_has_used_them():
    @lw.script
    def f(n: int, scale: float):
        return int(n) + 0, float(scale)

    assert not lw.run_pass("remove_mutation", f.graph)
    assert f(2.5, 1) == (2, 1.0)
    assert lw.run_pass("peephole", f.graph)
    for n in range(3):
        assert repr(f(n, n)) == repr(f(n, float(n))) == repr((n, float(n)))
    with pytest.raises(TypeError, match="`%n : int`, but got float"):
        f(2.5, 1.0)


@pytest.mark.parametrize("reach", [direct, nested])
def test_an_edited_trace_is_made_again_for_other_arguments(reach):
    x = torch.rand(3)
    traced = lw.trace(convert, (x, x))
    assert lw.run_pass("peephole", traced.graph)
    lw.testing.FileCheck().check_not("type_as").run(traced.graph)
    f = reach(traced)
    for args in [(x, x), (torch.rand(4), x), (x, x.double())]:
        torch.testing.assert_close(f(*args), convert(*args))


def test_the_default_dtype_is_shown_and_never_relied_on():
    graph = lw.parse_ir("""
graph(%k : Long(2, device=cpu), %x : Float(2, device=cpu)):
  %y = aten::div(%k, %k)
  %z = aten::type_as(%y, %x)
  return (%z)
""")
    lw.run_pass("propagate_shapes", graph)
    lw.testing.FileCheck().check("%y : Float(2").run(graph)
    assert not lw.run_pass("peephole", graph)
    torch.set_default_dtype(torch.float64)
    try:
        lw.run_pass("propagate_shapes", graph)
    finally:
        torch.set_default_dtype(torch.float32)
    lw.testing.FileCheck().check("%y : Double(2").run(graph)


def test_an_edit_is_not_lost_on_an_argument_that_contradicts_its_annotation():
    @lw.script
    def f(x: torch.Tensor):
        return x + 2

    assert f(1) == 3
    add = next(node for node in f.graph.nodes() if node.kind == "aten::add")
    add.output.replace_uses(f.graph.inputs[0])
    assert f(torch.ones(())) == 1
    with pytest.raises(TypeError, match="`%x : Tensor`, but got int"):
        f(1)
