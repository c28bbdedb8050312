"""The Python functions that a variant's calls to the host arrive at, as text that can be stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lampwork.hosts.torch import operators
from lampwork.hosts.torch.loaded import is_torch_tensor
from lampwork.hosts.torch.modes import is_inference_mode_enabled
from lampwork.hosts.torch.tensors import increment_versions
from lampwork.ir.expr import Var
from lampwork.ir.graph import Node
from lampwork.ir.kinds import Kind
from lampwork.ops.builtins.table import builtin_named
from lampwork.ops.symbolic.host_calls import Site
from lampwork.runtime.fallback.host_calls import CallTable, HostCalls, Resumer
from lampwork.runtime.guards.arguments import Parameter
from lampwork.runtime.guards.queries import Inputs
from lampwork.runtime.python_code import PythonCode
from lampwork.runtime.variants import guarded_function

CALLS = "calls"  # What a variant's code names its `HostCalls`.
CALLEE = "callee"  # What a function names the list that holds its operator.


class CallFunction(NamedTuple):
    site: Site
    lines: list[str]  # The body of a function of the `HostCalls` and the row of operands, `r`.
    globals: dict[str, object]

    def defined(self) -> Any:
        code = PythonCode()
        code.globals = {**self.globals, CALLEE: _callee(self.site.node)}
        return code.define([f"def call({CALLS}, r):", *(f" {x}" for x in self.lines)], "call")


class CallCode(NamedTuple):
    functions: dict[int, CallFunction]  # By the code of the call.
    names: list[str]  # Of the caller's objects among the operands, as the guards know them.

    def start(self, inputs: Inputs, count: int, resumer: Resumer, handle: Var) -> str:
        """Make `handle` the last parameter, and give the line that makes the `HostCalls` that it
        stands for. The variant takes `count` arguments."""
        code, sites = inputs.code, [function.site for function in self.functions.values()]
        names, find_again, arguments = self.names, None, ""
        if any(site.is_opaque for site in sites):
            names = list(dict.fromkeys([*names, *inputs.names_read()]))
            find_again = guarded_function(code, count, f"({row(names)})")
        if any(site.is_opaque or site.restarts for site in sites):
            arguments = row([f"a{n}" for n in range(count)])
        functions = {number: function.defined() for number, function in self.functions.items()}
        table = code.constant(CallTable(functions, resumer, find_again))
        inputs.parameters.append(Parameter(handle, f"id({CALLS})", 0))
        return f"{CALLS} = {code.call(HostCalls, table, f'({arguments})', f'({row(names)})')}"


def row(items: Sequence[str]) -> str:
    return "".join(f"{item}, " for item in items)


def _callee(node: Node) -> list[Callable[..., Any]]:
    """A list of one function. An operator's overload is chosen when it first has real operands."""
    if node.kind == Kind.PYTHON_OP:
        return [node.attributes["function"]]
    if (builtin := builtin_named(node.kind)) is not None and builtin.effect:
        return [builtin.function]
    if node.kind.startswith(("quantized::", "aten::quantized_")):  # A `Packed` must be converted.
        return [lambda *args, **kwargs: operators.run(node.kind, args, kwargs)]

    def first_call(*args: object, **kwargs: object) -> Any:
        held[0] = operators.runner(node.kind, args, kwargs)
        return held[0](*args, **kwargs)

    held: list[Callable[..., Any]] = [first_call]
    return held


def may_write(results: Sequence[Any]) -> bool:
    """Whether a write to an inference tensor is reached, and so raises, is left to torch."""
    tensors = filter(is_torch_tensor, results)
    return not any(x.is_inference() for x in tensors) or is_inference_mode_enabled()


def note_writes(results: Sequence[object]) -> None:
    increment_versions([x for x in results if hasattr(x, "is_inference")])
