"""Compile PyTorch functions, modules and TorchScript archives to native code."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Before any other module is read, since it notes what the files are.
from lampwork.system import source_stamp  # noqa: F401
from lampwork.system.gc_tuning import lasting_objects

if TYPE_CHECKING:
    from lampwork import passes, testing
    from lampwork.api.compiling import compile
    from lampwork.api.gradients import grad, value_and_grad
    from lampwork.api.loading import load
    from lampwork.api.preparing import prepare
    from lampwork.api.saving import save
    from lampwork.api.scripting import freeze, script
    from lampwork.api.serving import load_prepared
    from lampwork.api.tracing import trace, trace_module
    from lampwork.dispatch.reporting import forbid_compiling
    from lampwork.errors import CompileError, GuardFailed, NotCompiled
    from lampwork.explanation import explain
    from lampwork.ir.parser import parse_ir
    from lampwork.ir.scanner import ParseError
    from lampwork.passes import run_pass
    from lampwork.runtime.native.generators import manual_seed
    from lampwork.runtime.native.threads import get_num_threads, set_num_threads

__all__ = [
    "CompileError",
    "GuardFailed",
    "NotCompiled",
    "ParseError",
    "compile",
    "explain",
    "forbid_compiling",
    "freeze",
    "get_num_threads",
    "grad",
    "load",
    "load_prepared",
    "manual_seed",
    "parse_ir",
    "passes",
    "prepare",
    "run_pass",
    "save",
    "script",
    "set_num_threads",
    "testing",
    "trace",
    "trace_module",
    "value_and_grad",
]

# Each name is imported when first used, so a process that only runs a model loads only that part.
_HOMES = {
    "CompileError": "errors",
    "GuardFailed": "errors",
    "NotCompiled": "errors",
    "ParseError": "ir.scanner",
    "compile": "api.compiling",
    "explain": "explanation",
    "forbid_compiling": "dispatch.reporting",
    "freeze": "api.scripting",
    "get_num_threads": "runtime.native.threads",
    "grad": "api.gradients",
    "load": "api.loading",
    "load_prepared": "api.serving",
    "manual_seed": "runtime.native.generators",
    "parse_ir": "ir.parser",
    "passes": "passes",
    "prepare": "api.preparing",
    "run_pass": "passes",
    "save": "api.saving",
    "script": "api.scripting",
    "set_num_threads": "runtime.native.threads",
    "testing": "testing",
    "trace": "api.tracing",
    "trace_module": "api.tracing",
    "value_and_grad": "api.gradients",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lampwork' has no attribute '{name}'")
    with lasting_objects():
        home = import_module(f"lampwork.{_HOMES[name]}")
    value = globals()[name] = home if name == _HOMES[name] else getattr(home, name)
    return value


def __dir__() -> list[str]:
    return __all__
