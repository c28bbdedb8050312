"""A trace gives eager's answer whatever is changed between its calls.

Each scenario builds a program afresh, and gives it with a function that changes something it uses.
"""

import collections
import contextvars
import copy
import enum
import functools
import gc
import io
import logging
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lampwork as lw

SCENARIOS = []


def scenario(build):
    SCENARIOS.append(build)
    return build


def module_from(source, **variables):
    module = types.ModuleType("settings")
    vars(module).update(variables, torch=torch, nn=nn)
    exec(source, vars(module))
    return module


def setting(owner, name, value):
    return functools.partial(setattr, owner, name, value)


@scenario
def config_module():
    config = module_from("SCALE = 2.0")
    return lambda x: x * config.SCALE, setting(config, "SCALE", 3.0)


@scenario
def config_module_by_name():
    config = module_from("")
    return lambda x: x * getattr(config, "SCALE", 2.0), setting(config, "SCALE", 3.0)


@scenario
def config_from_an_expression():
    configs = [module_from("SCALE = 2.0")]
    return lambda x: x * configs[0].SCALE, setting(configs[0], "SCALE", 3.0)


@scenario
def global_under_super_and_in_a_property():
    source = """
K = 2.0
class Base(nn.Module):
    def forward(self, x): return x * K
class Child(Base):
    @property
    def shift(self): return K
    def forward(self, x): return super().forward(x) + self.shift
"""
    module = module_from(source)
    return module.Child(), setting(module, "K", 3.0)


@scenario
def global_tensor_in_a_helper():
    module = module_from("W = torch.ones(3)\ndef helper(x): return x * W + W.sum()")
    return lambda x: module.helper(x), setting(module, "W", torch.arange(3.0))


@scenario
def redefined_function():
    module = module_from("def inner(x): return x + 1\ndef outer(x): return inner(x)")
    return module.outer, setting(module, "inner", lambda x: x - 1)


@scenario
def reloaded_code():
    module = module_from("def inner(x): return x + 1\ndef other(x): return x * 4")
    return module.inner, setting(module.inner, "__code__", module.other.__code__)


@scenario
def shadowed_builtin():
    module = module_from("def outer(x): return abs(x)")
    return module.outer, setting(module, "abs", torch.neg)


class Scaled(nn.Module):
    def forward(self, x):
        return self.helper(x) * type(self).factor + self.table["shift"]

    def helper(self, x):
        return x.sin()


def own_class():
    return type("Own", (Scaled,), {"factor": 2.0, "table": {"shift": 1.0}})


@scenario
def class_attribute():
    return (cls := own_class())(), setting(cls, "factor", 5.0)


@scenario
def class_level_dict():
    return (cls := own_class())(), lambda: cls.table.update(shift=7.0)


@scenario
def redefined_method():
    return (cls := own_class())(), setting(cls, "helper", lambda self, x: x.cos())


@scenario
def redefined_operator():
    cls = type("Gain", (), {"__rmul__": lambda self, n: 2.0 * n})
    gain = cls()
    return lambda x: x * (3 * gain), setting(cls, "__rmul__", lambda self, n: 4.0 * n)


@scenario
def class_of_an_object_made_inside():
    cls = type("Options", (), {"gain": 2.0})

    def program(x):
        options = cls()
        return x * options.gain

    return program, setting(cls, "gain", 3.0)


@scenario
def replaced_forward():
    model = nn.Sequential(nn.Identity())
    return model, setting(model[0], "forward", torch.neg)


@scenario
def attribute_through_the_dict():
    model = nn.Identity()
    model.gain = 2.0
    return lambda x: x * vars(model)["gain"], setting(model, "gain", 3.0)


@scenario
def deleted_attribute():
    model = nn.Identity()
    model.gain = 2.0
    return lambda x: x * getattr(model, "gain", 5.0), lambda: delattr(model, "gain")


@scenario
def attribute_added_to_a_namespace():
    options = types.SimpleNamespace()
    return lambda x: x * getattr(options, "gain", 5.0), setting(options, "gain", 3.0)


@scenario
def attribute_of_a_function():
    def gain():
        return gain.value

    gain.value = 2.0
    return lambda x: x * gain(), setting(gain, "value", 3.0)


@scenario
def mutable_default():
    def program(x, gains=[2.0]):  # noqa: B006
        return x * gains[0]

    return program, lambda: program.__defaults__[0].insert(0, 3.0)


@scenario
def closure_behind_a_decorator():
    gain = 2.0

    def change():
        nonlocal gain
        gain = 3.0

    return torch.no_grad()(lambda x: x * gain), change


@scenario
def members_of_a_set():
    names = {"a"}
    return lambda x: x * 2 if "b" in names else x, lambda: names.add("b")


@scenario
def items_of_a_deque():
    recent = collections.deque([torch.ones(3)], maxlen=2)
    return lambda x: x + sum(recent), lambda: recent.append(torch.arange(3.0))


@scenario
def array_as_a_tensor():
    mean = np.ones(3, np.float32)
    return lambda x: x - torch.from_numpy(mean), lambda: mean.fill(4)


@scenario
def array_computed_with():
    table = np.arange(3)
    return (
        lambda x: x[table[::-1].copy()] * torch.tensor(np.sqrt(table), dtype=x.dtype) + table[1],
        lambda: table.__setitem__(1, 2),
    )


@scenario
def environment():
    name = "LAMPWORK_TEST_GAIN"
    return lambda x: x * float(os.getenv(name, "2")), lambda: os.environ.update({name: "3"})


@scenario
def context_variable():
    gain = contextvars.ContextVar("gain", default=2.0)
    return lambda x: x * gain.get(), lambda: gain.set(3.0)


@scenario
def thread_local():
    local = threading.local()
    return lambda x: x * getattr(local, "gain", 2.0), setting(local, "gain", 3.0)


@scenario
def torch_flag():
    flags = torch.backends.cudnn
    return lambda x: x * 2 if flags.benchmark else x, setting(flags, "benchmark", True)


@scenario
def torch_setting():
    return (
        lambda x: x * torch.finfo(torch.get_default_dtype()).bits,
        lambda: torch.set_default_dtype(torch.float64),
    )


@scenario
def patched_library():
    return nn.Sequential(nn.Softplus()), setting(F, "softplus", lambda x, *_: -x)


@scenario
def hook_on_all_modules():
    register = nn.modules.module.register_module_forward_hook
    return nn.Tanh(), lambda: register(lambda module, args, result: result + 1)


@scenario
def copied_object():
    options = type("Options", (), {})()
    options.gains = [2.0]
    return lambda x: x * copy.deepcopy(options).gains[0], setting(options, "gains", [3.0])


@scenario
def descriptor_with_state():
    gain = type("Gain", (), {"value": 2.0, "__get__": lambda self, *_: self.value})()
    owner = type("Owner", (), {"gain": gain})()
    return lambda x: x * owner.gain, setting(gain, "value", 3.0)


@scenario
def weak_reference():
    options = type("Options", (), {"gain": 2.0})()
    reference = weakref.ref(options)
    return lambda x: x * reference().gain, setting(options, "gain", 3.0)


@scenario
def cache_that_is_cleared():
    config = module_from("SCALE = 2.0")
    gain = functools.cache(lambda: config.SCALE)
    return lambda x: x * gain(), lambda: (setattr(config, "SCALE", 3.0), gain.cache_clear())


@scenario
def function_registered_later():
    dispatch = functools.singledispatch(lambda x: x + 1)
    return lambda x: dispatch(x), lambda: dispatch.register(torch.Tensor, lambda x: -x)


@scenario
def attribute_given_to_a_weight():
    weight = torch.ones(3)
    return lambda x: x * getattr(weight, "gain", 2.0), setting(weight, "gain", 3.0)


@scenario
def logging_level():
    log = logging.Logger("quiet", logging.ERROR)
    return lambda x: x * 2 if log.getEffectiveLevel() < 20 else x, lambda: log.setLevel(10)


@scenario
def attribute_under_another_name():
    class Options:
        def __getattribute__(self, name):
            return super().__getattribute__("gain" if name == "factor" else name)

    (options := Options()).gain = 2.0
    return lambda x: x * options.factor, setting(options, "gain", 3.0)


@scenario
def distribution():
    normal = torch.distributions.Normal(torch.zeros(3), torch.ones(3), validate_args=False)
    return lambda x: normal.log_prob(x), setting(normal, "loc", torch.ones(3))


@pytest.fixture(autouse=True)
def process_put_back(monkeypatch):
    monkeypatch.setattr(F, "softplus", F.softplus)
    # Importing torch's own test cases, as other tests do, freezes its flags.
    settings = torch.backends.flags_frozen.__globals__
    monkeypatch.setitem(settings, "__allow_nonbracketed_mutation_flag", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    yield
    torch.set_default_dtype(torch.float32)
    os.environ.pop("LAMPWORK_TEST_GAIN", None)
    nn.modules.module._global_forward_hooks.clear()


X = torch.tensor([-1.0, 0.5, 2.0])


@scenario
def view_of_a_dict():
    table = {"a": 2.0}
    gains = table.values()
    return lambda x: x * sum(gains), functools.partial(table.update, b=3.0)


@scenario
def list_in_an_enum():
    class Gains(enum.Enum):
        LOW = [2.0]  # noqa: RUF012

    return lambda x: x * Gains.LOW.value[0], functools.partial(Gains.LOW.value.insert, 0, 3.0)


@scenario
def tensor_that_becomes_a_parameter():
    holder = types.SimpleNamespace(gain=torch.ones(3))

    def program(x):
        return x * holder.gain * (2 if isinstance(holder.gain, nn.Parameter) else 1)

    return program, setting(holder, "gain", nn.Parameter(torch.ones(3)))


@pytest.mark.slow
@pytest.mark.parametrize("build", SCENARIOS, ids=lambda build: build.__name__)
def test_follows_a_change_and_stays_native(build):
    program, change = build()
    traced, before = lw.trace(program, X), program(X)
    assert_close(traced(X), before)
    assert lw.explain(traced, X).fallbacks == []
    change()
    assert not torch.equal(program(X), before)
    assert_close(traced(X), program(X))


@pytest.mark.parametrize(
    "build",
    [
        config_module,
        class_level_dict,
        redefined_method,
        members_of_a_set,
        array_as_a_tensor,
        attribute_under_another_name,
    ],
    ids=lambda build: build.__name__,
)
def test_file_holds_things_as_they_were_saved(build):
    program, change = build()
    lw.save(lw.trace(program, X), file := io.BytesIO())
    before = program(X)
    change()
    assert_close(lw.load(io.BytesIO(file.getvalue()))(X), before)


def test_outdated_trace_is_not_saved():
    program, change = redefined_function()
    traced = lw.trace(program, X)
    change()
    with pytest.raises(lw.CompileError, match="inner has changed"):
        lw.save(traced, io.BytesIO())


@pytest.mark.parametrize("build", [class_attribute, redefined_method])
def test_frozen_trace_follows_the_programs_own_code(build):
    program, change = build()
    frozen = lw.freeze(lw.trace(program, X))
    frozen(X)
    change()
    assert_close(frozen(X), program(X))


def test_frozen_trace_of_torchs_modules_assumes_nothing():
    frozen = lw.freeze(lw.trace(nn.Sequential(nn.Linear(3, 3), nn.ReLU()), X))
    assert "check_preconditions" not in str(frozen.graph)


def test_script_that_inlines_a_trace_follows_too():
    program, change = redefined_function()
    traced = lw.trace(program, X)

    def twice(x):
        return traced(traced(x))

    scripted = lw.script(twice)
    assert lw.explain(scripted, X).fallbacks == []
    scripted(X)
    change()
    assert_close(scripted(X), program(program(X)))


def test_setting_that_goes_back_and_forth_is_traced_once_each_way():
    program, _ = torch_flag()
    traced, graphs = lw.trace(program, X), set()
    for flag in [True, False] * 20:
        torch.backends.cudnn.benchmark = flag
        assert_close(traced(X), program(X))
        graphs.add(traced.graph)
    assert len(graphs) == 2


def test_librarys_variables_are_assumed_and_its_caches_filled(monkeypatch):
    source = """
GAIN, TABLES = 2.0, {}
def layer(x):
    if "ramp" not in TABLES:
        TABLES["ramp"] = torch.arange(3.0)
    return x * GAIN + TABLES["ramp"]
"""
    place = os.path.join(os.path.dirname(os.path.dirname(np.__file__)), "some_library.py")
    library = module_from(source, __name__="some_library", __file__=place)
    monkeypatch.setitem(sys.modules, "some_library", library)
    traced = lw.trace(library.layer, X)
    lw.save(traced, io.BytesIO())
    library.GAIN = 3.0
    assert_close(traced(X), library.layer(X))
    assert lw.explain(traced, X).fallbacks == []


def test_arguments_that_become_one_object():
    def program(a, b):
        return a + 1 if a is b else a - b

    traced = lw.trace(program, (X, X.clone()))
    assert_close(traced(X, X), X + 1)
    listed = lw.trace(lambda pair: pair[0] + (pair[0] is pair[1]), ([X, X.clone()],))
    assert_close(listed([X, X]), X + 1)


def test_operator_that_returns_its_operand():
    traced = lw.trace(lambda x: x + (x.float() is x), X.double())
    assert_close(traced(X.double()), X.double())
    assert_close(traced(X), X + 1)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x * 2 if type(x.size(0)) is int else x,
        lambda x: (lambda n: x * {int: 2}.get(type(n), 1))(len(x)),
    ],
)
def test_type_of_a_size(program):
    traced = lw.trace(program, X)
    for x in (X, X[:2]):
        assert_close(traced(x), x * 2)


class Level(nn.Module):
    def __init__(self):
        super().__init__()
        self._level = 0

    @property
    def level(self):
        return self._level

    @level.setter
    def level(self, value):
        self._level = value

    @functools.cached_property
    def ramp(self):
        return torch.arange(3.0)

    def forward(self, x):
        self.level += 1
        return x * self.ramp + self.level


def test_property_setter_and_cached_property():
    model, reference = Level(), Level()
    traced = lw.trace(model, X)
    assert vars(model).keys() == vars(reference).keys() and model.level == 0
    for _ in range(4):
        assert_close(traced(X), reference(X))
    assert model.level == 4 and lw.explain(traced, X).fallbacks == []


def test_replaced_rnn_weights():
    model, x = nn.GRU(2, 2), torch.randn(3, 1, 2)
    traced = lw.trace(model, x)
    model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}, assign=True)
    with torch.no_grad():
        for _ in range(2):
            assert_close(traced(x), model(x))
        assert lw.explain(traced, x).fallbacks == []


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x + isinstance(x, (int, nn.Parameter)),
        lambda x: x + (type(x) is torch.Tensor),
        lambda x: x + len(x.__class__.__name__),
    ],
)
def test_class_of_an_argument(program):
    traced = lw.trace(program, X)
    for x in (X, nn.Parameter(X.clone()), X):
        assert_close(traced(x), program(x))
        assert lw.explain(traced, x).fallbacks == []
    assert_close(traced(X.numpy()), program(X).numpy())
    with pytest.raises(lw.CompileError, match="cannot save"):
        lw.save(traced, io.BytesIO())


def test_argument_with_an_attribute_of_its_own():
    traced, marked = lw.trace(lambda x: x * getattr(x, "gain", 1), X), X.clone()
    marked.gain = 3
    assert_close([traced(X), traced(marked)], [X, X * 3])
    assert lw.explain(traced, X).fallbacks == []


def test_finalisers_are_no_part_of_a_trace():
    def program(x):
        gc.collect(0)
        return x + 1

    ran = []
    gc.disable()
    gc.callbacks.append(callback := lambda *_: os.getpid())
    try:
        garbage = Level()
        garbage.cycle = [garbage]
        reference = weakref.ref(garbage, lambda _: ran.append(os.getpid()))
        del garbage
        traced = lw.trace(program, X)
    finally:
        gc.callbacks.remove(callback)
        gc.enable()
    assert ran and reference() is None and lw.explain(traced, X).fallbacks == []
