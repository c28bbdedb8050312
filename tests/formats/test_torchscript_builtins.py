"""TorchScript's builtins on numbers, strings and containers, with torch.jit as the oracle.

Each expression is run on edge values. They change from call to call, so numbers become symbols.
"""

import io
import itertools
import math

import pytest
import torch

import lampwork as lw

VALUES = {
    "int": [0, -1, 7, -(2**62), 2],
    "float": [0.0, -0.0, 2.5, -1.0, 0.1, 1e300, -math.inf, math.nan],
    "complex": [0j, 1 + 2j, -2.5 + 0j, 1000 - 1j],
    "str": ["", "ab", " a\tB_1\r\nab  é ", "Ab Ab"],
    "List[float]": [[], [1.0, 0.1], [math.nan, -2.0]],
    "List[int]": [[], [3, 1, 3]],
    "List[bool]": [[], [True, False]],
    "Dict[str, float]": [{}, {"b": 1.0, "ab": 0.5}],
}
# A parameter's name gives its type.
TYPES = {
    "i": "int", "j": "int", "x": "float", "y": "float", "z": "complex", "w": "complex", "s": "str",
    "t": "str", "xs": "List[float]", "ns": "List[int]", "bs": "List[bool]", "d": "Dict[str, float]",
}  # fmt: skip


def each(pattern, names):
    return [pattern.format(name) for name in names.split()]


ELEMENTARY = "acos acosh asin asinh atan atanh cos cosh exp log log10 sin sinh sqrt tan tanh"
OTHERS = "erf erfc expm1 log1p fabs gamma lgamma degrees radians round isnan isinf isfinite angle"
EXPRESSIONS = {
    "x": [
        *each("aten.{}(x)", f"{ELEMENTARY} {OTHERS} modf frexp"),
        *["str(x)", "hash(x)", "'{}'.format(x)"],
    ],
    "i": [*each("aten.{}(i)", "log sqrt exp round floor gamma"), "hash(i)", "hex(i)", "i << 3"],
    "z": [*each("aten.{}(z)", "log sqrt exp tanh acos isinf angle"), "abs(z)", "str(z)"],
    "z w": ["z / w", "z * w"],
    "x y": [
        *each("x {} y", "/ // % **"),
        *each("aten.{}(x, y)", "fmod mathremainder log atan2 copysign"),
        *each("{}(x, y)", "min max divmod"),
    ],
    "i x": ["i / x", "x // i", "i % x", "x**i", "min(i, x)", "max(x, i)"],
    "i j": ["i / j", "i**j", "i * j", "aten.fmod(i, j)", "aten.gcd(i, j)", "i // (j | 1)"],
    "s": [
        *each("s.{}()", "upper lower title capitalize swapcase strip split rsplit splitlines"),
        *each("s.{}()", "isalpha isalnum isupper istitle isidentifier isprintable expandtabs"),
        *["len(s)", "s[:-1][:4]", "s.zfill(7)", "s.center(7)", "s.splitlines(True)", "s[1]"],
        *["hash(s)", "str(torch.tensor([len(s)]))"],
    ],
    "s t": [
        *each("s.{}(t + 'b')", "find rfind count index split rsplit rstrip partition rpartition"),
        *each("s.{}('ab', 0, -2)", "find rfind count startswith endswith"),
        "s < t",
    ],
    "xs": ["sum(xs)", "min(xs)", "max(xs)", "str(xs)", "torch.tensor(xs)", "str((xs, None))"],
    "ns": ["torch.tensor(ns)", "torch.as_tensor([ns])", "sorted(ns)", "ns[::-1]", "sum(ns)"],
    "bs": ["torch.tensor(bs)", "sum(bs)", "any(bs)"],
    "d": ["d.popitem()", "str(d)", "'%s %d %f' % (d, len(d), 0.5)"],
}  # fmt: skip


def both(source):
    """The function as TorchScript and as lampwork load it."""
    file = io.BytesIO()
    torch.jit.save(torch.jit.CompilationUnit(source).f, file)
    return [load(io.BytesIO(file.getvalue())) for load in (torch.jit.load, lw.load)]


def outcome(function, args):
    try:
        return function(*args)
    except UnicodeDecodeError:
        return NotImplemented  # TorchScript has cut a character in two.
    except (RuntimeError, ArithmeticError, LookupError, ValueError):
        return "an error"


def is_same(got, want):
    if type(got) is not type(want):
        return False
    if isinstance(want, tuple | list):
        return len(got) == len(want) and all(map(is_same, got, want))
    if isinstance(want, complex):
        return is_same((got.real, got.imag), (want.real, want.imag))
    is_close = isinstance(want, float) and want != 0 and math.isclose(got, want, rel_tol=1e-13)
    return is_close or repr(got) == repr(want)


def differences(names, expression):
    signature = ", ".join(f"{name}: {TYPES[name]}" for name in names)
    body = expression.replace("aten.", "torch.ops.aten.")
    theirs, ours = both(f"def f({signature}):\n  return {body}\n")
    for args in itertools.product(*(VALUES[TYPES[name]] for name in names)):
        got, want = outcome(ours, args), outcome(theirs, args)
        if want is not NotImplemented and not is_same(got, want):
            yield f"{expression} on {args}: {got!r}, not {want!r}"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Creating a tensor from an empty")
@pytest.mark.parametrize("names", EXPRESSIONS)
def test_builtins(names):
    assert [x for each in EXPRESSIONS[names] for x in differences(names.split(), each)] == []


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3), (2, 45), (2, 1, 2, 12), (2, 0)])
def test_tensors_as_text(shape):
    theirs, ours = both("def f(x):\n  return str(x)\n")
    x = torch.arange(math.prod(shape)).view(shape) - 1
    for value in (x, x > 0, x / 3, x * 1e-4, x * 1e12, x * 1e6 + 0.5, (x * 9.0).exp(), 1 / x):
        assert ours(value) == theirs(value)


def test_floats_that_never_raise_are_native():
    theirs, ours = both(
        "def f(x):\n  v = float(x)\n  return x * (1.0 / v + torch.log(v) + v**0.5)\n"
    )
    for x in torch.tensor([[4.0], [0.0], [-1.0]]):
        torch.testing.assert_close(ours(x), theirs(x), equal_nan=True)
    assert not lw.explain(ours, x).fallbacks


@pytest.mark.parametrize(
    ("type", "argument"),
    [
        ("int", torch.tensor(4)),
        ("int", True),
        ("int", torch.float64),
        ("int", 1.5),
        ("bool", 2),
        ("Optional[float]", 2),
        ("Device", "cpu"),
        ("List[int]", (1, 2)),
        ("List[List[float]]", [[1], [2.5, 3]]),
        ("Tuple[float, int]", (1, True)),
        ("Dict[str, float]", {"a": 1}),
    ],
)
def test_arguments_are_converted(type, argument):
    theirs, ours = both(f"def f(value: {type}):\n  return value\n")
    lw.save(ours, file := io.BytesIO())
    for program in (ours, lw.load(io.BytesIO(file.getvalue()))):
        assert repr(outcome(program, [argument])) == repr(outcome(theirs, [argument]))


def test_the_callers_containers_are_not_changed():
    source = "def f(a: List[int], b: Dict[int, int]):\n  a.append(1)\n  b[0] = 1\n  return a, b\n"
    for program in both(source):
        args = [0], {}
        assert (program(*args), args) == (([0, 1], {0: 1}), ([0], {}))


@pytest.mark.parametrize(
    "type", ["int", "List[int]", "Dict[str, int]", "Tuple[int, str]", "Optional[Tuple[int, int]]"]
)
def test_isinstance_looks_inside(type):
    theirs, ours = both(f"def f(value: Any):\n  return isinstance(value, {type})\n")
    for value in (1, True, None, [1], [1.5], {"a": 1}, {"a": 1.5}, {1: 1}, (1, "a"), (1, 2), (1,)):
        assert ours(value) is theirs(value)
