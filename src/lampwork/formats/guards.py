"""Makes safe the operators whose kernels trust their caller, or hand out old memory.

Each reader emits an operator through its guard, so a file cannot leave one out. A guard changes
the result of no call that torch's documentation allows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from lampwork.frontend.lowering.builder import Builder
from lampwork.ir.dtypes import Layout
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import TENSOR


@dataclass(frozen=True)
class Call:
    builder: Builder
    kind: str
    args: Sequence[Value]
    named: Mapping[str, Value]

    def emit(self) -> Value:
        return self.builder.operator(self.kind, *self.args, named=self.named)

    def aten(self, name: str, *args: Value | int | None) -> Value:
        """Emit some other operator."""
        operands = (x if isinstance(x, Value) else self.builder.constant(x) for x in args)
        return self.builder.operator(f"aten::{name}", *operands)

    def argument(self, position: int, *names: str) -> Value:
        given = [*self.args[position : position + 1], *map(self.named.get, names)]
        return next(filter(None, given), None) or self.builder.constant(None)

    def changed(self, position: int, name: str, change: Callable[[Value], Value]) -> Call:
        """With this argument passed through `change`, if it is a tensor."""

        def if_tensor(value: Value) -> Value:
            test = self.builder.operator(Kind.ISINSTANCE, value, self.builder.constant(TENSOR))
            return self.builder.choose(test, lambda: change(value), lambda: value)

        args = [if_tensor(x) if n == position else x for n, x in enumerate(self.args)]
        named = {key: if_tensor(x) if key == name else x for key, x in self.named.items()}
        return replace(self, args=args, named=named)


def _instead(kind: str, call: Call) -> Value:
    return replace(call, kind=kind).emit()


def _empty(call: Call) -> Value:
    """`zeros` takes all the same arguments but a memory format."""
    named = dict(call.named)
    form = named.pop("memory_format", None)
    if form is None or call.builder.known(form) in (None, 0):
        return _instead("aten::zeros", replace(call, named=named))
    return _zeroed(call)


def _zeroed(call: Call) -> Value:
    call.aten("zero_", call.aten("detach", result := call.emit()))
    return result


def _with_storage_cleared(call: Call) -> Value:
    """Its storage may have gaps, which another view could show."""
    call.builder.emit(Kind.CLEAR_STORAGE, result := call.emit(), call.builder.constant(0))
    return result


def _resize(call: Call) -> Value:
    kept = call.builder.emit(Kind.STORAGE_BYTES, call.argument(0, "self", "input"))
    call.builder.emit(Kind.CLEAR_STORAGE, result := call.emit(), kept)
    return result


def _copied(call: Call) -> Value:
    """A sparse tensor's positions are checked once, so nothing may write to them afterwards."""
    return call.aten("clone", call.emit())


def _sparse_coo(call: Call) -> Value:
    result = call.changed(0, "indices", partial(call.aten, "clone")).emit()
    parts = (call.aten(name, result) for name in ("_indices", "_values", "size", "is_coalesced"))
    call.aten("_validate_sparse_coo_tensor_args", *parts)
    return result


def _sparse_compressed(outer: str, inner: str, call: Call) -> Value:
    clone, builder = partial(call.aten, "clone"), call.builder
    result = call.changed(0, outer, clone).changed(1, inner, clone).emit()
    layout = builder.operator(Kind.LAYOUT, result)

    def validate(*positions: str) -> Value:
        parts = (call.aten(name, result) for name in (*positions, "values", "size"))
        return call.aten("_validate_sparse_compressed_tensor_args", *parts, layout)

    by_rows = builder.operator("aten::__contains__", builder.constant(_BY_ROWS), layout)
    builder.choose(by_rows, partial(validate, *_ROWS), partial(validate, *_COLUMNS))
    return result


def _fractional_pool(call: Call) -> Value:
    """The random samples say where the windows lie."""

    def within_range(samples: Value) -> Value:
        return call.aten("clamp", call.aten("nan_to_num", samples), 0, 1)

    return call.changed(3, "random_samples", within_range).emit()


def _segment_reduce(call: Call) -> Value:
    """Torch checks `lengths` unless it is told not to, and never checks `offsets`."""
    axis = call.named.get("axis", 0)

    def within_range(offsets: Value) -> Value:
        return call.aten("clamp", offsets, 0, call.aten("size", call.argument(0, "data"), axis))

    if len(call.args) > 2:
        return call.builder.raise_error("segment_reduce takes its options by name", TypeError)
    named = {name: value for name, value in call.named.items() if name != "unsafe"}
    return replace(call, named=named).changed(-1, "offsets", within_range).emit()


def _batch_norm(call: Call) -> Value:
    """These forms do not check that each statistic has an element for each channel."""
    channels = call.builder.list([call.aten("size", call.argument(0, "input"), 1)])
    for position, name in enumerate(("weight", "bias", "running_mean", "running_var"), 1):
        call = call.changed(position, name, lambda x, call=call: call.aten("view", x, channels))  # type: ignore[misc]
    return call.emit()


_ROWS, _COLUMNS = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_BY_ROWS = (Layout.SPARSE_CSR, Layout.SPARSE_BSR)
_BY_NAME: dict[str, Callable[[Call], Value]] = {
    "empty": _empty,
    "empty_like": partial(_instead, "aten::zeros_like"),
    "new_empty": partial(_instead, "aten::new_zeros"),
    "empty_permuted": _zeroed,
    **dict.fromkeys(("empty_strided", "new_empty_strided"), _with_storage_cleared),
    **dict.fromkeys(("resize_", "resize_as_", "resize", "resize_as"), _resize),
    "_unsafe_index": partial(_instead, "aten::index"),
    **dict.fromkeys(("indices", "_indices", *_ROWS, *_COLUMNS), _copied),
    "sparse_coo_tensor": _sparse_coo,
    "sparse_compressed_tensor": partial(_sparse_compressed, "compressed_indices", "plain_indices"),
    **{f"sparse_{form}_tensor": partial(_sparse_compressed, *_ROWS) for form in ("csr", "bsr")},
    **{f"sparse_{form}_tensor": partial(_sparse_compressed, *_COLUMNS) for form in ("csc", "bsc")},
    **dict.fromkeys(("fractional_max_pool2d", "fractional_max_pool3d"), _fractional_pool),
    "segment_reduce": _segment_reduce,
    **dict.fromkeys(
        (
            "native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training",
            "_native_batch_norm_legit_functional", "_batch_norm_with_update",
            "_batch_norm_no_update",
        ),
        _batch_norm,
    ),
}  # fmt: skip
GUARDS = {f"aten::{name}": guard for name, guard in _BY_NAME.items()}


def guarded(
    builder: Builder, kind: str, args: Sequence[Value], named: Mapping[str, Value]
) -> Value:
    """Emit an operator for a file."""
    return GUARDS.get(kind, Call.emit)(Call(builder, kind, args, named))
