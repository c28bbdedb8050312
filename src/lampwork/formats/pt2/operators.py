"""The operators that the exporter writes, as those that a file may use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from lampwork.formats.allowed import is_allowed, refuse_if_reached, takes_a_function_or_file
from lampwork.formats.guards import guarded
from lampwork.frontend.exported.trees import require
from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.ir.graph import Value

# Decomposing leaves kernels that trust their caller. Each public form takes the same arguments.
_PUBLIC_FORMS = {
    "aten::_embedding_bag": "aten::embedding_bag",
    "aten::_embedding_bag_forward_only": "aten::embedding_bag",
    "aten::_unsafe_index_put": "aten::index_put",
}
# The `norm` of a forward transform that divides by 1, by the root of its length, or by its length.
_NORMS = ("backward", "ortho", "forward")


def emit_operator(builder: Builder, kind: str, args: Sequence[Value], named: Keywords) -> Value:
    if restated := _RESTATED.get(kind):
        return restated(builder, *args, *named.values())
    if kind == "aten::detach_" and args[0].node.kind == "aten::lift_fresh_copy":
        return args[0]  # This is how the exporter writes `torch.tensor(...)`.
    kind = _PUBLIC_FORMS.get(kind, kind)
    if not is_allowed(kind) or takes_a_function_or_file(kind, named):
        return refuse_if_reached(builder, kind)
    return guarded(builder, kind, args, named)


def _assert(builder: Builder, condition: Value, message: Value) -> Value:
    require(builder, builder.truth(condition), lambda: message, RuntimeError)
    return builder.constant(None)


def _nothing(builder: Builder, *_: Value) -> Value:
    return builder.constant(None)


def _transform(
    names: tuple[str, str], builder: Builder, x: Value, dims: Value, scaling: Value, flag: Value
) -> Value:
    """`names` are those of the public function if the flag is false, and if it is true."""
    name = names[bool(builder.known(flag))]
    norm = _NORMS[:: -1 if name == "ifftn" else 1][builder.known(scaling)]
    none = builder.constant(None)
    return builder.operator(f"aten::fft_{name}", x, none, dims, builder.constant(norm))


def _to_real(builder: Builder, x: Value, dims: Value, scaling: Value, length: Value) -> Value:
    sizes = builder.list([*[builder.constant(-1)] * (len(dims.node.inputs) - 1), length])
    norm = builder.constant(_NORMS[::-1][builder.known(scaling)])
    return builder.operator("aten::fft_irfftn", x, sizes, dims, norm)


_RESTATED: dict[str, Callable[..., Value]] = {
    "aten::_assert_scalar": _assert,
    "aten::sym_constrain_range_for_size": _nothing,  # An `_assert_scalar` makes the same test.
    "aten::_fft_c2c": partial(_transform, ("ifftn", "fftn")),
    "aten::_fft_r2c": partial(_transform, ("fftn", "rfftn")),
    "aten::_fft_c2r": _to_real,
}
