"""One compiled version of a fragment: its guards, its native call, and what each exit then does."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lampwork.codegen.support.interface import INTERRUPTED_RESULTS
from lampwork.errors import NotNative, Source
from lampwork.hosts.torch import profiler
from lampwork.ir.graph import Graph
from lampwork.runtime import turns
from lampwork.runtime.arrays import Unguardable, check_apart
from lampwork.runtime.fallback.errors import add_location, made_error
from lampwork.runtime.guards.failures import Guards
from lampwork.runtime.guards.queries import Inputs
from lampwork.runtime.native.binding import Host
from lampwork.runtime.python_code import PythonCode
from lampwork.runtime.routines import Call, Routine

if TYPE_CHECKING:
    from lampwork.ir.loops.program import Program
    from lampwork.ops.symbolic.values import Outcome

Function = Callable[..., Any]

# While this is set, each variant that is run is appended to it, and then a refusal for each
# fallback that its native code calls.
observed: ContextVar[list[Variant] | None] = ContextVar("observed", default=None)
# While this is set, new variants time each of their kernels.
timing = ContextVar("timing", default=False)


class Exits(NamedTuple):
    """The lines that follow a native call, whose results are `r`."""

    lines: list[str]
    writes: list[str]  # The same, but only as far as assigning attributes.
    globals: dict[str, object]
    before: Sequence[str] = ()  # The lines that come before the call.


@dataclass(frozen=True)
class Native:
    """A loaded program, with the stages that it came from."""

    call: Call
    lowered: Program
    text: str
    nanoseconds: np.ndarray  # So far, in each kernel, if it was compiled while `timing`.


@dataclass(eq=False)
class Variant:
    """`entry(miss)` is a function of the fragment's inputs, which calls `miss` if a guard fails.

    A variant that is not native has a `refusal`, and its function returns the variant itself.
    Only one that was compiled to be looked at has its `graph`, `native`, `routine` and `outcomes`.
    """

    entry: Callable[[Function], Function]
    refusal: NotNative | None = None
    graph: Graph | None = None
    native: Native | None = None
    caller: Source | None = None  # For `explain`: the interpreted calls that led here.
    updates_state: bool = False  # Another thread's call may change what its guards test.
    calls: Sequence[NotNative] = ()  # The fallbacks that its native code calls.
    guards: Guards | None = None  # To tell why a call misses it.
    routine: Routine | None = None
    outcomes: Sequence[Outcome] = ()
    has_run = has_raised_at_first = False  # Of the node that it refuses.


def observe(variant: Variant) -> None:
    if (variants := observed.get()) is not None:
        variants += [variant, *(Variant(variant.entry, refusal) for refusal in variant.calls)]


def _entry(
    code: PythonCode, count: int, guards: Sequence[str], body: Sequence[str], has_turn: bool = False
) -> Callable[[Function], Function]:
    args = ", ".join(f"a{n}" for n in range(count))
    attempt = [
        "while True:",
        " try:",
        *(f"  {line}" for line in guards or ["pass"]),
        " except (AttributeError, LookupError): break",
        *(f" {line}" for line in body),
    ]
    if has_turn:
        start, end = f"turn = [{code.call(get_ident)}]", code.call(turns.end, "turn")
        attempt = [start, "try:", *(f" {line}" for line in attempt), f"finally: {end}"]
    lines = [
        "def entry(miss):",
        f" def run({args}):",
        *(f"  {line}" for line in attempt),
        f"  return miss({args})",
        " return run",
    ]
    entry: Callable[[Function], Function] = code.define(lines, "entry")
    return entry


def _take_turns_early(code: PythonCode, guards: list[str], owners: Sequence[str]) -> None:
    """Take a turn at each object as soon as the guards have found it, before they look inside."""
    for name in owners:
        found = (n for n, line in enumerate(guards, 1) if line.startswith(f"{name} = "))
        guards.insert(next(found, 0), f"if not {code.call(turns.take, 'turn', name)}: continue")


def guarded_function(code: PythonCode, count: int, result: str) -> Function:
    """A function that gives `result` if the guards written so far hold, and otherwise None."""
    function: Function = _entry(code, count, code.lines, [f"return {result}"])(lambda *_: None)
    return function


def refused_variant(inputs: Inputs, count: int, refusal: NotNative) -> Variant:
    # The frames that raised it hold the arguments, which a variant must not keep alive.
    refusal.__traceback__ = refusal.__cause__ = refusal.__context__ = None
    code, variant = inputs.code, Variant(lambda miss: miss, refusal)
    if isinstance(refusal, Unguardable):
        if (lasts := refusal.lasts) is not None:
            variant.entry = lambda miss: lambda *args: variant if lasts() else miss(*args)
        return variant
    for test in inputs.kind_guards:
        inputs.expect(test)
    variant.guards = Guards(inputs, code.lines, None)
    variant.entry = _entry(code, count, code.take_lines(), [f"return {code.constant(variant)}"])
    return variant


def native_variant(
    name: str, inputs: Inputs, count: int, native: Call, routine: Routine, exits: Exits
) -> Variant:
    """`name` is what a profiler calls it."""
    code = inputs.code
    guards = code.take_lines()
    tested = Guards(inputs, guards, routine.conditions)
    written = [inputs.parameters[position] for position in routine.written]
    arrays = [p for p in inputs.parameters if p.array and p.array.host is Host.NUMPY]
    body = [
        code.call(check_apart, a.original or a.name, b.original or b.name)
        for a, b in itertools.combinations(arrays, 2)
        if (a.original or b.original) and (a in written or b in written)
    ]
    after = [f"{p.original}[...] = {p.name}" for p in written if p.original]
    if changed := "".join(f"{p.name}, " for p in written if p.array and p.array.host is Host.TORCH):
        from lampwork.hosts.torch.tensors import increment_versions

        after.append(code.call(increment_versions, f"({changed})"))
    operands = [p.name for p in inputs.parameters]
    shown = code.call(profiler.recorded, code.constant(name), code.constant(native), *operands)
    is_profiled = f"{code.constant(profiler.PROFILER)}.{profiler.FLAG}"
    call = f"r = {shown} if {is_profiled} else {code.call(native, *operands)}"
    # A call that is interrupted, or runs out of memory, may have written already.
    failed = [*after, f"r = vars(e).pop({code.constant(INTERRUPTED_RESULTS)}, None)"]
    failed += ["if r is None: raise", *exits.writes, "raise"]
    body += [
        *exits.before,
        f"try: {call}",
        "except BaseException as e:",
        *(f" {x}" for x in failed),
    ]
    body += ["if r is None: break", *after]
    owners, is_update = inputs.changed_objects()
    if is_update:
        _take_turns_early(code, guards, owners)
    else:  # It only must not assign in the middle of another call's update.
        body += [code.call(turns.take_late, "turn", *owners)] if owners else []
    code.globals |= exits.globals
    entry = _entry(code, count, guards, body + exits.lines, bool(owners))
    return Variant(entry, updates_state=is_update, guards=tested)


def filled(template: str, *arguments: object) -> str:
    first, *pieces = template.split("{}")
    parts = (format(argument) + piece for argument, piece in zip(arguments, pieces, strict=False))
    return first + "".join(parts)


def located_error(cls: type[BaseException], message: str, source: Source | None) -> BaseException:
    error = cls(message)
    add_location(error, source)
    return error


def late_error(cls: type[BaseException], make: object, source: Source | None) -> BaseException:
    from lampwork.runtime.fallback.interpreter import Interpreter

    error = made_error(cls, lambda: Interpreter().message(make))
    add_location(error, source)
    return error
