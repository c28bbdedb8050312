"""Writes the Python function that each call from native code to the host arrives at."""

from __future__ import annotations

import sys
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from lampwork.compiler.exits import Finisher
from lampwork.hosts.torch.loaded import is_grad_enabled, set_grad_enabled
from lampwork.ir.expr.buffers import Buffer, Role
from lampwork.ir.loops.program import Call, Program, TensorResult, Update, walk
from lampwork.loops.analysis.aliases import Aliases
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
from lampwork.runtime.call_code import (
    CALLEE,
    CALLS,
    CallCode,
    CallFunction,
    may_write,
    note_writes,
    row,
)
from lampwork.runtime.fallback.host_calls import layouts
from lampwork.runtime.native.binding import Host
from lampwork.runtime.python_code import PythonCode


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


def code_of_calls(outcomes: Sequence[Outcome], program: Program) -> CallCode:
    calls = {code: outcome.call for code, outcome in enumerate(outcomes) if outcome.call}
    written = _writes_after_calls(program)
    lent = (part for call in calls.values() for part in _read_objects(call.operands))
    names = list(dict.fromkeys(lent))
    functions = {
        code: _function(call.site, call.operands, names, written.get(code, Writes()))
        for code, call in calls.items()
    }
    return CallCode(functions, names)


def _read_objects(lent: Outcome) -> list[str]:
    """The names by which the guards know the caller's objects among the operands."""
    objects = (x for x in parts((lent.value, [*lent.made.values()])) if isinstance(x, HostObject))
    return [x.handle.name for x in objects if x.handle and not x.handle.fixed]


def _function(site: Site, lent: Outcome, found: Sequence[str], writes: Writes) -> CallFunction:
    code = PythonCode("call_")
    lines = [f"{name} = {CALLS}.found[{found.index(name)}]" for name in _read_objects(lent)]
    finisher = Finisher(code, Host.TORCH, lent, is_public=True)
    finisher.assign()
    operands = [code.local(finisher.expression(x, True)) for x in lent.value]
    lines += [*code.take_lines(), f"{CALLS}.operands, {CALLS}.row = ({row(operands)}), r"]

    # Native code watches the tensors that own memory. A view is an object made just for the call.
    tensors = [(f"r[{n}]", x) for n, x in enumerate(lent.leaves, 1) if isinstance(x, Tensor)]
    given = set(map(leaf_key, leaves((lent.value, [*lent.made.values()]))))
    tensors = [(name, x) for name, x in tensors if leaf_key(x) in given]
    views = [name for name, x in tensors if site.may_resize and not same(x.role, Role.OWNER)]
    tests = [f"{code.call(layouts, f'({row(views)})')} == before"] if views else []
    lines += [f"before = {code.call(layouts, f'({row(views)})')}"] if views else []

    lines += _guarded_call(code, site, operands)
    if site.restarts:
        lines.append(f"{CALLS}.made += (({code.constant(site.node)}, result),)")
    if site.prediction is None:
        return CallFunction(site, [*lines, f"{CALLS}.result = result"], code.globals)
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
    tests += [code.call(may_write, f"({row(results)})")] if writes.results else []
    lines.append(f"{CALLS}.result = result")
    lines += [f"if not ({' and '.join(tests)}): return None"] if tests else []
    # Autograd may have saved one of them.
    changed = [name for name, x in tensors if site.is_opaque and x.buffer in writes.operands]
    if changed := changed + (results if writes.results else []):
        lines.append(code.call(note_writes, f"({row(changed)})"))
    return CallFunction(site, [*lines, f"return ({row(results)})"], code.globals)


def _leaves(form: Form) -> Iterator[type]:
    return (type(x) for x in forms_in(form) if isinstance(x, (TensorForm, NumberForm)))


def _guarded_call(code: PythonCode, site: Site, operands: Sequence[str]) -> list[str]:
    """Lines that set `result`. An error is kept until native code has left in good order."""
    node = site.node
    count = len(operands) - len(node.keywords)
    named = [code.keyword(*pair) for pair in zip(node.keywords, operands[count:], strict=True)]
    call = f"{CALLEE}[0]({', '.join([*operands[:count], *named])})"
    lines = [f"try: result = {call}", "except BaseException as error:"]
    lines += [f" {CALLS}.error = error", " return None"]
    if site.grad_mode is None:
        return lines
    switch = code.constant(set_grad_enabled)
    before = [f"mode = {code.call(is_grad_enabled)}", f"{switch}({site.grad_mode})"]
    after = [f" {CALLS}.grad_mode = {code.call(is_grad_enabled)}", f" {switch}(mode)"]
    return [*before, *lines, "finally:", *after]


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
