"""Writes the Python function that each call from native code to the host arrives at."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

from lampwork.compiler.exits import Finisher
from lampwork.hosts.torch import operators
from lampwork.hosts.torch.loaded import is_grad_enabled, is_torch_tensor, set_grad_enabled
from lampwork.hosts.torch.modes import is_inference_mode_enabled
from lampwork.hosts.torch.tensors import increment_versions
from lampwork.ir.expr.buffers import Buffer, Role
from lampwork.ir.graph import Node
from lampwork.ir.kinds import Kind
from lampwork.ir.loops.program import Call, Program, TensorResult, Update, walk
from lampwork.loops.analysis.aliases import Aliases
from lampwork.ops.builtins.table import builtin_named
from lampwork.ops.symbolic.host_calls import (
    ConstantForm,
    ContainerForm,
    Form,
    NumberForm,
    OperandForm,
    Site,
    TensorForm,
    forms_in,
)
from lampwork.ops.symbolic.host_objects import HostObject
from lampwork.ops.symbolic.scalars import same
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Outcome, leaf_key, leaves, parts
from lampwork.runtime.fallback.host_calls import CallTable, HostCalls, Resumer, layouts
from lampwork.runtime.guards.queries import Inputs
from lampwork.runtime.native.binding import Host
from lampwork.runtime.python_code import PythonCode
from lampwork.runtime.variants import guarded_function

CALLS = "calls"  # What a variant's code names its `HostCalls`.


class Writes(NamedTuple):
    """What native code may write to after a call: any of its results, and which of its operands."""

    results: bool = False
    operands: Container[Buffer] = ()


def _writes_after_calls(program: Program) -> dict[int, Writes]:
    statements = list(walk(program.body))
    group = Aliases(Program(body=program.body), through_host=False).group
    last = {group(s.buffer): n for n, s in enumerate(statements) if isinstance(s, Update)}
    found = {}
    for position, call in enumerate(statements):
        if isinstance(call, Call):
            lent = (x.place.buffer for x in call.operands if isinstance(x, TensorResult))
            found[call.code] = Writes(
                any(isinstance(x, Buffer) and group(x) in last for x in call.targets),
                {buffer for buffer in lent if last.get(group(buffer), -1) > position},
            )
    return found


def start_of_calls(
    outcomes: Sequence[Outcome], program: Program, inputs: Inputs, count: int, resumer: Resumer
) -> str:
    """The line that makes a variant's `HostCalls`. The variant takes `count` arguments."""
    written = _writes_after_calls(program)
    calls = {code: outcome.call for code, outcome in enumerate(outcomes) if outcome.call}
    lent = (part for call in calls.values() for part in _read_objects(call.operands))
    names = list(dict.fromkeys(lent))
    find_again, arguments = None, ""
    if any(call.site.is_opaque for call in calls.values()):
        names = list(dict.fromkeys([*names, *inputs.names_read()]))
        find_again = guarded_function(inputs.code, count, f"({_row(names)})")
    if any(call.site.is_opaque or call.site.restarts for call in calls.values()):
        arguments = _row([f"a{n}" for n in range(count)])
    functions = {
        code: _function(call.site, call.operands, names, written.get(code, Writes()))
        for code, call in calls.items()
    }
    table = inputs.code.constant(CallTable(functions, resumer, find_again))
    return f"{CALLS} = {inputs.code.call(HostCalls, table, f'({arguments})', f'({_row(names)})')}"


def _row(items: Sequence[str]) -> str:
    return "".join(f"{item}, " for item in items)


def _read_objects(lent: Outcome) -> list[str]:
    """The names by which the guards know the caller's objects among the operands."""
    objects = (x for x in parts((lent.value, [*lent.made.values()])) if isinstance(x, HostObject))
    return [x.handle.name for x in objects if x.handle and not x.handle.fixed]


def _function(site: Site, lent: Outcome, found: Sequence[str], writes: Writes) -> Any:
    code = PythonCode("call_")
    lines = [f"{name} = {CALLS}.found[{found.index(name)}]" for name in _read_objects(lent)]
    finisher = Finisher(code, Host.TORCH, lent, is_public=True)
    finisher.assign()
    operands = [code.local(finisher.expression(x, True)) for x in lent.value]
    lines += [*code.take_lines(), f"{CALLS}.operands, {CALLS}.row = ({_row(operands)}), r"]

    # Native code watches the tensors that own memory. A view is an object made just for the call.
    tensors = [(f"r[{n}]", x) for n, x in enumerate(lent.leaves, 1) if isinstance(x, Tensor)]
    given = set(map(leaf_key, leaves((lent.value, [*lent.made.values()]))))
    tensors = [(name, x) for name, x in tensors if leaf_key(x) in given]
    views = [name for name, x in tensors if site.may_resize and not same(x.role, Role.OWNER)]
    tests = [f"{code.call(layouts, f'({_row(views)})')} == before"] if views else []
    lines += [f"before = {code.call(layouts, f'({_row(views)})')}"] if views else []

    lines += _guarded_call(code, site, operands)
    if site.restarts:
        lines.append(f"{CALLS}.made += (({code.constant(site.node)}, result),)")
    if site.prediction is None:
        return code.define(_definition([*lines, f"{CALLS}.result = result"]), "call")
    form, results = site.prediction.form, list[str]()
    if site.is_used:
        tests += _tests(code, form, "result", operands, results)
    if site.is_opaque:
        if isinstance(form, ContainerForm) and not issubclass(form.kind, tuple):
            count = code.constant(sys.getrefcount)
            lines += ["unshared = []", f"is_unshared = {count}(result) == {count}(unshared)"]
            tests.append("is_unshared")
        made = [x for x, part in zip(results, _leaves(form), strict=True) if part is TensorForm]
        tests += [f"{x} is not {name}" for x in made for name, _ in tensors]
        tests += [f"{CALLS}.grad_mode is {site.grad_mode}"] if site.grad_mode is not None else []
        tests.append(f"{CALLS}.finds_the_same()")
    tests += [code.call(_may_write, f"({_row(results)})")] if writes.results else []
    lines.append(f"{CALLS}.result = result")
    lines += [f"if not ({' and '.join(tests)}): return None"] if tests else []
    # Autograd may have saved one of them.
    changed = [name for name, x in tensors if site.is_opaque and x.buffer in writes.operands]
    if changed := changed + (results if writes.results else []):
        lines.append(code.call(_note_writes, f"({_row(changed)})"))
    return code.define(_definition([*lines, f"return ({_row(results)})"]), "call")


def _definition(lines: Sequence[str]) -> list[str]:
    return [f"def call({CALLS}, r):", *(f" {line}" for line in lines)]


def _leaves(form: Form) -> Iterator[type]:
    return (type(x) for x in forms_in(form) if isinstance(x, (TensorForm, NumberForm)))


def _may_write(results: Sequence[Any]) -> bool:
    """Whether a write to an inference tensor is reached, and so raises, is left to torch."""
    tensors = filter(is_torch_tensor, results)
    return not any(x.is_inference() for x in tensors) or is_inference_mode_enabled()


def _note_writes(results: Sequence[object]) -> None:
    increment_versions([x for x in results if hasattr(x, "is_inference")])


def _guarded_call(code: PythonCode, site: Site, operands: Sequence[str]) -> list[str]:
    """Lines that set `result`. An error is kept until native code has left in good order."""
    node = site.node
    count = len(operands) - len(node.keywords)
    named = [code.keyword(*pair) for pair in zip(node.keywords, operands[count:], strict=True)]
    call = f"{code.constant(_callee(node))}[0]({', '.join([*operands[:count], *named])})"
    lines = [f"try: result = {call}", "except BaseException as error:"]
    lines += [f" {CALLS}.error = error", " return None"]
    if site.grad_mode is None:
        return lines
    switch = code.constant(set_grad_enabled)
    before = [f"mode = {code.call(is_grad_enabled)}", f"{switch}({site.grad_mode})"]
    after = [f" {CALLS}.grad_mode = {code.call(is_grad_enabled)}", f" {switch}(mode)"]
    return [*before, *lines, "finally:", *after]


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


def _tests(
    code: PythonCode, form: Form, value: str, operands: Sequence[str], results: list[str]
) -> list[str]:
    """That `value` has this form. Its tensors and numbers are added to `results`, and native code
    makes the rest of their tests."""
    match form:
        case TensorForm():
            results.append(value)
            return []
        case OperandForm(position):
            return [f"{value} is {operands[position]}"]
    tests = [f"type({value}) is {code.constant(form.kind)}"]
    match form:
        case NumberForm():
            results.append(value)
        case ConstantForm():
            tests.append(f"{value} == {code.constant(form.value)}")
        case ContainerForm(kind, items, keys):
            is_dict = issubclass(kind, dict)
            shape = f"tuple({value}) == {code.constant(keys)}"
            tests.append(shape if is_dict else f"len({value}) == {len(items)}")
            places = map(code.constant, keys) if is_dict else map(str, range(len(items)))
            for place, item in zip(places, items, strict=True):
                tests += _tests(code, item, f"{value}[{place}]", operands, results)
    return tests
