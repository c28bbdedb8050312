"""Python's and torch's helpers, restated in the subset that compiles. Never called directly."""

from __future__ import annotations

import logging
import os
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.nn.modules import module as modules

from lampwork.hosts.torch import internals


def total(items: Any, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def waited(future: Any, mark: Any = "add_done_callback") -> Any:
    """The call that `fork` is given is made at once, and its result stands for its own future."""
    is_plain = isinstance(future, (torch.Tensor, tuple, list, dict, int, float, str))
    if is_plain or future is None or not hasattr(future, mark):
        return future
    wait = future.wait  # Called in one step, it would come back here.
    return wait()


def tuples_as_lists(a: Any, b: Any) -> Any:
    if isinstance(a, tuple) and isinstance(b, list):
        return list(a), b
    return a, list(b) if isinstance(b, tuple) and isinstance(a, list) else b


def any_true(items: Any) -> Any:
    return any(item for item in items)


def all_true(items: Any) -> Any:
    return all(item for item in items)


def enumerated(iterable: Any, start: Any = 0) -> Any:
    return [(position, item) for position, item in enumerate(iterable, start)]


def zipped(*iterables: Any, strict: Any = False) -> Any:
    columns = [list(x) if isinstance(x, torch.Tensor) else x.__iter__() for x in iterables]
    return rows_of(tuple(columns), strict)


def rows_of(columns: Any, strict: Any) -> Any:
    return list(zip(*columns, strict=strict))


def kept_view(owner: Any, name: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`owner.name()`, as Python's own view or iterator where compiled code would have a list."""
    is_table = isinstance(owner, (dict, torch.nn.ModuleDict, torch.nn.ParameterDict))
    if is_table or (name not in ("keys", "values", "items") and isinstance(owner, torch.nn.Module)):
        return view_in_python(owner, name, args, kwargs)
    return getattr(owner, name)(*args, **kwargs)


def view_in_python(owner: Any, name: Any, args: Any, kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def conforms(value: Any, pattern: Any) -> Any:
    """`torch.jit.isinstance`. A pattern is a word, and then a class or more patterns."""
    word, parts = pattern[0], pattern[1:]
    if word == "class":
        return isinstance(value, parts[0])
    if word == "any":
        return any(conforms(value, part) for part in parts)
    if word == "list":
        return isinstance(value, list) and all(conforms(item, parts[0]) for item in value)
    if word == "dict":
        return isinstance(value, dict) and conforms(
            list(value.items()), ("list", ("tuple", *parts))
        )
    fits = isinstance(value, tuple) and len(value) == len(parts)
    return fits and all(conforms(item, part) for item, part in zip(value, parts, strict=True))


def attribute_or(owner: Any, name: Any, default: Any) -> Any:
    return getattr(owner, name) if hasattr(owner, name) else default


def holds_attribute(owner: Any, name: Any) -> Any:
    return name in owner.__dict__


def module_holds_attribute(module: Any, name: Any) -> Any:
    registered = name in module._parameters or name in module._buffers or name in module._modules
    return registered or name in module.__dict__


def call_partial(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function.func(*function.args, *args, **{**function.keywords, **kwargs})


def check(condition: Any, message: Any = "Expected cond to be True, but got False") -> None:
    if not condition:
        raise RuntimeError(message if isinstance(message, str) else message())


def assert_true(condition: Any, message: Any) -> None:
    assert condition, message


def is_callable(value: object) -> bool:
    if isinstance(value, (FunctionType, MethodType, torch.nn.Module)):
        return True
    return not isinstance(value, torch.Tensor) and hasattr(value, "__call__")  # noqa: B004


def reduced(function: Any, iterable: Any, *first: Any) -> Any:
    items = [*first, *iterable]
    if not items:
        raise TypeError("reduce() of empty iterable with no initial value")
    result = items[0]
    for item in items[1:]:
        result = function(result, item)
    return result


def cached_value(member: Any, owner: object, cls: type) -> object:
    value = member.func(owner)
    setattr(owner, member.attrname, value)
    return value


def log_debug(logger: logging.Logger, /, *args: Any, **kwargs: Any) -> None:
    if logger.isEnabledFor(10):
        log_in_python(logger, "debug", args, kwargs)


def log_info(logger: logging.Logger, /, *args: Any, **kwargs: Any) -> None:
    if logger.isEnabledFor(20):
        log_in_python(logger, "info", args, kwargs)


def log_warning(logger: logging.Logger, /, *args: Any, **kwargs: Any) -> None:
    if logger.isEnabledFor(30):
        log_in_python(logger, "warning", args, kwargs)


def log_in_python(logger: logging.Logger, level: str, args: Any, kwargs: Any) -> None:
    getattr(logging.Logger, level)(logger, *args, **kwargs)


def counted(steps: torch.Tensor, *bounds: Any) -> list[Any]:
    """`torch.arange(*bounds).tolist()`, which code uses for dims, without reading the tensor."""
    if all(isinstance(bound, int) for bound in bounds):
        start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        return list(range(start, stop, step))
    return list(steps.tolist())


def as_bound(value: Any) -> Any:
    is_index = isinstance(value, torch.Tensor) and value.dtype == torch.int64 and value.dim() == 0
    return int(value) if is_index else value


def is_all_true(verdicts: torch.Tensor) -> torch.Tensor:
    return verdicts.all()


def unwrap_optional(value: object) -> object:
    assert value is not None, "Unwrapping null optional"
    return value


def default_dtype() -> Any:
    return torch.empty([0]).dtype


def broadcast_shapes(*shapes: Any) -> Any:
    one = torch.empty([])
    return torch.broadcast_tensors(one, *[one.expand(shape) for shape in shapes])[0].shape


def einsum(equation: Any, *operands: Any) -> Any:
    if not isinstance(equation, str):
        return einsum_of_sublists(equation, *operands)
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        return internals.einsum(equation, list(operands[0]))
    return internals.einsum(equation, list(operands))


def einsum_of_sublists(*args: Any) -> Any:
    return torch.einsum(*args)


def autograd_grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    only_inputs: Any = True,
    allow_unused: Any = None,
    is_grads_batched: Any = False,
    materialize_grads: Any = False,
) -> Any:
    if (
        is_grads_batched
        or isinstance(inputs, dict)
        or (materialize_grads and allow_unused is False)
    ):
        rest = (only_inputs, allow_unused, is_grads_batched, materialize_grads)
        return grad_in_python(outputs, inputs, grad_outputs, retain_graph, create_graph, *rest)
    inputs, seeds = listed(inputs), None if grad_outputs is None else listed(grad_outputs)
    may_be_unused = bool(allow_unused or materialize_grads)
    found = torch.ops.aten.grad(
        listed(outputs), inputs, seeds, retain_graph, create_graph, may_be_unused
    )
    if materialize_grads:
        found = [zeros_or(found[n], inputs[n], create_graph) for n in range(len(inputs))]
    return tuple(found)


def listed(tensors: Any) -> Any:
    return list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]


def zeros_or(gradient: Any, like: Any, requires_grad: Any) -> Any:
    return torch.zeros_like(like).requires_grad_(requires_grad) if gradient is None else gradient


def grad_in_python(*args: Any) -> Any:
    return torch.autograd.grad(*args)


def new_tensor(
    like: Any, data: Any, dtype: Any = None, device: Any = None, requires_grad: Any = False
) -> Any:
    dtype = like.dtype if dtype is None else dtype
    device = like.device if device is None else device
    if requires_grad:
        return torch.tensor(data, dtype=dtype, device=device, requires_grad=True)
    return torch.tensor(data, dtype=dtype, device=device)


def has_hooks_for_python(module: Any) -> Any:
    """Whether a call involves hooks that only torch's own `__call__` knows how to run."""
    if modules._global_forward_hooks or modules._global_forward_pre_hooks:
        return True
    if not torch.is_grad_enabled():
        return False
    everywhere = bool(modules._global_backward_hooks or modules._global_backward_pre_hooks)
    return everywhere or bool(module._backward_hooks) or bool(module._backward_pre_hooks)


def has_forward_hooks(module: Any) -> Any:
    return bool(module._forward_pre_hooks) or bool(module._forward_hooks)


def call_with_hooks(module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
    for key, hook in module._forward_pre_hooks.items():
        if key in module._forward_pre_hooks_with_kwargs:
            replaced = hook(module, args, kwargs)
            if replaced is not None:
                args, kwargs = replaced
        else:
            replaced = hook(module, args)
            if replaced is not None:
                args = replaced if isinstance(replaced, tuple) else (replaced,)
    output = forward(*args, **kwargs)
    for key, hook in module._forward_hooks.items():
        if key in module._forward_hooks_with_kwargs:
            replaced = hook(module, args, kwargs, output)
        else:
            replaced = hook(module, args, output)
        if replaced is not None:
            output = replaced
    return output


def call_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


def call_hooked_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_with_hooks(module, module.forward, args, kwargs)


def flat_weights(rnn: Any) -> Any:
    """A recurrent module's list of its weights, which only eager's own `forward` would refresh."""
    names = rnn._flat_weights_names
    if hasattr(rnn, "parametrizations"):
        # Eager computes each this often, which matters to one with state, such as a spectral norm.
        first = [name for name in names if name in rnn.parametrizations._modules][:1]
        for name in first + first + names:
            getattr(rnn, name)
    # A file leaves out the weak references, and the list too unless it was edited by hand.
    if hasattr(rnn, "parametrizations") or rnn._flat_weights is None:
        return [getattr(rnn, name) for name in names]
    if len(rnn._flat_weight_refs) > 0:
        pairs = zip(names, rnn._flat_weights, strict=True)
        if not all(getattr(rnn, name, None) is weight for name, weight in pairs):
            refresh_in_python(rnn)
    return rnn._flat_weights


def refresh_in_python(rnn: Any) -> None:
    rnn._update_flat_weights()


def child_at(container: Any, index: Any) -> Any:
    """`Sequential.__getitem__` and `ModuleList.__getitem__`, without making a module."""
    if not isinstance(index, slice):
        return list(container._modules.values())[index]
    if has_class(container, torch.nn.ModuleList):
        return Layers(list(container._modules.values())[index])
    if has_class(container, torch.nn.Sequential) and not has_hooks_for_python(container):
        return Chain(list(container._modules.values())[index])
    return slice_in_python(container, index)


def has_class(value: Any, cls: Any) -> Any:
    return type(value) is cls


def slice_in_python(container: Any, index: Any) -> Any:
    return container[index]


def mapping_contains(mapping: Any, key: object) -> bool:
    try:
        mapping[key]
    except KeyError:
        return False
    return True


def mapping_get(mapping: Any, key: Any, default: object = None) -> object:
    if mapping is os.environ:
        return os.getenv(key, default)
    try:
        return mapping[key]
    except KeyError:
        return default


class Layers:
    """A slice of a `ModuleList`."""

    _lampwork_stands_for: type = torch.nn.ModuleList

    def __init__(self, layers: Any) -> None:
        self.layers = layers

    def __add__(self, other: Any) -> Any:
        return Layers(self.layers + list(other))

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Any:
        return iter(self.layers)

    def __getitem__(self, index: Any) -> Any:
        return Layers(self.layers[index]) if isinstance(index, slice) else self.layers[index]


class Chain(Layers):
    """A slice of a `Sequential`."""

    _lampwork_stands_for = torch.nn.Sequential

    def __call__(self, value: Any) -> Any:
        for layer in self.layers:
            value = layer(value)
        return value

    def __add__(self, other: Any) -> Any:
        return Chain(self.layers + list(other))

    def __getitem__(self, index: Any) -> Any:
        return Chain(self.layers[index]) if isinstance(index, slice) else self.layers[index]


refresh_in_python._torchscript_modifier = "ignore"  # type: ignore[attr-defined]
log_in_python._torchscript_modifier = "ignore"  # type: ignore[attr-defined]
view_in_python._torchscript_modifier = "ignore"  # type: ignore[attr-defined]
slice_in_python._torchscript_modifier = "ignore"  # type: ignore[attr-defined]
grad_in_python._torchscript_modifier = "ignore"  # type: ignore[attr-defined]
einsum_of_sublists._torchscript_modifier = "ignore"  # type: ignore[attr-defined]
