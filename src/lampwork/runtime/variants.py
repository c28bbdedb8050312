"""One compiled version of a fragment: its guards, its native call, and what each exit then does."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lampwork.errors import NotNative, Source
from lampwork.ir.graph import Graph
from lampwork.ops.builtins_containers import Size
from lampwork.ops.builtins_objects import ArchiveObject, Blueprint, build_object
from lampwork.ops.joins import UNDEFINED
from lampwork.ops.lists import NativeList
from lampwork.ops.scalars import Sym
from lampwork.ops.tensor import Tensor
from lampwork.ops.trace import Text
from lampwork.ops.values import OperatorResults, Outcome, Outside, leaf_key
from lampwork.passes.specialise import Specialised
from lampwork.runtime.arrays import check_apart
from lampwork.runtime.binding import Host
from lampwork.runtime.inputs import Inputs
from lampwork.runtime.interpreter import add_location
from lampwork.runtime.native import Native
from lampwork.runtime.python_code import PythonCode
from lampwork.runtime.torch_values import to_operand, to_torch

Function = Callable[..., Any]


@dataclass(eq=False)
class Variant:
    """`entry(miss)` is a function of the fragment's inputs, which calls `miss` if a guard fails.

    A variant that is not native has a `refusal`, and its function returns the variant itself.
    """

    entry: Callable[[Function], Function]
    refusal: NotNative | None = None
    graph: Graph | None = None
    native: Native | None = None
    caller: Source | None = None  # For `explain`: the interpreted calls that led here.


def _entry(code: PythonCode, count: int, guards: Sequence[str], body: Sequence[str]) -> Any:
    args = ", ".join(f"a{n}" for n in range(count))
    lines = [
        "def entry(miss):",
        f" def run({args}):",
        "  while True:",
        "   try:",
        *(f"    {line}" for line in guards or ["pass"]),
        "   except (AttributeError, LookupError): break",
        *(f"   {line}" for line in body),
        f"  return miss({args})",
        " return run",
    ]
    return code.define(lines, "entry")


def refused_variant(inputs: Inputs, count: int, refusal: NotNative) -> Variant:
    # The frames that raised it hold the arguments, which a variant must not keep alive.
    refusal.__traceback__ = refusal.__cause__ = refusal.__context__ = None
    code, variant = inputs.code, Variant(lambda miss: miss, refusal)
    for test in inputs.kind_guards:
        inputs.expect(test)
    variant.entry = _entry(code, count, code.take_lines(), [f"return {code.constant(variant)}"])
    return variant


def native_variant(
    inputs: Inputs, count: int, done: Specialised, native: Native, is_public: bool
) -> Variant:
    """A public variant returns what the user sees, and any other a tuple of the outputs."""
    code = inputs.code
    guards = code.take_lines()
    written = [inputs.parameters[position] for position in native.written]
    arrays = [p for p in inputs.parameters if p.array and p.array.host is Host.NUMPY]
    body = [
        code.call(check_apart, a.original or a.name, b.original or b.name)
        for a, b in itertools.combinations(arrays, 2)
        if (a.original or b.original) and (a in written or b in written)
    ]
    after = [f"{p.original}[...] = {p.name}" for p in written if p.original]
    if changed := "".join(f"{p.name}, " for p in written if p.array and p.array.host is Host.TORCH):
        after.append(code.call(sys.modules["torch"]._C._increment_version, f"({changed})"))
    call = f"r = {code.call(native.call, *(p.name for p in inputs.parameters))}"
    # A call that is interrupted, or runs out of memory, may have written already.
    body += [f"try: {call}", "except BaseException:", *(f" {x}" for x in (*after, "raise"))]
    body += ["if r is None: break", *after]
    exits = sorted(enumerate(done.outcomes), key=lambda exit: exit[1].failure is not None)
    for number, outcome in exits:
        _Finisher(inputs, outcome, is_public).write()
        lines = code.take_lines()
        body += lines if len(exits) == 1 else [f"if r[0] == {number}:", *(f" {x}" for x in lines)]
    return Variant(_entry(code, count, guards, body), None, done.graph, native)


class _Finisher:
    """Writes the code that rebuilds Python values from one exit's results."""

    def __init__(self, inputs: Inputs, outcome: Outcome, is_public: bool) -> None:
        self.code, self.host = inputs.code, inputs.host
        self.outcome, self.is_public = outcome, is_public
        self.names = {leaf_key(leaf): f"r[{n}]" for n, leaf in enumerate(outcome.leaves, 1)}

    def write(self) -> None:
        code, outcome = self.code, self.outcome
        is_foreign = self.host is Host.NUMPY and "torch" in sys.modules
        for owner, name, value in outcome.writes:
            new = self.expression(value, True)
            if is_foreign and not isinstance(owner.value, ArchiveObject):
                new = code.call(to_operand, new)
            code.assign(self.expression(owner, True), name, new)
        if (failure := outcome.failure) is not None:
            cls, source = code.constant(failure.error), code.constant(outcome.source)
            error = code.call(_error, cls, self.expression(failure.text, True), source)
            code.lines.append(f"raise {error}")
            return
        results = outcome.value
        if self.is_public and len(results) < 2:
            results = results[0] if results else None
        code.lines.append(f"return {self.expression(results, self.is_public)}")

    def expression(self, value: Any, for_user: bool) -> str:
        code = self.code

        def items(values: Any) -> str:
            return "".join(f"{self.expression(item, for_user)}, " for item in values)

        if isinstance(value, (Tensor, Sym, NativeList)):
            return self.names[leaf_key(value)]
        if isinstance(value, Outside):
            return value.handle.name if value.handle else code.constant(value.value)
        if isinstance(value, (list, dict)):
            if id(value) not in self.names:
                text = (
                    f"dict([{items(value.items())}])"
                    if isinstance(value, dict)
                    else f"[{items(value)}]"
                )
                self.names[id(value)] = code.local(text)
            return self.names[id(value)]
        if isinstance(value, Blueprint):
            if id(value) not in self.names:
                pieces = (self.expression(piece, True) for piece in value)
                self.names[id(value)] = code.local(code.call(build_object, *pieces))
            return self.names[id(value)]
        if isinstance(value, Text):
            return code.call(_fill, code.constant(value.template), items(value.arguments))
        if isinstance(value, slice):
            return f"slice({items((value.start, value.stop, value.step))})"
        if type(value) is tuple:
            return f"({items(value)})"
        if isinstance(value, tuple):
            if (cls := self._torch_class(type(value), for_user)) is not None:
                return code.call(cls, f"({items(value)})")
            return code.call(tuple.__new__, code.constant(type(value)), f"({items(value)})")
        return code.constant(None if value is UNDEFINED else to_torch(value) if for_user else value)

    def _torch_class(self, cls: type, for_user: bool) -> Any:
        if self.host is not Host.TORCH:
            return None
        torch = sys.modules["torch"]
        if issubclass(cls, OperatorResults):
            return getattr(torch.return_types, cls.__name__, None)
        return torch.Size if cls is Size and for_user else None


def _fill(template: str, *arguments: Any) -> str:
    first, *pieces = template.split("{}")
    filled = (format(argument) + piece for argument, piece in zip(arguments, pieces, strict=False))
    return first + "".join(filled)


def _error(cls: type[BaseException], message: str, source: Source | None) -> BaseException:
    error = cls(message)
    add_location(error, source)
    return error
