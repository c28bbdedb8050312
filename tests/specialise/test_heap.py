"""Objects, lists and dicts that are made, changed and returned, or passed in and changed."""

import copy
from collections import OrderedDict
from dataclasses import dataclass

import pytest
import torch
from compiled_calls import watching
from torch import nn

import lampwork as lw


class Box:
    def __init__(self, tensors, sizes):
        self.tensors = tensors
        self.sizes = sizes


@dataclass(frozen=True)
class Pair:
    first: torch.Tensor
    second: float


class Blank:
    pass


def picture(value, seen):
    """All that Python can tell of a value: types, order, and which parts are one object."""
    if isinstance(value, (type(None), bool, int, float, str, type)):
        return repr(value)
    if isinstance(value, tuple):
        return [picture(item, seen) for item in value]
    if id(value) in seen:
        return "again", seen[id(value)]
    seen[id(value)] = len(seen)
    if isinstance(value, torch.Tensor):
        return value.dtype, value.requires_grad, value.detach().round(decimals=4).tolist()
    if isinstance(value, list):
        return type(value), [picture(item, seen) for item in value]
    items = value if isinstance(value, dict) else vars(value)
    return type(value), [(repr(key), picture(item, seen)) for key, item in items.items()]


def outcome(function, args):
    try:
        result = function(*args)
    except (ValueError, KeyError, IndexError) as error:
        result = type(error)
    return picture((result, args), {})


def agree(function, *args, steps=3, native=True):
    """Each call goes on from what the last one left in its arguments."""
    compiled, ours, theirs = lw.script(function), copy.deepcopy(args), copy.deepcopy(args)
    with watching() as variants:
        for _ in range(steps):
            assert outcome(compiled, ours) == outcome(function, theirs)
    refusals = {str(variant.refusal) for variant in variants if variant.refusal}
    assert native is None or (not refusals) == native, refusals
    return compiled


X = torch.tensor([1.0, -2.0, 3.0])


def returns_an_object(x):
    sizes = [(3, 4)]
    box = Box(x * 2, sizes)
    box.sizes.append((5, 6))
    box.itself = box
    return box, sizes, Pair(x, 0.5), [box.tensors]


def returns_an_ordered_dict(x):
    out = OrderedDict()
    for name in ("b", "a"):
        out[name] = x = x + 1
    other = out.copy()
    other.popitem(last=False)
    return out, other, OrderedDict(c=x), OrderedDict((k, v * 2) for k, v in out.items())


def fills_a_dict_in_a_loop_on_data(x):
    totals = {"sum": x * 0, "steps": 0}
    while totals["sum"].abs().sum() < 20:
        totals["sum"] = totals["sum"] + x
        totals["steps"] += 1
    return totals


def adds_a_key_on_one_path(x):
    out = {"x": x + 1}
    if x.sum() > 0:
        out["positive"] = True
    out["last"] = 2
    return out


def adds_an_attribute_on_one_path(x):
    made = Blank()
    if x.sum() < 0:
        made.negative = x * 2
    made.always = 1
    return made


@pytest.mark.parametrize(
    "function",
    [
        returns_an_object,
        returns_an_ordered_dict,
        fills_a_dict_in_a_loop_on_data,
        adds_a_key_on_one_path,
        adds_an_attribute_on_one_path,
    ],
)
def test_what_is_made_leaves_as_python_would_have_it(function):
    agree(function, X, steps=1)
    agree(function, -X, steps=1)


def updates_its_inputs(inputs):
    inputs["distance"] = inputs["position"].abs()
    inputs["position"] = inputs.pop("position") + 1
    inputs.setdefault("count", 0)
    inputs["count"] += 1
    inputs.update({1: None, "energy": inputs["distance"].sum()})
    return inputs


def slides_a_window(x, window):
    oldest = window.pop(0)
    window.append(x + oldest)
    window[0] = window[0] * 2
    window += [x]
    del window[-1]
    return torch.stack(window).sum(0)


def fails_half_way(x, state):
    state["before"] = x + 1
    state["log"].append(1)
    if x.sum() > 0:
        raise ValueError("positive")
    state["after"] = x


def keeps_its_own_containers(x, cache):
    if not hasattr(cache, "layers"):
        cache.layers = []
        cache.box = Box(x, cache.layers)
        cache.seen = 0
    cache.layers.append({"keys": x * 2})
    cache.layers[-1]["values"] = x * 3
    cache.seen += 1
    return cache.box, hasattr(cache, "seen"), [*cache.__dict__]


def changes_one_and_reads_another(x, first, second):
    first[0] = x + 1
    return second[0] * 2


def changes_an_attribute_through_its_dict(x, owner):
    owner.__dict__["tensors"] = x + 1
    return owner.tensors * 2


def test_a_dict_that_is_passed_in_is_changed_in_place():
    agree(updates_its_inputs, {"position": X, "name": "water"})
    agree(updates_its_inputs, OrderedDict(position=X))


def test_a_list_that_is_passed_in_is_changed_in_place():
    agree(slides_a_window, X, [X * 2, X * 3, X * 4])


@pytest.mark.parametrize("sign", [1, -1])
def test_an_error_leaves_the_changes_made_before_it(sign):
    agree(fails_half_way, X * sign, {"log": []})


def test_an_object_gains_attributes_that_share_a_list():
    agree(keeps_its_own_containers, X, Blank())


def test_two_arguments_may_turn_out_to_be_one_list():
    compiled = agree(changes_one_and_reads_another, X, [X * 5], [X * 7])
    both = [X * 5]
    torch.testing.assert_close(compiled(X, both, both), (X + 1) * 2)


def test_an_attribute_is_seen_to_change_through_its_dict():
    agree(changes_an_attribute_through_its_dict, X, Box(X * 5, 1), native=None)


def test_a_list_that_only_grows_is_compiled_once():
    def logs(x, history):
        history.append(x * 2)

    compiled, history = lw.script(logs), []
    with watching() as variants:
        for _ in range(20):
            compiled(X, history)
    assert len(history) == 20
    assert [variant.refusal for variant in variants] == [None]


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([0.5, 1.0, 2.0]))
        self.state = {"hidden": torch.zeros(3)}

    def forward(self, inputs):
        self.state["hidden"] = (self.state["hidden"] + inputs["x"] * self.scale).tanh()
        inputs["y"] = self.state["hidden"] * inputs["x"]
        return Box(OrderedDict(out=inputs["y"].exp()), [3])


def test_gradients_flow_through_containers_and_objects():
    gradients = []
    for wrap in (lambda model: model, lw.script):
        model = Streaming()
        run, inputs = wrap(model), {"x": X.clone().requires_grad_()}
        with watching() as variants:
            loss = sum(run(inputs).tensors["out"].sum() + inputs["y"].sum() for _ in range(2))
        assert not any(variant.refusal for variant in variants)
        gradients.append(torch.autograd.grad(loss, [model.scale, inputs["x"]]))
    torch.testing.assert_close(*gradients)


def test_a_frozen_module_changes_its_own_dict():
    model = Streaming().eval()
    frozen = lw.freeze(model)
    with torch.no_grad():
        for _ in range(3):
            got, want = (run({"x": X}).tensors for run in (frozen, model))
            torch.testing.assert_close(got, want)


def records_after_a_split(x):
    records = []
    rows = x[x > 0]
    if rows.numel() > 0:
        rows = rows[:, None]
    records.append({"rows": rows})
    if x.sum() > 4:
        records.append(("total", x.sum()))
    return [record["rows"] for record in records[:1]], len(records)


def test_a_list_of_records_is_changed_after_a_branch_on_data():
    for shift in (-5, 0, 5):
        agree(records_after_a_split, torch.arange(3.0) + shift, steps=1)
