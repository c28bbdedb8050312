import io

import pytest
import torch
from compiled_calls import agree, assert_same

import lampwork as lw

X = torch.ones(2)


def reloaded(function):
    lw.save(lw.script(function), file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue()))


def compare(x, n):
    dtype = x.dtype
    alone = dtype == n, n != dtype, x.layout == n, dtype == x.layout, dtype == torch.float32
    return alone, dtype in [n, 7], (dtype, 1) == (n, 1), [n, dtype].index(dtype), n in (dtype,)


def look_up(x, n):
    return {n: 1}.get(x.dtype), n in {x.dtype: 1}, {x.dtype: 2}.get(x.dtype), n in {torch.float32}


@pytest.mark.slow
def test_a_dtype_is_not_its_number():
    calls = [(X, 6), (X, 0), (X.byte(), 0), (X, 6.0), (X.byte(), False)]
    agree(compare, *calls)
    agree(look_up, *calls, native=None)
    for function in (compare, look_up):
        loaded = reloaded(function)
        for call in calls:
            assert_same(loaded(*call), function(*call))


def test_a_dtype_is_its_number_in_lines_that_only_scripts_run():
    def f(x, n):
        if torch.jit.is_scripting():
            return x.dtype == n, x.dtype in [n]
        return None

    assert lw.script(f)(X, 6) == (True, True)


def test_closures_are_equal_only_to_themselves():
    def f(x):
        def make():
            return lambda: x

        a, b = make(), make()
        return a == b, a != b, a == a, a is b, a is a, b in [a], [a, b].index(b), x + 1

    agree(f, *[(X,)] * 4, native=None)


def test_tuples_keep_their_identity():
    def f(a, b, x):
        c, d = (x, 1), (x, 1)
        return a is b, c is d, (c if x.sum() > 0 else d) is c, tuple(a) is a, [a][0] is a

    pair = (X, 1)
    agree(f, (pair, pair, X), (pair, (X, 1), -X), (pair, pair, -X), native=None)


def contradicted(x: torch.Tensor, n: int, sizes: list[int], name: str | None = None):
    kinds = isinstance(n, int), isinstance(sizes, list), isinstance(name, str), x is None
    return kinds, n // 2 if x is None else x[n], [size for size in sizes]  # noqa: C416


@pytest.mark.parametrize(
    "args",
    [(X, 1, [2]), (None, 2.5, [2], 3), (X, True, {4: 5}), ([7, 8], 1, (1,), "a"), (X, None, "ab")],
)
def test_a_saved_file_does_not_believe_annotations(args):
    assert_same(reloaded(contradicted)(*args), contradicted(*args))
