"""Whatever compiled code relied on, a later call in which it has changed still gets it right."""

import collections
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from compiled_calls import agree, assert_same, watching
from torch import nn

import lampwork as lw
from lampwork.dispatch.regions import MOST_VARIANTS

X = torch.arange(4.0)


def compilations(variants):
    return len({variant for variant in variants if not variant.refusal})


def pooled(x, y):
    if len(x) % 3 == 0:
        x = x * 2
    return torch.cat([x, y]).softmax(0)[1::2] @ torch.ones(3, 2), x[: len(x) // 2].sum(0)


def stepping(x, y):
    for row in x:
        y = y + row
    return y


@pytest.mark.parametrize("function", [pooled, stepping])
def test_a_hundred_lengths_cost_three_compilations(function):
    calls = [[torch.randn(length, 3), torch.randn(5, 3)] for length in range(4, 104)]
    compiled = lw.script(function)
    with watching() as variants:
        for args in calls:
            assert_same(compiled(*args), function(*args))
    assert compilations(variants) <= 3


def test_a_counter_does_not_keep_compiling():
    compiled = lw.script(lambda x, n, scale: x * scale + n if n % 2 else x - n)
    with watching() as variants:
        results = [compiled(X, n, n / 4)[1].item() for n in range(100)]
    assert results == [n * 1.25 if n % 2 else 1 - n for n in range(100)]
    assert compilations(variants) <= 3


def test_the_variants_held_are_bounded():
    compiled, held = lw.script(lambda steps: len(steps)), weakref.WeakSet()
    for length in range(MOST_VARIANTS + 10):
        with watching() as variants:
            assert compiled(range(length)) == length
        held.update(variants)
    assert len(held) == MOST_VARIANTS


@pytest.mark.slow
@pytest.mark.parametrize("extra", [lambda x: x, lambda x: torch.special.airy_ai(x)])
def test_arguments_are_not_kept_alive(extra):
    def f(x):
        return extra(x.add_(1))

    compiled, x = lw.script(f), torch.ones(3)
    argument = weakref.ref(x)
    compiled(x)
    del x
    gc.collect()
    assert argument() is None


@pytest.mark.parametrize("kind", [set, collections.deque, list, bytearray])
def test_the_truth_of_a_container(kind):
    def f(x, items):
        return x + 1 if items else x

    agree(f, [X, kind([1])], [X, kind()], native=None)


def test_a_default_is_the_very_list_that_was_passed():
    def f(x, default):
        {"a": [1]}.get("b", default).append(2)
        return x

    agree(f, [X, [1]])


def test_equal_arguments_of_other_types():
    def f(a, mapping):
        return a, list(mapping)

    values = [1, True, 1.0, 0.0, -0.0, 0j, -0j, complex("nan"), range(0), range(2, 2)]
    agree(f, *([value, {value: 1}] for value in values), native=None)


def test_a_dict_keyed_by_a_number_that_varies():
    agree(lambda n: {n: n + 1}, [1], [2], [3])


def test_objects_start_to_be_the_same_one():
    def f(a, b):
        a.count += 1
        return b.count

    compiled = lw.script(f)
    one, other = types.SimpleNamespace(count=0), types.SimpleNamespace(count=0)
    assert (compiled(one, other), compiled(other, other), compiled(one, other)) == (0, 1, 1)


def test_a_buffer_is_seen_through_its_table_after_it_is_assigned():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.zeros(4))

        def forward(self, x):
            self.level = x + 1
            return [value * 2 for value in self._buffers.values()]

    assert_same(lw.script(Model())(X), Model()(X))


def test_weights_changed_through_data():
    module = nn.Linear(4, 3).requires_grad_(False)
    compiled = lw.script(module)
    for change in (lambda w: w.data.mul_(2), lambda w: setattr(w, "data", torch.ones(4, 3).t())):
        compiled(X)
        change(module.weight)
        assert_same(compiled(X), module(X))


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    @torch.jit.ignore
    def train_a_little(self, weight):
        weight.add_(1)

    def forward(self, x, steps):
        for _ in range(steps):
            x = x + self.weight.exp()
            self.train_a_little(self.weight)
        return x


def test_a_frozen_weight_that_python_changes_during_the_call():
    with torch.no_grad():
        assert_same(lw.freeze(Frozen())(X, 6), Frozen()(X, 6))


def test_a_frozen_weight_that_is_returned_and_then_changed():
    class Model(Frozen):
        def forward(self, x):
            return x * self.weight.exp(), self.weight[:2], self.weight * 2

    frozen = lw.freeze(Model())
    _, view, doubled = frozen(X)
    view.zero_()
    doubled.fill_(9)
    weight = torch.tensor([0.0, 0, 1, 1])
    assert_same(frozen(X), (X * weight.exp(), weight[:2], weight * 2))


class Store:
    def __init__(self):
        self.level = torch.ones(4)

    def __getitem__(self, key):
        return self.level


def test_a_frozen_weight_that_a_method_of_the_users_hands_out():
    def bump(store):
        store[0].add_(1)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.store = Store()

        def forward(self, x):
            x = x + self.store.level.exp()
            bump(self.store)
            return x

    module, frozen = Model(), lw.freeze(Model())
    assert_same([frozen(X) for _ in range(3)], [module(X) for _ in range(3)])


def test_a_frozen_module_takes_tensors_without_ordinary_storage():
    frozen = lw.freeze(nn.ReLU())
    frozen(X)
    assert_same(torch.vmap(frozen)(X.view(2, 2) - 2), (X.view(2, 2) - 2).relu())
    assert_same(frozen(X.to_mkldnn()).to_dense(), X)


def test_editing_the_graph():
    compiled = lw.script(lambda x: x.sin())
    compiled(X)
    (node,) = (node for node in compiled.graph.walk() if node.kind == "aten::sin")
    node.kind = "aten::cos"
    node.touch()
    assert_same(compiled(X), X.cos())


def test_tensors_that_only_look_ordinary():
    class Tagged(torch.Tensor):
        pass

    def f(x):
        return x * 2 + 1

    compiled = lw.script(f)
    for x in (X, X._neg_view(), X.as_subclass(Tagged), torch._efficientzerotensor(4), X):
        assert type(compiled(x)) is type(x)
        assert_same(compiled(x), f(x))
    assert compiled(X.to("meta")).is_meta


def test_the_default_dtype():
    compiled = lw.script(lambda x: x / 2)
    assert compiled(X.long()).dtype is torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert compiled(X.long()).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_awkward_and_read_only_arrays():
    def f(x):
        x += 1

    compiled = lw.script(f)
    unaligned = np.zeros(17, np.uint8)[1:].view(np.float32)
    for x in (np.zeros(4, np.float32), np.zeros(4, ">f4"), unaligned, np.zeros(8, "f")[::-2]):
        compiled(x)
        assert x.tolist() == [1] * 4
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        compiled(x)


def test_awkward_arrays_that_overlap_are_refused():
    def f(x, y):
        x += 1
        return y * 1

    compiled, memory = lw.script(f), np.zeros(8, ">f4")
    assert compiled(memory[:4], memory[4:]).tolist() == [0] * 4
    with pytest.raises(ValueError, match="overlaps"):
        compiled(memory[:4], memory[2:6])


def test_a_size_that_the_program_fixes_stays_a_constant():
    frozen = lw.freeze(model := nn.Linear(6, 3).requires_grad_(False))
    frozen(torch.randn(4, 6))
    with pytest.raises(RuntimeError):
        frozen(torch.randn(8, 12))
    x = torch.randn(5, 6)
    assert_same(frozen(x), model(x))
    rows, columns = frozen.graph_for(x).inputs[0].type.sizes
    assert rows < 0 and columns == 6


def blend(items, x):
    for item in items:
        x = (x + item).tanh()
    return x


def recurrence(x):
    rows, state, states = x.unbind(0), x[-1], []
    for n in range(len(rows)):
        state = (state + rows[n] * rows[-1]).tanh()
        states.append(state)
    return torch.stack(states)


CHANGING = {
    "list": (blend, lambda n: ([torch.randn(4) for _ in range(n)], X)),
    "tuple": (blend, lambda n: (tuple(torch.randn(n, 4)), X)),
    "dict": (lambda d, x: blend(d.values(), x), lambda n: (dict.fromkeys(range(n), X), X)),
    "ids": (lambda ids, x: x[torch.tensor(ids)].sum(), lambda n: ([k % 4 for k in range(n)], X)),
    "text": (lambda text, x: x * len(text.upper()), lambda n: ("a" * n, X)),
    "rows": (lambda x: (x * 2).unbind(0), lambda n: (torch.randn(n, 2),)),
    "tolist": (lambda x: sum(x.abs().tolist()), lambda n: (torch.arange(n),)),
}


@pytest.mark.slow
@pytest.mark.parametrize(("function", "make"), CHANGING.values(), ids=CHANGING)
def test_what_cannot_be_a_symbol_stops_compiling(function, make):
    compiled = lw.script(function)
    with watching() as variants:
        for length in range(5, 45):
            if length == 25:
                known = {variant.entry for variant in variants}
            args = make(length)
            assert_same(compiled(*args), function(*args))
    assert {variant.entry for variant in variants} == known


def test_a_batch_of_sequences_is_not_compiled_for_each_pattern_of_ties():
    def pooled_batch(batch):
        return torch.stack([x.sum(0) for x in batch])

    lengths = torch.randint(2, 7, (60, 6), generator=torch.Generator().manual_seed(0))
    compiled = lw.script(pooled_batch)
    with watching() as variants:
        for row in lengths.tolist():
            batch = [torch.randn(n, 3) for n in row]
            assert_same(compiled(batch), pooled_batch(batch))
    assert compilations(variants) <= 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [recurrence, lambda x: torch.stack([piece.sum(0) for piece in x.split(3)])]
)
def test_pieces_are_differentiated_natively_at_any_length(function):
    compiled = lw.script(function)
    with watching() as variants:
        for length in range(4, 20):
            x = torch.randn(length, 2, requires_grad=True)
            got, want = (torch.autograd.grad(f(x).sin().sum(), x) for f in (compiled, function))
            assert_same(got, want)
    assert len(set(variants)) == compilations(variants) <= 3


def test_a_piece_that_is_not_there_is_an_index_error():
    calls = [(torch.randn(n, 2), k) for n in (5, 7, 9, 11) for k in (-20, -1, 1, 2, 3, 4)]
    agree(lambda x, k: x.split(3)[k] * 2, *calls, native=None)


def without(key):
    table = {f"k{n}": n for n in range(12)}
    del table[key]
    return len(table)


def named(key):
    box = types.SimpleNamespace()
    setattr(box, key, 3)
    return getattr(box, key)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        without,
        named,
        lambda s: "{a}!".format(a=s),  # noqa: UP032
        lambda s: dict(zip([s, "k9"], [1, 2], strict=True)).get("k10"),
        lambda s: (len(dict([(s, 1), ("k11", 2)])), s, [s], s is None, isinstance(s, str)),  # noqa: C406
    ],
)
def test_a_string_that_keeps_changing_is_still_itself(function):
    agree(function, *((f"k{n}",) for n in range(12)), native=False)


def test_a_string_that_keeps_changing_inside_a_container():
    calls = [((f"k{n}", 1), [f"k{n}"]) for n in range(12)]
    agree(lambda pair, keys: (dict([pair]), keys + keys, pair[1]), *calls, native=False)
