"""`script` and `freeze`. Their use of torch waits until they are called."""

from __future__ import annotations

import copy
import io
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from lampwork.api.callables import Callable, ScriptFunction, ScriptMethod
from lampwork.api.modules import CompiledModule, LoadedModule
from lampwork.errors import CompileError
from lampwork.frontend.lowering.function import Function
from lampwork.frontend.resolve import forget_resolved
from lampwork.hosts.torch.torchscript import is_torchscript
from lampwork.runtime.weights.encodings import CODECS
from lampwork.runtime.weights.ownership import private_copy
from lampwork.system.gc_tuning import rare_collections


@rare_collections()
def script(program: object) -> Any:
    """Compile a function, an `nn.Module` or a class. It may be used as a decorator.

    A compiled module shares its parameters and attributes with the original. A class is checked
    and returned as it is, since compiled code works on ordinary instances. So is an instance, a
    list or a dict.
    """
    if isinstance(program, Callable):
        return program
    import torch

    from lampwork.api import torchscript

    if is_torchscript(program):
        return torchscript.compiled(program)
    # A class may have gained members since it was last looked at.
    forget_resolved()
    parts = program.modules() if isinstance(program, torch.nn.Module) else [program]
    if not any(hasattr(part, "__prepare_scriptable__") for part in parts):
        return _script(program)
    with suppress(CompileError):
        return _script(program, is_whole=True)
    return _script(_prepared(program))


def _prepared(program: object) -> Any:
    """What it asks TorchScript to compile in its place. Its parents are copied, not changed."""
    if is_torchscript(program):
        return program
    if prepare := getattr(program, "__prepare_scriptable__", None):
        program = prepare()
    children = getattr(program, "_modules", {})
    replaced = {name: _prepared(child) for name, child in children.items()}
    if any(replaced[name] is not child for name, child in children.items()):
        program = copy.copy(program)
        vars(program)["_modules"] = replaced
    return program


def _script(program: object, is_whole: bool = False) -> Any:
    """With `is_whole`, even a branch that may never be taken must compile."""
    import torch

    from lampwork.frontend.python.source import Origin, origin_of

    if isinstance(program, torch.nn.Module):
        return _script_module(program, is_whole)
    if isinstance(program, MethodType) and isinstance(program.__self__, torch.nn.Module):
        return getattr(script(program.__self__), program.__name__)
    if isinstance(program, FunctionType):
        return ScriptFunction(program, _script_function(program, is_whole))
    if isinstance(program, type) and not issubclass(program, torch.nn.Module):
        return _script_class(program)
    if type(program) in (list, dict):
        return program
    if not callable(program) and origin_of(type(program).__module__) is not Origin.RUNTIME:
        _script_class(type(program))
        return program
    given = "a module's class" if isinstance(program, type) else f"a {type(program).__name__}"
    raise TypeError(
        f"script takes a Python function, an nn.Module instance or a class, not {given}"
    )


def _script_function(python: FunctionType, is_whole: bool) -> Function:
    from lampwork.frontend.python.calls import entry_form, only_in_python

    function = entry_form(python) or only_in_python(python)
    if is_whole and function.holds_refusal():
        raise CompileError("a branch of it cannot be compiled")
    return function


def _script_module(module: Any, is_whole: bool) -> CompiledModule:
    from lampwork.api.torch_modules import ScriptModule
    from lampwork.frontend.examples import CallFollower

    for name, part in module.named_modules():
        if hasattr(type(part), "has_uninitialized_params") and part.has_uninitialized_params():
            raise CompileError(
                f"the lazy module `{name or type(part).__name__}` does not have its sizes yet",
                remedy="Call it once before compiling it.",
            )
    compiled = ScriptModule(module, None)
    for name in compiled._lampwork_entry_names():
        if method := compiled._lampwork_method(name):
            (follower := CallFollower(method.graph)).follow(method.graph, module)
            if is_whole and follower.has_met_refusal():
                raise CompileError("a branch of it cannot be compiled")
    return compiled


def _script_class(cls: type) -> type:
    from lampwork.frontend.python.calls import entry_form, is_left_to_python

    # The class is not yet bound to its name, so a method that uses the name must wait.
    for method in vars(cls).values():
        is_written = (
            isinstance(method, FunctionType) and method.__qualname__ == method.__code__.co_qualname
        )
        if is_written and not is_left_to_python(method):
            code = method.__code__
            if cls.__name__ not in (*code.co_names, *code.co_freevars):
                entry_form(method)
    return cls


@rare_collections()
def freeze(
    module: object,
    precision: str | None = None,
    calibration: Iterable[object] | None = None,
    keep_float32: Iterable[str] = (),
) -> Any:
    """A compiled copy of a module whose weights, being private, may be folded and packed.

    Its parameters do not require gradients. It keeps the module's mode, so call `eval()` first.

    With a `precision` of "bfloat16", "int8" or "int4", its products are computed in that.
    `calibration` is a list of argument tuples, from which the ranges of activations are chosen and
    each layer's error is measured. `keep_float32` names the layers to leave as they are.
    """
    keep = [keep_float32] if isinstance(keep_float32, str) else list(keep_float32)
    if precision in (None, "float32"):
        if precision is None and (calibration is not None or keep):
            raise ValueError("calibration and keep_float32 need a precision, such as 'int8'")
        return _frozen(module)
    from lampwork.precision import lower
    from lampwork.precision.calibration import checked_examples

    if not isinstance(precision, str) or precision not in CODECS:
        choices = ", ".join(map(repr, ("float32", *CODECS)))
        raise ValueError(f"precision must be one of {choices}, not {precision!r}")
    examples = checked_examples(calibration)
    if is_torchscript(getattr(module, "_lampwork_receiver", module)):
        from lampwork.api.loading import load
        from lampwork.api.saving import to_bytes

        module = load(io.BytesIO(to_bytes(script(module))))  # A live one hides its weights.
    lower(draft := _frozen(module), precision, examples, keep)
    return _frozen(draft)  # So that the changed weights lie in a file again.


def _frozen(module: object) -> Any:
    if isinstance(module, LoadedModule):
        weights = private_copy(module._lampwork_receiver, {}, module._lampwork_encodings())
        for parameter in type(module)(weights.root, None).parameters():
            if getattr(parameter, "requires_grad", False):
                parameter.requires_grad_(False)
        return type(module)(weights.root, weights)
    import torch

    from lampwork.api.torch_modules import frozen_copy

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"freeze takes a module, not a {type(module).__name__}")
    scripted = script(module)
    weights = frozen_copy(scripted._lampwork_receiver, scripted._lampwork_encodings())
    frozen = type(scripted)(weights.root, weights)
    if hasattr(type(scripted), "_lampwork_take_traces_of"):
        return frozen._lampwork_take_traces_of(scripted)
    for name, method in scripted._lampwork_methods.items():
        if method:  # Its graph may have been edited.
            function = method._lampwork_function().private_copy()
            function.compile()
            frozen._lampwork_methods[name] = ScriptMethod(frozen, name, function)
    return frozen
