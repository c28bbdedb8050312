"""Tensor operators: each runs its definition, which writes the loop program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from lampwork.ir.expr import as_expr
from lampwork.ir.expr.buffers import Buffer, Role
from lampwork.ir.loops.program import Define
from lampwork.ops.custom import is_custom
from lampwork.ops.symbolic import table
from lampwork.ops.symbolic.emission import decided, require
from lampwork.ops.symbolic.host_objects import NeedsTorch, NeverNative, results_class
from lampwork.ops.symbolic.layout import is_dense
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.scalars import same
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract, leaves
from lampwork.ops.toolkit.arguments import equal_shapes
from lampwork.ops.toolkit.mutation import write_result
from lampwork.specialise.state import State


def run_operator(
    state: State, kind: str, args: Sequence[Abstract], kwargs: Mapping[str, Abstract]
) -> Abstract:
    try:
        return _run(state, kind, args, kwargs)
    finally:
        # Only now has a definition imported its helpers. A refusal depends on it too.
        if is_custom(kind):
            state.caller.depend_on_definition(kind)


def _run(
    state: State, kind: str, args: Sequence[Abstract], kwargs: Mapping[str, Abstract]
) -> Abstract:
    if needs_gradients(state, (args, kwargs)):
        raise NeedsTorch("gradients are computed by torch's operators")
    if not table.overloads(kind):
        raise NeverNative("it has no native form")
    define = partial(_define, state, kind, args, kwargs)
    if is_custom(kind):  # Its definition is the user's Python, which may read anything.
        return define()
    return state.choices.repeats.run(state.trace, kind, args, kwargs, define)


def _define(
    state: State, kind: str, args: Sequence[Abstract], kwargs: Mapping[str, Abstract]
) -> Abstract:
    if isinstance(kwargs.get("out"), Tensor) and not is_custom(kind):
        return _run_into(kind, args, **kwargs)
    operator, arguments = table.resolve(kind, args, kwargs)
    start = len(state.trace.block)
    result = operator.define(*arguments)
    made = {s.buffer for s in state.trace.block[start:] if isinstance(s, Define)}
    if kind in ("aten::size", "aten::stride") and isinstance(result, tuple):
        return list(result)  # As in TorchScript. Python's view of it is a node of its own.
    if not isinstance(result, tuple):
        return _as_owner(result, made)
    buffers = [x.buffer for x in result if isinstance(x, Tensor)]
    if buffers and len(set(buffers)) == len(result):
        result = tuple(_as_owner(x, made) for x in result)
    names = tuple(part.name for part in operator.schema.results)
    is_named = len(names) > 1 and all(names)
    return results_class(kind.partition("::")[2], names)(*result) if is_named else result


def _run_into(kind: str, args: Sequence[Abstract], /, out: Tensor, **kwargs: Abstract) -> Tensor:
    operator, arguments = table.resolve(kind, args, kwargs)
    require(operator.elementwise, "only elementwise operators take `out` natively")
    result = operator.define(*arguments)
    fits = out.dtype is result.dtype and decided(equal_shapes(out.shape, result.shape))
    require(fits, "`out` may be of another dtype or shape than the result")
    return write_result(out, result, *arguments)


def needs_gradients(state: State, operands: Abstract) -> bool:
    items = (x.element if isinstance(x, NativeList) else x for x in leaves(operands))
    sourced = (x for x in items if isinstance(x, Tensor) and x.grad_sources)
    return any(state.grad_enabled() and state.caller.requires_grad(x) for x in sourced)


def _as_owner(x: Abstract, made: set[Buffer]) -> Abstract:
    """A definition may end in a view of a tensor that it made itself. To its caller that is new."""
    if not isinstance(x, Tensor) or x.buffer not in made or same(x.role, Role.OWNER):
        return x
    buffer, flat = x.buffer, x.pairs if x.is_paired else x
    is_whole = same(x.offset, 0) and as_expr(flat.count) is buffer.size
    if x.is_conjugate or not (is_whole and is_dense(x.shape, x.strides)):
        return x
    buffer.shape, buffer.is_paired = tuple(map(as_expr, flat.shape)), x.is_paired
    buffer.strides = tuple(map(as_expr, flat.strides))
    return Tensor.of(buffer)
