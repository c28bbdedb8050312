"""Writes the Python that turns the results of each exit into what the caller sees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lampwork.hosts.torch.loaded import is_torch_loaded
from lampwork.hosts.torch.values import results_class, size_class, to_operand, to_torch
from lampwork.ops.builtins.objects import ArchiveObject, Blueprint, build_object, warn
from lampwork.ops.quantized_values import Quantized
from lampwork.ops.symbolic.emission import Text
from lampwork.ops.symbolic.host_objects import HostObject, Local, OperatorResults
from lampwork.ops.symbolic.joins import UNDEFINED
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract, Made, Outcome, leaf_key
from lampwork.ops.torch_size import Size
from lampwork.runtime.native.binding import Host
from lampwork.runtime.python_code import PythonCode
from lampwork.runtime.variants import Exits, filled, late_error, located_error


def exits_of(outcomes: Sequence[Outcome], host: Host, is_public: bool) -> Exits:
    """A public variant returns what the user sees, and any other a tuple of the outputs."""
    code, body, writes = PythonCode("exit_"), [], []
    for number, outcome in sorted(
        enumerate(outcomes), key=lambda x: bool(x[1].failure or x[1].call)
    ):
        finisher = Finisher(code, host, outcome, is_public)
        finisher.assign()
        assignments = code.take_lines()
        finisher.leave()
        lines, test = assignments + code.take_lines(), f"if r[0] == {number}:"
        body += lines if len(outcomes) == 1 else [test, *(f" {x}" for x in lines)]
        writes += [test, *(f" {x}" for x in assignments)] if assignments else []
    return Exits(body, writes, code.globals)


class Finisher:
    """Writes the code that rebuilds Python values from one exit's results."""

    def __init__(self, code: PythonCode, host: Host, outcome: Outcome, is_public: bool) -> None:
        self.code, self.host = code, host
        self.outcome, self.is_public = outcome, is_public
        self.names = {leaf_key(leaf): f"r[{n}]" for n, leaf in enumerate(outcome.leaves, 1)}
        if outcome.call is not None:  # The callee has seen these very objects.
            lent = enumerate(outcome.call.operands.leaves, 1)
            self.names |= {leaf_key(x): f"calls.row[{n}]" for n, x in lent if isinstance(x, Tensor)}

    def assign(self) -> None:
        code, outcome = self.code, self.outcome
        is_foreign = self.host is Host.NUMPY and is_torch_loaded()

        def stored(owner: HostObject, value: Abstract) -> str:
            new = self.expression(value, True)
            is_converted = is_foreign and not isinstance(owner.value, ArchiveObject)
            return code.call(to_operand, new) if is_converted else new

        # All are made before any is filled, since they may hold each other.
        for local in outcome.made:
            cls = code.constant(type(local.value))
            self.names[id(local)] = code.local(f"{cls}.__new__({cls})")
        for local, made in outcome.made.items():
            self._fill(self.names[id(local)], made)
        for container, method, arguments in outcome.edits:
            edit = code.attribute(self.expression(container, True), method)
            code.lines.append(f"{edit}({', '.join(self.expression(x, True) for x in arguments)})")
        for owner, name, value in outcome.writes:
            code.assign(self.expression(owner, True), name, stored(owner, value))

    def _fill(self, name: str, made: Made) -> None:
        code = self.code
        for attribute, value in made.attributes.items():
            operands = name, code.constant(attribute), self.expression(value, True)
            code.lines.append(f"object.__setattr__({', '.join(operands)})")
        if made.contents:
            method = "update" if isinstance(made.contents, dict) else "extend"
            code.lines.append(f"{name}.{method}({self.expression(made.contents, True)})")

    def leave(self) -> None:
        code, outcome = self.code, self.outcome
        for arguments in outcome.warnings:
            code.lines.append(code.call(warn, *map(code.constant, arguments)))
        if (failure := outcome.failure) is not None:
            cls, source = code.constant(failure.error), code.constant(outcome.source)
            if failure.maker is None:
                error = code.call(located_error, cls, self.expression(failure.text, True), source)
            else:
                error = code.call(late_error, cls, self.expression(failure.maker, False), source)
            code.lines.append(f"raise {error}")
            return
        if outcome.call is not None:
            site, live = code.constant(outcome.call.site), self.expression(outcome.value, False)
            code.lines.append(f"return calls.leave({site}, {live})")
            return
        results = outcome.value
        if self.is_public and len(results) < 2:
            results = results[0] if results else None
        code.lines.append(f"return {self.expression(results, self.is_public)}")

    def expression(self, value: Any, for_user: bool) -> str:
        code = self.code

        def items(values: Any, for_user: bool = for_user) -> str:
            return "".join(f"{self.expression(item, for_user)}, " for item in values)

        if isinstance(value, Tensor) and value.is_conjugate:
            if (key := (id(value), "conjugate")) not in self.names:
                self.names[key] = code.local(f"{self.names[id(value)]}.conj()")
            return self.names[key]
        if isinstance(value, (Tensor, Sym, NativeList)):
            return self.names[leaf_key(value)]
        if isinstance(value, Local):
            return self.names[id(value)]
        if isinstance(value, HostObject):
            is_read = value.handle and not value.handle.fixed
            return value.handle.name if is_read else code.constant(value.value)
        if isinstance(value, (list, dict)):
            if id(value) not in self.names:
                # These hold torch's dtypes even between regions, since they may become the user's.
                held = items(value.items() if isinstance(value, dict) else value, True)
                text = f"dict([{held}])" if isinstance(value, dict) else f"[{held}]"
                self.names[id(value)] = code.local(text)
            return self.names[id(value)]
        if isinstance(value, Blueprint):
            if id(value) not in self.names:
                pieces = (self.expression(piece, True) for piece in value)
                self.names[id(value)] = code.local(code.call(build_object, *pieces))
            return self.names[id(value)]
        if isinstance(value, Text):
            return code.call(filled, code.constant(value.template), items(value.arguments))
        if isinstance(value, slice):
            return f"slice({items((value.start, value.stop, value.step))})"
        if type(value) is tuple:
            return f"({items(value)})"
        if type(value) is Quantized and self.host is Host.TORCH:
            if id(value) not in self.names:
                parts = code.call(Quantized, items(value))
                self.names[id(value)] = code.local(code.call(to_operand, parts))
            return self.names[id(value)]
        if isinstance(value, tuple):
            if (cls := self._torch_class(type(value), for_user)) is not None:
                return code.call(cls, f"({items(value)})")
            return f"tuple.__new__({code.constant(type(value))}, ({items(value)}))"
        return code.constant(None if value is UNDEFINED else to_torch(value) if for_user else value)

    def _torch_class(self, cls: type, for_user: bool) -> type | None:
        if self.host is not Host.TORCH:
            return None
        if issubclass(cls, OperatorResults):
            return results_class(cls.__name__)
        return size_class() if cls is Size and for_user else None
