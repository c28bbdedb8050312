"""Iterators, views and loops over what changes meanwhile behave as Python's do."""

# The programs are written to exercise syntax, not to be tidy.
# ruff: noqa: B905, C417, RUF007

import contextlib
import io
import itertools

import pytest
import torch
from compiled_calls import agree, assert_same
from torch import nn

import lampwork as lw
from lampwork.hosts.torch.schemas import takes_numbers
from lampwork.ir.schema import Parameter
from lampwork.ops.symbolic.table import overloads

X = torch.arange(12.0).view(3, 4) / 4 - 1
NATIVE, IN_PYTHON = [], []


def among(cases):
    return lambda function: cases.append(function) or function


def push(items, item):
    if len(items) < 6:
        items.append(item)


def logged(log, item):
    log.append(item)
    return item


@among(NATIVE)
def a_callee_lengthens_the_list(x, n):
    items, total = [x], x * 0
    for item in items:
        push(items, item * 2)
        total = total + item
    return total, len(items)


@among(NATIVE)
def an_alias_shortens_the_list(x, n):
    items = [1, 2, 3, 4, 5, 6, 7]
    alias, seen = items, 0
    for i, (item, _) in enumerate(zip(items, range(9))):
        seen += item * i
        alias.pop()
    return seen


@among(NATIVE)
def data_lengthen_the_list(x, n):
    items = [x]
    alias = items
    for item in items:
        if item.abs().sum() < 100:
            alias += [item * 2]
    return torch.stack(items)


@among(NATIVE)
def a_generator_keeps_step_with_its_loop(x, n):
    y, total = x.clone(), x * 0
    for doubled in (y * a * b for a, b in [(1, 2), (0, 0), (2, 2)] if a):
        y += 1
        total += doubled
    return total, sum(y.add_(1) for _ in range(3))


@among(NATIVE)
def later_items_are_never_made(x, n):
    for quotient in map(lambda d: 6 // d, [3, 2, 0]):
        if quotient == 3:
            break
    first = next(6 // d for d in [2, 0]), next(filter(None, [0, 0]), "none")
    return quotient, first, any(map(lambda d: 6 // d, [1, 0])), all(6 // d > 9 for d in [1, 0])


@among(NATIVE)
def nested_maps_take_turns(x, n):
    log = []
    outer = list(map(lambda a: logged(log, -a), map(lambda a: logged(log, a), [1, 2])))
    return log, outer, dict(zip("ab", map(abs, outer))) == {"a": 1, "b": 2}


@among(NATIVE)
def nothing_comes_next(x, n):
    return next(a for a in range(3) if a > 1 + n % 2)


@among(NATIVE)
def values_are_read_in_their_turn(x, n):
    table, items, seen = {"a": x, "b": x * 2}, [1, 2, 3], []
    for key, value in table.items():
        table["b"] = value + 1
        seen.append((key, value))
    for item in reversed(items):
        items[0] += item
    for item in reversed(items):
        n += item
        items.pop()
        items.pop()
    return seen, items, n


@among(NATIVE)
def a_dict_may_not_grow(x, n):
    table = {"a": 1}
    for key in table:
        table[key * 2] = 2
    return len(table)


@among(NATIVE)
def an_iterator_is_named_and_then_used(x, n):
    pairs = zip(x, x[1:])
    steps = [b - a for a, b in pairs]
    squares = (step * step for step in steps)
    return torch.stack(list(squares))


@among(NATIVE)
def columns_become_rows(x, n):
    first, second = zip(*[(x * k, n) for k in range(3)])
    return first, second, list(zip(x, "abc", range(2)))


@among(NATIVE)
def a_strict_zip_raises_at_its_end(x, n):
    for row, k in zip(x, range(n), strict=True):
        row += k
    return x


@among(IN_PYTHON)
def an_iterator_is_used_up(x, n):
    pairs, squares = zip([1, 2], x), (a * a for a in range(n))
    return list(pairs), list(pairs), sum(squares), sum(squares), bool(filter(None, []))


@among(IN_PYTHON)
def an_iterator_is_resumed(x, n):
    numbers = iter(range(9))
    head = [(a, b) for a, b in zip("ab", numbers)]
    for number in numbers:
        if number > n:
            break
    return head, next(numbers), list(zip(*[numbers] * 2))


@among(IN_PYTHON)
def a_generator_sees_later_changes(x, n):
    scale, items = 1, [1, 2]
    scaled = (scale * a * b for a in items for b in (1, 10) if b > a)
    scale = 5
    items.append(3)
    items.extend(items[-1] + 1 for _ in range(2))
    return list(scaled), items


@among(IN_PYTHON)
def a_view_follows_its_dict(x, n):
    table = {"a": 1}
    keys, values = table.keys(), table.values()
    table["b"] = n
    return list(keys), sum(values), len(keys), "b" in keys, keys == {"b": 0, "a": 0}.keys()


@among(IN_PYTHON)
def a_dict_may_grow_once_the_zip_has_ended(x, n):
    table = {"a": 1, "b": 2}
    for _, key in zip(range(n - 1), table):
        table[key * 2] = 2
    return len(table)


@among(IN_PYTHON)
def an_endless_iterator(x, n):
    for i, k in enumerate(filter(lambda k: k % 2, itertools.count())):
        if k > n:
            return i
    return None


@pytest.mark.slow
@pytest.mark.parametrize("function", NATIVE)
def test_natively(function):
    agree(function, [X, 3], [X[:2], 2], [X, 2])


@pytest.mark.slow
@pytest.mark.parametrize("function", IN_PYTHON)
@pytest.mark.untraced
def test_with_real_iterators(function):
    agree(function, [X, 3], [X[:2], 2], native=False)


def test_the_callers_list_grows():
    def f(items):
        for item in items:
            push(items, item + 1)

    agree(f, [[1]], [[1, 2]])


@pytest.mark.parametrize("function", [data_lengthen_the_list, values_are_read_in_their_turn])
def test_such_loops_can_be_saved(function):
    lw.save(lw.script(function), file := io.BytesIO())
    assert_same(lw.load(io.BytesIO(file.getvalue()))(X, 3), function(X, 3))


class Doubling(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * 2


class Sliced(nn.Module):
    def __init__(self, chain):
        super().__init__()
        self.list = nn.ModuleList([nn.ReLU(), nn.Tanh(), nn.Sigmoid()])
        self.chain = chain(*self.list)

    def forward(self, x):
        part = self.list[1:]
        for layer in part[::-1]:
            x = layer(x)
        kinds = [isinstance(part, cls) for cls in (list, nn.ModuleList, nn.Sequential)]
        return self.chain[1:](x), kinds, isinstance(self.chain[:1], nn.Module), len(part)


@pytest.mark.parametrize("chain", [nn.Sequential, Doubling])
@pytest.mark.untraced
def test_slices_of_containers(chain):
    agree(Sliced(chain), [X], native=chain is nn.Sequential)


class Busy:
    def __init__(self, flags):
        self.flags = flags

    def __enter__(self):
        self.flags[0] = 1

    def __exit__(self, kind, error, trace):
        self.flags[0] = 0
        self.flags[1] = kind is not None


def test_exit_sees_an_error_in_native_code():
    def f(x, index, flags):
        with Busy(flags):
            return x[index] * 2

    calls = ([X, torch.tensor([at]), torch.zeros(2)] for at in (1, 7, 2))
    agree(f, *calls, native=None)


@pytest.mark.untraced
def test_suppressing_an_error_is_refused():
    def f(x, n):
        manager = contextlib.suppress(IndexError)
        with manager:
            x = x[n]
        return x

    compiled = agree(f, [X, 1], native=False)
    with pytest.raises(lw.CompileError, match="suppress"):
        compiled(X, 7)


def test_every_operator_that_takes_a_number_first_is_known():
    kinds = {f"aten::{name}" for name in dir(torch._C._VariableFunctions) + dir(torch._C._special)}
    either = Parameter("self", "Operand")
    found = [k for k in kinds if any(either in o.schema.parameters for o in overloads(k))]
    assert found and all(map(takes_numbers, found))


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.add(a, b),
        lambda a, b: torch.div(a, other=b),
        lambda a, b: torch.floor_divide(a, b),
        lambda a, b: torch.pow(a, b),
        lambda a, b: torch.lt(a, b),
        lambda a, b: torch.sqrt(a),
        lambda a, b: a.mul(b),
        lambda a, b: torch.sub(2, 3) + (a - b),
    ],
)
def test_torchs_functions_are_not_pythons_operators(function):
    agree(function, [X, 2], [7, 2], [2.5, 3], [2, X], [[1], [2]], native=None)
