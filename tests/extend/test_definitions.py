import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from gradient_checks import check_gradients, leaves
from operator_cases import assert_same, randn

import lampwork as lw
from lampwork import extend
from lampwork.extend import compute, operator

LIBRARY = torch.library.Library("tested", "FRAGMENT")
_numbers = itertools.count()


def registered(parameters, kernel, key="CompositeImplicitAutograd"):
    """A new operator of torch's, and its signature."""
    name = LIBRARY.define(f"op{next(_numbers)}{parameters}")
    LIBRARY.impl(name, kernel, key)
    return getattr(torch.ops.tested, name), f"tested::{name}{parameters}"


def doubling():
    double, signature = registered("(Tensor x) -> Tensor", lambda x: x * 2)
    return lambda x: double(x) + 1, signature


def test_lists_defaults_keywords_and_several_results():
    def kernel(xs, shift=None, *, scale=2.0):
        total = sum(xs) * scale
        return total if shift is None else total + shift, len(xs)

    parameters = "(Tensor[] xs, Tensor? shift=None, *, float scale=2.) -> (Tensor total, int count)"
    total, signature = registered(parameters, kernel)
    operator(signature)(lambda xs, shift, scale: kernel(xs, shift, scale=scale))

    def program(x, y):
        first = total([x, y])
        return first, total([x], shift=y, scale=0.5), isinstance(first, tuple)

    assert_same(program, (randn(3), randn(2, 3)))


def test_passes_learn_writes_and_views_from_the_signature():
    def bump(step, out):
        out.add_(step)

    write, signature = registered("(int step, Tensor(a!) out) -> ()", bump)
    operator(signature)(bump)
    row, signature = registered("(Tensor(a) x) -> Tensor(a)", lambda x: x[0])
    operator(signature)(lambda x: x.select(0, 0))

    def program(x):
        before = x * 2
        for _ in range(6):
            write(1, out=row(x))
        return before, x * 2

    assert_same(program, (randn(2, 3),))


def test_overlapping_arguments_are_left_to_torch():
    def kernel(source, target):
        for i in range(len(source)):
            target[i] = source[i]

    copy, signature = registered("(Tensor source, Tensor(a!) target) -> ()", kernel)
    operator(signature)(lambda source, target: extend.store(target, source))
    compiled, x = lw.script(lambda x: copy(x[:-1], x[1:])), torch.arange(4.0)
    compiled(x)
    assert not x.any()


def test_the_backend():
    double, signature = registered("(Tensor x) -> Tensor", lambda x: x * 2, "CPU")
    torch.library.register_fake(signature.partition("(")[0], torch.empty_like, lib=LIBRARY)
    operator(signature)(lambda x: x * 3)  # Another answer, to tell which of them ran.
    x = randn(4)
    compiled = torch.compile(lambda x: double(x) + 1, backend="lampwork")
    torch.testing.assert_close(compiled(x), x * 3 + 1)


def test_derived_and_written_gradients():
    product, signature = registered("(Tensor a, Tensor b) -> Tensor", lambda a, b: a.sin() * b)

    def program(a, b):
        return product(a, b)

    def definition(a, b):
        return compute(a.shape, lambda i: extend.sin(a.at(i)) * b.at(i))

    defined = operator(signature, differentiable_by="a b")(definition)
    compiled = check_gradients(program, leaves((3,), (3,)))
    defined.pullback(lambda g, y, a, b: {"a": g[0] * 7, "b": g[0]})
    a, b = leaves((3,), (3,))
    compiled(a, b).sum().backward()
    assert a.grad.tolist() == [7, 7, 7]
    operator(signature, differentiable_by="a")(definition)
    check_gradients(program, [a, b.detach()])
    check_gradients(program, [a, b], native=False)


@pytest.mark.parametrize("trace", [False, True])
def test_a_program_follows_each_new_definition(trace):
    (program, signature), x = doubling(), torch.ones(2)
    compiled = lw.trace(program, (x,)) if trace else lw.script(program)
    assert [compiled(x)[0] for _ in range(4)] == [3] * 4
    for factor in (5, 7):
        operator(signature)(lambda x, factor=factor: x * factor)
        assert [compiled(x)[0] for _ in range(2)] == [factor + 1] * 2


HELPERS = """
import functools, types
import numpy as np
FACTOR, TABLE, WEIGHTS = 1, {"terms": [1]}, np.ones(1)
module = types.ModuleType("helpers")
module.one = lambda: 1
class Settings:
    gain = 1
    def read(self): return self.gain
settings = Settings()
def inner(): return FACTOR
def product(bound=functools.partial(lambda: inner())):
    return bound() * sum(TABLE["terms"]) * float(WEIGHTS[0]) * module.one() * settings.read()
def definition(x): return x * product()
"""
EDITS = [
    "FACTOR = 2",
    "def inner(): return 4",
    "inner.__code__ = (lambda: 8).__code__",
    "TABLE['terms'].append(1)",
    "WEIGHTS[0] = 2",
    "module.one = lambda: 2",
    "Settings.gain = 2",
    "settings.gain = 4",
]


def test_a_program_follows_what_its_definition_reaches():
    (program, signature), names = doubling(), {"__name__": "notebook"}
    exec(HELPERS, names)
    operator(signature)(names["definition"])
    compiled = lw.script(program)
    for doublings, edit in enumerate(["", *EDITS]):
        exec(edit, names)
        assert compiled(torch.ones(())) == 2**doublings + 1, edit


RUN_A_FILE = """
import sys, numpy, lampwork
from lampwork.extend import operator
def definition(x):
    import helper
    return x * helper.FACTOR
operator(sys.argv[1])(definition)
print(lampwork.load("program.lamp")(numpy.ones((), "float32")))
assert "torch" not in sys.modules
"""


def test_a_file_without_torch_after_a_helper_is_edited(tmp_path):
    program, signature = doubling()
    lw.save(lw.script(program), tmp_path / "program.lamp")
    for factor in (2, 10):
        (tmp_path / "helper.py").write_text(f"FACTOR = {factor}")
        command = [sys.executable, "-B", "-c", RUN_A_FILE, signature]
        assert float(subprocess.check_output(command, cwd=tmp_path)) == factor + 1


def test_an_error_that_data_decide():
    program, signature = doubling()

    @operator(signature)
    def definition(x):
        extend.check_each(x.shape, lambda i: x.at(i) > 0, ValueError, "one of {} is low", x.count)
        return x * 2

    with pytest.raises(ValueError, match="one of 2 is low"):
        lw.script(program)(np.array([1.0, -1.0]))


@pytest.mark.parametrize(
    "definition, message",
    [
        (lambda x: x.no_such_method(), "AttributeError: no_such_method"),
        (lambda x: compute(x.shape, lambda i: x.at(i) if x.at(i) > 0 else 0), "no truth value"),
        (lambda x: compute(x.shape, lambda i: x.at(i) * i), "mixed dtypes"),
        (lambda x: compute(x.shape, lambda i: x.at(i, i)), "raised"),
        (lambda x: compute(x.shape, lambda i: x.at(i + 1)), "outside its tensor"),
        (lambda x: extend.exp(x), "takes an element"),
        (lambda x: None, "gives a NoneType where its signature says Tensor"),
        (lambda x: x.flatten(), "shares memory with `x`"),
        (lambda x: x.add_(1) * 1, "writes to `x`"),
    ],
)
def test_a_mistake_names_its_line_and_the_programs(definition, message):
    program, signature = doubling()
    operator(signature)(definition)
    with pytest.raises(lw.CompileError, match=message) as raised:
        lw.script(program)(torch.ones(3))
    for function in (definition, program):
        assert f"test_definitions.py:{function.__code__.co_firstlineno}," in str(raised.value)


def test_a_pullback_of_the_wrong_shape():
    program, signature = doubling()
    definition = operator(signature, differentiable_by="x")(lambda x: x * 2)
    definition.pullback(lambda g, y, x: {"x": g[0].sum()})
    with pytest.raises(lw.CompileError, match="a tensor of its shape"):
        lw.script(program)(*leaves((3,))).sum().backward()


@pytest.mark.parametrize(
    "signature, options, message",
    [
        ("f(Tensor x) -> Tensor", {}, "not an operator signature"),
        ("aten::relu(Tensor x) -> Tensor", {}, "is reserved"),
        ("tested::f(Tensr x) -> Tensor", {}, "a type among"),
        ("tested::f(Tensor x, int n) -> Tensor", {}, "must take 2 positional"),
        ("tested::f(Tensor x) -> Tensor", {"differentiable_by": "y"}, "called `y`"),
    ],
)
def test_a_bad_declaration(signature, options, message):
    with pytest.raises(lw.CompileError, match=rf"(?s){message}.*test_definitions\.py:\d+"):
        operator(signature, **options)(lambda x: x * 2)
