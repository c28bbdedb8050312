"""One specialisation of an exported method: when it applies, and the states that it may leave."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from lampwork.autodiff import specialise_with_gradients
from lampwork.codegen.abi import Descriptor
from lampwork.codegen.target import Target
from lampwork.compiler.driver import exposed_buffers, lower_for, written_parameters
from lampwork.errors import NotNative
from lampwork.export.caller import Located, Record, RecordInputs
from lampwork.export.samples import ScalarSample, Shaped, atoms
from lampwork.export.state import Attribute, Layout
from lampwork.ir.containers import map_leaves
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import INDEX, Expr, Var, as_expr, const, substitute
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.graph import Graph
from lampwork.ir.hints import TYPICAL_SIZE, exact_hint
from lampwork.ir.loops.program import Program
from lampwork.ops.symbolic.emission import require
from lampwork.ops.symbolic.host_objects import HostObject, Local
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Outcome, leaves
from lampwork.passes.specialising import Fragment
from lampwork.runtime.guards.arguments import Parameter
from lampwork.runtime.routines import constants_for

Values = Mapping[Var, Expr]
Words = Mapping[Record, Mapping[int, ScalarSample]]  # Each record's, by position.


@dataclass(eq=False)
class Variant:
    """The value of a parameter is its place in a record, or else a tensor of the model's."""

    expected: dict[tuple[Record, int], int]
    parameters: list[Parameter]
    written: list[Parameter]
    outcomes: list[Outcome]
    lowered: Program
    constants: list[np.ndarray]

    def bind(self, words: Words) -> Values | None:
        """The values of its symbols if it would accept these records, as its driver decides."""
        if any(words[record][at].word != word for (record, at), word in self.expected.items()):
            return None
        pairs: list[tuple[Expr, Expr]] = []
        for parameter in self.parameters:
            if isinstance(place := parameter.value, Located):
                symbol, start = parameter.symbol, place.offset
                numbers: tuple[Expr, ...]
                if isinstance(symbol, Buffer):
                    _, shape, strides = symbol.owner
                    numbers, start = (*shape, *strides), start + Descriptor.SIZES
                else:
                    numbers = (symbol,)
                record = words[place.record]
                pairs += [
                    (x, const(record[n].value, x.dtype)) for n, x in enumerate(numbers, start)
                ]
        values = {x: actual for x, actual in reversed(pairs) if isinstance(x, Var)}
        if any(x.dtype is INDEX and not x.low <= n.integer <= x.high for x, n in values.items()):
            return None
        if any(substitute(x, values) is not actual for x, actual in pairs):
            return None
        # A guard that cannot be evaluated is on addresses, and tensors are taken to be apart.
        holds = all(_evaluate(guard, values, True) for guard in self.lowered.guards)
        return values if holds else None


def compile_variant(
    graph: Graph, receiver: object, layout: Layout, samples: Mapping[Record, Any], target: Target
) -> Variant | None:
    """None if it turned out that more belongs in the layout."""
    version, inputs = layout.version, RecordInputs(layout, samples)
    try:
        shown = [inputs.show_fixed(receiver), *inputs.read(None)]
        done = specialise_with_gradients(Fragment.of(graph), shown, inputs, branches=True)
    except NotNative:
        if layout.version != version:
            return None
        raise
    layout.own([inputs.constants[x] for x in exposed_buffers(done.program, inputs)])
    for parameter in inputs.parameters:
        require(not parameter.original, "it changes an array that is not aligned")
    layout.own([p.value for p in inputs.parameters if not isinstance(p.value, Located)])
    if layout.version != version:
        return None
    for outcome in done.outcomes:
        for _, name, value in outcome.writes:
            storable = len(leaves(value)) == sum(isinstance(x, (Tensor, Sym)) for x in atoms(value))
            storable &= not any(isinstance(x, (HostObject, Local)) for x in atoms(value))
            require(storable, f"`{name}` is assigned an object, a text or a list of varying length")
        # The instance needs room for each form, even one that no call is found to reach.
        for attribute, value in assignments(outcome, layout).items():
            attribute.form_number(sample_after(value, {}))
    done.program.guards += inputs.distinct
    written = written_parameters(done.program, inputs)
    preparation = lower_for(target, done.program, inputs)
    constants = constants_for(preparation, inputs)
    return Variant(
        inputs.expected, inputs.parameters, written, done.outcomes, done.program, constants
    )


def assignments(outcome: Outcome, layout: Layout) -> dict[Attribute, Any]:
    return {layout.attributes[id(owner.value), name]: x for owner, name, x in outcome.writes}


def guesses(outcome: Outcome, values: Values) -> Iterator[Values]:
    """`values`, with some telling ones for the sizes and numbers that depend on data."""
    numbers: list[Expr] = []
    for leaf in leaves([value for _, _, value in outcome.writes]):
        numbers += [leaf.expr] if isinstance(leaf, Sym) else map(as_expr, leaf.shape)  # type: ignore[union-attr]
    unknown = sorted(
        {x for n in numbers for x in n.free if x not in values}, key=lambda x: x.serial
    )
    yield values
    for guess in (0, 1, 2):
        chosen = {x: _nearest(x, guess) for x in unknown if not x.dtype.is_floating}
        for some in [chosen, *({x: value} for x, value in chosen.items())] if chosen else ():
            yield {**values, **some}


def _nearest(variable: Var, number: int) -> Expr:
    bounded = min(max(number, variable.low), variable.high) if variable.dtype is INDEX else number
    return const(bounded, variable.dtype)


def sample_after(value: object, values: Values) -> Any:
    """The sample of something that the program computes."""

    def figure(number: Any) -> ScalarSample:
        if not isinstance(number, Sym):
            return ScalarSample.of(number)
        known = _evaluate(number.expr, values, TYPICAL_SIZE)
        if number.expr.dtype is INDEX:
            return ScalarSample.of(
                min(max(int(known), INDEX.limits[0]), INDEX.limits[1]), varies=True
            )
        return ScalarSample.of(
            bool(known) if number.expr.dtype is DType.BOOL else float(known), True
        )

    def convert(x: object) -> Any:
        if isinstance(x, Tensor):
            require(not x.is_conjugate, "it keeps a lazy conjugate: call `resolve_conj()` on it")
            return Shaped(x.dtype, tuple(map(figure, x.shape)), tuple(map(figure, x.strides)))
        return figure(x) if isinstance(x, Sym) or ScalarSample.fits(x) else x

    return map_leaves(value, convert)


def _evaluate(x: Expr, values: Values, otherwise: float) -> float:
    with suppress(NotNative):
        return exact_hint(substitute(x, values))
    return otherwise
