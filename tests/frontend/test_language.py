"""Each program is scripted, and must give what Python gives."""

# The programs are written to exercise syntax, not to be tidy.
# ruff: noqa: B023, B905, C417, E731, RUF005, UP031, UP032, UP045

import copy
import dataclasses
import enum
import functools
import math
from typing import NamedTuple, Optional

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import lampwork as lw
from lampwork.ir.verify import verify

X = torch.arange(12.0).view(3, 4) / 4 - 1
CASES = []


def case(*calls):
    def register(function):
        CASES.append(pytest.param(function, calls, id=function.__name__))
        return function

    return register


def assert_same(got, want):
    if isinstance(want, Tensor):
        torch.testing.assert_close(got, want, equal_nan=True)
        return
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple):
        for first, second in zip(got, want, strict=True):
            assert_same(first, second)
    else:
        assert got == (pytest.approx(want) if isinstance(want, float) else want)


@case((0,), (3,), (7,), (20,))
def nested_exits(n: int):
    total = 0
    for i in range(n):
        if i == 1:
            continue
        j = 0
        while True:
            j += 1
            if j > i:
                break
            if i * j == 56:
                return -total
            if j % 2:
                continue
            total += j
        if total > 1000:
            break
    else:
        total += 100
    return total


@case((0,), (5,))
def endless_loop_with_return(n):
    while True:
        n += 1
        if n > 3:
            return n


@case((X, 0), (X, 3))
def variables_change_type(x, n):
    total = 0
    last = None
    for i in range(n):
        total += x[i]
        last = i
    return total, last


@case((X, 2), (2, X), (1.5, 2), ([1], [2]), ("a", "b"))
def unannotated_parameters_take_anything(a, b):
    return a + b, isinstance(a, Tensor), a is None


@case((X,))
def comprehensions(x: Tensor):
    i = 7
    rows = [row * i for i, row in enumerate(x) if i != 1]
    table = {f"k{a}{b}": a * b for a in range(3) for b in (1, 2) if a < b}
    nested = [[a + b for a in range(2)] for b in range(2)]
    return i, rows, table, nested, sum(row for row in x), tuple(k for k in table)


@case(([0, 1, 2],), ([1, 0],), ([],))
def any_and_all_stop_early(items: list[int]):
    return any(6 // (2 - i) > 3 for i in items), all(i for i in items), any(items), all(items)


@case((X, [1, 2, 3, 4]))
def iteration_helpers(x, numbers):
    out = []
    for i, (row, n) in enumerate(zip(x, reversed(numbers)), start=1):
        out.append(row * n + i)
    pairs = list(zip(numbers, "abc"))
    extremes = min(numbers), max(1, 5, 2), max(numbers, key=lambda n: -n)
    picked = list(map(lambda n: n + 1, filter(None, numbers)))
    return out, pairs, extremes, picked, sorted(numbers, reverse=True), list(range(5, 0, -2))


@case(([1],))
def list_grows_while_iterated(items: list[int]):
    for item in items:
        if item < 20:
            items.append(item * 2)
    return items


@case(([3, 1, 2], {"a": 1}))
def containers(items: list[int], table: dict[str, int]):
    items.extend((4, 5))
    items.insert(0, items.pop())
    items.sort()
    del items[0]
    items[1:3] = [9]
    table["b"] = table.get("b", 2)
    table.update({**table, "c": 3})
    first, *middle, last = items
    keys = [key for key in table if key not in {"a"}]
    return items, table.pop("a"), list(table.items()), first, middle, last, keys, [*items, 0]


@case(("a,b", 3, 2.5, X))
def strings(text, n: int, ratio: float, x):
    formatted = f"{text!r} {n:03d} {ratio:.2f} {{}} {x.shape} {x.dtype} {x[0, 0]}"
    older = "%d and %s" % (n, ratio), "%5.1f" % ratio, "{} {}".format(n, text), "{a}".format(a=n)
    return formatted, older, text.split(","), "-".join(text.upper()), text[::-1], str(n) * 2


@case((7, 2.5), (-7, -0.5))
def numbers(n: int, r: float):
    roots = math.sqrt(abs(n)), math.floor(r), math.pow(n, 2), math.prod([n, 2]), math.pi
    return n // 2, n % 3, n**2, 2**-n, round(r), divmod(n, 2), ~n, n << 1, roots, 0 < n <= 7


@case((0, 2), (3, 0), (None, 1))
def and_or_give_operands(a, b):
    return a or b, a and b, not a, a if b else -1


class Point(NamedTuple):
    data: Tensor
    shape: int = 2

    def scaled(self):
        return self.data * self.shape


@case((X, Point(X, 5)))
def named_tuples(x, given):
    point = Point(x + 1)
    data, _ = point
    return point, point.scaled(), data, given.shape, given.data, x.max(1).values, x.max(0)


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@case((Colour.RED,), (Colour.BLUE,))
def enums(colour: Colour):
    return colour == Colour.RED, colour is Colour.BLUE, colour.name, colour.value


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float = 2.0
    shifts: list = dataclasses.field(default_factory=list)


class Counter:
    step = 2

    def __init__(self, start):
        self.__count = start

    @property
    def count(self):
        return self.__count

    @staticmethod
    def double(value):
        return value * 2

    @classmethod
    def zero(cls):
        return cls(0)

    def advance(self):
        self.__count += self.step
        return self

    def __len__(self):
        return self.count

    def __add__(self, other):
        return self.count + other


class Eager(Counter):
    def advance(self):
        return super().advance().advance_again()

    def advance_again(self):
        return Counter.advance(self)


@case((X,))
def classes(x):
    settings = Settings(scale=3.0)
    settings.shifts.append(1)
    counter = Eager.zero().advance()
    facts = counter.count, len(counter), counter + 1, hasattr(counter, "step")
    return x * settings.scale, settings.shifts, facts, Counter.double(x), getattr(counter, "z", 5)


class Stats:
    shape = (9,)

    def mean(self):
        return 4

    def sum(self):
        return 5


@case((Stats(),), (X,))
def object_where_a_tensor_was_guessed(value):
    return value.mean(), value.sum(), value.shape[0]


@case((X,))
def closures(x):
    scale = 2
    times = lambda value, extra=1: value * scale + extra
    scale = 3
    calls = 0

    def count():
        nonlocal calls
        calls += 1

    late = [lambda: i for i in range(3)]
    early = [lambda i=i: i for i in range(3)]
    count()
    count()
    return times(x), times(x, extra=0), calls, [f() for f in late], [f() for f in early]


def variadic(first, /, *rest, scale=1, **named):
    return first * scale, rest, named


@case((X, (1, 2), {"scale": 2, "other": 3}))
def variadic_calls(x, rest, named):
    halve = functools.partial(torch.mul, other=0.5)
    return variadic(x), variadic(x, *rest, **named), x.view(*x.shape[:-1], 2, 2), halve(x)


@case((5,))
def factorial(n: int):
    return 1 if n < 2 else n * factorial(n - 1)


@case((X, 1))
def indexing(x: Tensor, i: int):
    views = x[i], x[:, i], x[None, 1:, ::2], x[..., None], x[..., i, :], x[0, ..., 1], x[...]
    picked = x[[0, 2]], x[x > 0], x[torch.tensor([1]), 1:], x[True]
    y = x.clone()
    y[i, 1:] = 5
    y[y < 0] *= 2
    return views, picked, y


@case((X,))
def tensor_metadata(x):
    sizes = x.shape, x.size()[1:], x.shape[:1] + (2,), x.shape == (3, 4), x.size().numel()
    kinds = x.dtype, x.device, x.device.type, x.dtype.is_floating_point, x.long().dtype
    return sizes, kinds, x.stride(), x.ndim, x.T, torch.finfo(x.dtype).eps, x.tolist(), len(x)


@case((X,))
def python_level_torch_functions(x: Tensor):
    parts = x.chunk(2, 1), x.split(2), torch.split(x, [1, 2]), torch.where(x > 0)
    norms = x.norm(), torch.norm(x, 1, dim=1), F.normalize(x), torch.linalg.norm(x, dim=0)
    products = torch.einsum("ij,kj->ik", x, x), F.max_pool1d(x[None], 2), F.pad(x, (1, 1))
    made = x.new_tensor([1]), torch.zeros(2, 3, dtype=torch.int32), x.type(torch.int64)
    return parts, norms, products, made, x.where(x > 0, -x), 2**x, torch.ops.aten.neg.default(x)


@case((X,))
def type_comments_and_annotate(x, n=2):
    # type: (Tensor, int) -> Tensor
    items = torch.jit.annotate(list[Tensor], [])
    items.append(x * n)
    return torch.cat(items)


@case((X,))
def walrus_and_import(x):
    import math as maths

    if (n := x.size(0)) > 2:
        return maths.sqrt(n)
    return 0.0


@case(([1], {"a": 1}))
def augmented_assignment_changes_the_callers_containers(items, table):
    items += [2]
    items *= 2
    table |= {"b": 2}
    return len(items), len(table)


@case((X, True), (X, 2.5))
def small_print(x, n: int):
    log = []
    table = {log.append("key"): log.append("value") for _ in range(2)}
    sizes = x.shape * 2, (1,) + x.shape
    return log, table, sizes, "%d" % n, x.byte().dtype or None


@case((None,), (3,), ([1, 2],), ([1, 2.5],), ({"a": X},), ({"a": 1},), ((X, 1),), ((X,),))
def refinement_by_generic_types(value):
    is_numbers = torch.jit.isinstance(value, list[int])
    is_table = torch.jit.isinstance(value, dict[str, Tensor])
    is_pair = torch.jit.isinstance(value, (tuple[Tensor, int], int))
    return is_numbers, is_table, is_pair, torch.jit.isinstance(value, Optional[list[int]])


@case((X,))
def futures(x):
    first, second = (torch.jit.fork(torch.mul, x, k) for k in (2, 3))
    return torch.jit.wait(first) + second.wait()


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float


@pytest.mark.parametrize("cls", [Settings, Slotted])
def test_a_dataclass_may_refuse_new_attributes(cls):
    def program():
        made = cls(1.0)
        made.other = 2
        return made.other

    with pytest.raises(AttributeError, match="other"):
        lw.script(program)()


def test_a_recursive_closure_is_refused():
    def program(n):
        is_even = lambda k: k == 0 or is_odd(k - 1)
        is_odd = lambda k: k != 0 and is_even(k - 1)
        return is_even(n)

    with pytest.raises(lw.CompileError, match="recursive"):
        lw.script(program)


@pytest.mark.slow
@pytest.mark.parametrize(("function", "calls"), CASES)
def test_agrees_with_python(function, calls):
    compiled = lw.script(function)
    verify(compiled.graph)
    for args in calls:
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        assert_same(compiled(*ours), function(*theirs))
