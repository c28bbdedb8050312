"""`trace` and `trace_module`. Their use of torch waits until they are called."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any

from lampwork.api.callables import Callable
from lampwork.api.scripting import script
from lampwork.hosts.torch.torchscript import is_torchscript
from lampwork.hosts.torch.values import is_tensor
from lampwork.system.gc_tuning import rare_collections

Dynamic = Mapping[int | str, Sequence[int] | int]

# torch.jit.trace takes these to check or to loosen a trace, which guards make needless.
_WITHOUT_EFFECT = frozenset({"check_trace", "check_tolerance", "strict", "optimize"})


def trace(
    program: object,
    example_inputs: object = None,
    *,
    example_kwarg_inputs: Mapping[str, Any] | None = None,
    dynamic: Dynamic | None = None,
    check_inputs: Sequence[Any] | None = None,
    **options: object,
) -> Any:
    """Compile a function or an `nn.Module` by running it once on the examples.

    The result gives eager's answer for other arguments too: a call that fails one of the trace's
    guards is traced in its turn. `dynamic` maps an argument's name or position to the dims whose
    sizes will vary, and each of `check_inputs` is traced as well.
    """
    _check_options(options)
    if isinstance(program, Callable):
        warnings.warn("it is compiled already, and is returned as it is", stacklevel=2)
        return program
    if is_torchscript(program):  # It has its control flow, which a trace would lose.
        return script(program)
    if isinstance(program, type) or not callable(program):
        given = "a class" if isinstance(program, type) else f"a {type(program).__name__}"
        raise TypeError(f"trace takes a function or an nn.Module instance, not {given}")
    if example_inputs is None and example_kwarg_inputs is None:
        raise TypeError("trace needs example inputs: a tuple of arguments, which may be empty")
    import torch

    from lampwork.api.traced import TracedCalls, TracedFunction, TracedModule

    owner, method = program, "__call__"
    if isinstance(program, MethodType) and isinstance(program.__self__, torch.nn.Module):
        owner = program.__self__
        method = "__call__" if program.__name__ == "forward" else program.__name__
    is_module = isinstance(owner, torch.nn.Module) and method == "__call__"
    traced: Any = (
        TracedModule(owner, None) if is_module else TracedFunction(TracedCalls(owner, method, None))
    )
    named = dict(example_kwarg_inputs or {})
    _trace_call(traced, _as_arguments(example_inputs), named, dynamic or {})
    for other in check_inputs or ():
        is_named = example_inputs is None
        _trace_call(traced, () if is_named else _as_arguments(other), other if is_named else named)
    return traced


def trace_module(
    module: Any,
    inputs: Mapping[str, Any],
    *,
    example_inputs_is_kwarg: bool = False,
    dynamic: Mapping[str, Dynamic] | None = None,
    **options: Any,
) -> Any:
    """Trace several methods of a module. `inputs` and `dynamic` are keyed by their names."""
    import torch

    from lampwork.api.traced import TracedModule

    _check_options(options)
    if not isinstance(module, torch.nn.Module) or isinstance(module, Callable):
        raise TypeError(f"trace_module takes a plain nn.Module, not a {type(module).__name__}")
    if not isinstance(inputs, Mapping):
        raise TypeError("trace_module takes a dict from the names of methods to example inputs")
    traced = TracedModule(module, None)
    for name, example in inputs.items():
        if not callable(getattr(module, name, None)):
            raise AttributeError(f"{type(module).__name__} has no method `{name}` to trace")
        traced._lampwork_trace_method(name)
        args, named = ((), example) if example_inputs_is_kwarg else (_as_arguments(example), {})
        _trace_call(getattr(traced, name), args, named, (dynamic or {}).get(name, {}))
    return traced


def _check_options(options: Mapping[str, object]) -> None:
    if unknown := sorted(options.keys() - _WITHOUT_EFFECT):
        raise TypeError(f"trace has no option `{unknown[0]}`")


def _as_arguments(example: Any) -> tuple[Any, ...]:
    if example is None:
        return ()
    return tuple(example) if type(example) in (tuple, list) else (example,)


@rare_collections()
def _trace_call(
    traced: Any, args: Sequence[Any], named: Mapping[str, Any], dynamic: Dynamic | None = None
) -> None:
    variants, (_, *everything) = traced.executor_for(args, named)
    if dynamic:
        variants.varying = _varying_dims(dynamic, variants.names, everything)
        variants.trace_other_sizes(everything)
    variants.trace_example(everything)


def _varying_dims(
    dynamic: Dynamic, names: Sequence[str], args: Sequence[Any]
) -> dict[int, list[int]]:
    """By the position of each among the graph's inputs, where the program itself is first."""
    varying = {}
    for key, given in dynamic.items():
        if key not in names and key not in range(len(args)):
            raise ValueError(f"`dynamic` names {key!r}, but the arguments are {', '.join(names)}")
        position = names.index(key) if isinstance(key, str) else key
        rank = args[position].ndim if is_tensor(args[position]) else 0
        dims = [given] if isinstance(given, int) else given
        if outside := [dim for dim in dims if dim not in range(-rank, rank)]:
            raise ValueError(f"`dynamic` names dim {outside[0]}, which {names[position]} lacks")
        varying[position + 1] = [dim % rank for dim in dims]
    return varying
