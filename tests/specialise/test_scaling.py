"""How compiling grows with a program, counted in Python calls, which nothing else disturbs."""

import sys

import pytest
import torch
from compiled_calls import assert_same, define

import lampwork as lw


def straight(count):
    return [f"x = (x * {n % 5} + y).tanh()" if n % 4 else "x = x - x.mean()" for n in range(count)]


def updates(count):
    return [f"x[{n % 8}] += y[{n % 3}]" for n in range(count)]


def branches(count):
    return [f"if x.sum() > {-n - 0.3}: x = x * 0.5 - y" for n in range(count)]


def early_returns(count):
    return [f"if x.sum() > {n + 9}: return x * {n}" for n in range(count)]


def chain(count):
    arms = [f"elif x.sum() > {count - n}: x = x + {n}" for n in range(count)]
    return ["if x.max() > 9: x = y", *arms]


def counting(count):
    return [
        "total = 0",
        *(f"total += int(x[{n % 8}] * {n})" for n in range(count)),
        "x = x + total",
    ]


def obstacles(count):
    return [line for n in range(count) for line in (f"x = x * 0.5 + {n % 3}", "print(end='')")]


def nest(steps):
    def lines(depth):
        heads = [f"{' ' * n}for i{n} in range({steps}):" for n in range(depth)]
        return ["k = 0", *heads, f"{' ' * depth}x, k = x * 0.5 + y, (k + 1) % 5"]

    return lines


def calls_to_compile(lines):
    function = define(["def f(x, y):", *(f" {line}" for line in lines), " return x"])
    x, y = torch.linspace(-1, 1, 8), torch.linspace(1, 1.5, 8)
    count = 0

    def profile(frame, event, arg):
        nonlocal count
        count += 1

    compiled = lw.script(function)
    sys.setprofile(profile)
    try:
        result = compiled(x.clone(), y)
    finally:
        sys.setprofile(None)
    assert_same(result, function(x, y))
    return count


def growth(program, small, large):
    calls_to_compile(program(2))
    return calls_to_compile(program(large)) / calls_to_compile(program(small))


@pytest.mark.slow
@pytest.mark.parametrize("program", [straight, updates, branches, counting, obstacles])
def test_long_programs_take_linear_time(program):
    assert growth(program, 12, 48) < 4.5


@pytest.mark.slow
@pytest.mark.parametrize("program", [early_returns, chain, nest("2"), nest("int(y[0])")])
def test_deep_nests_take_at_most_quadratic_time(program):
    assert growth(program, 7, 14) < 4.5


@pytest.mark.slow
def test_a_nest_of_sums_that_start_as_ints_is_not_exponential():
    def sums(depth):
        heads = [
            (f"{' ' * n}s{n} = 0", f"{' ' * n}for _ in range(int(y[0])):") for n in range(depth)
        ]
        tails = [f"{' ' * (n + 1)}s{n} = s{n} + s{n + 1}" for n in reversed(range(depth))]
        return [*sum(heads, ()), f"{' ' * depth}s{depth} = x * 2", *tails, "x = s0"]

    assert growth(sums, 4, 7) < 4
