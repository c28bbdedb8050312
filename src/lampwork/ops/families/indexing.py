"""Python's `x[index]` and `x[index] = value`, and the operators for indexing by tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, INDEX, Expr, cast, select
from lampwork.ops import derivatives
from lampwork.ops.families import views
from lampwork.ops.families.conversion import copy_, fill_
from lampwork.ops.families.factories import filled, from_data
from lampwork.ops.symbolic.emission import check, decided, require
from lampwork.ops.symbolic.layout import Sizes, result_order
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.primitives import compute, store, update
from lampwork.ops.symbolic.scalars import Size, is_scalar, negate, same, scalar_dtype, unwrap
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import element_of, equal_shapes, is_empty
from lampwork.ops.toolkit.mutation import check_apart, op_with_functional
from lampwork.ops.toolkit.positions import (
    INDEX_TYPES,
    checked_positions,
    position_at,
    reread,
    true_positions,
    unravel,
)
from lampwork.ops.toolkit.promotion import broadcast_shapes, broadcast_to, shared_type, working_type

Indices = Sequence[Tensor | None]
_SEQUENCES = (list, tuple, range, NativeList)


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (BOOL, DType.UINT8)


def _dims_taken(index: Tensor | None) -> int:
    return index.rank if index is not None and _is_mask(index) else 1


@dataclass(frozen=True, slots=True)
class _Selection:
    """The elements of `source` that index tensors pick. The dims `picked` of `shape` stand for the
    source's dims from `picked.start` on, one for each of `positions`."""

    source: Tensor
    shape: tuple[Size, ...]
    picked: range
    positions: list[Tensor]
    indices: list[Tensor]  # The same as they were given, before being checked and copied.
    values: Tensor | None  # What is to be written, broadcast to `shape`.

    def locate(self, point: Sequence[Expr]) -> list[Expr]:
        start, stop = self.picked.start, self.picked.stop
        chosen = [position_at(index, *point[start:stop]) for index in self.positions]
        return [*point[:start], *chosen, *point[stop:]]


def _check_mask(x: Tensor, dim: int, mask: Tensor) -> None:
    message = "a mask of shape {} does not match a tensor of shape {} from dim {} on"
    fits = equal_shapes(mask.shape, x.shape[dim : dim + mask.rank])
    check(fits, IndexError, message, list(mask.shape), list(x.shape), dim)


def _by_dim(x: Tensor, indices: Indices) -> tuple[dict[int, Tensor], set[int]]:
    """An integer index for each indexed dim, and the dims whose index is sure to be in range."""
    message = "too many indices for a tensor with {} dims"
    check(sum(map(_dims_taken, indices)) <= x.rank, IndexError, message, x.rank)
    by_dim: dict[int, Tensor] = {}
    in_range: set[int] = set()
    dim = 0
    for index in indices:
        if index is not None and _is_mask(index):
            require(index.rank > 0, "it is given a mask with no dims")
            _check_mask(x, dim, index)
            found = true_positions(index)
            for own in range(index.rank):
                by_dim[dim + own] = _coordinate(found, index.shape, own)
                in_range.add(dim + own)
        elif index is not None:
            message = "a tensor of type {} cannot be an index"
            check(index.dtype in INDEX_TYPES, IndexError, message, index.dtype)
            by_dim[dim] = index
        dim += _dims_taken(index)
    require(bool(by_dim), "it is given no index")
    return by_dim, in_range


def _coordinate(positions: Tensor, shape: Sizes, dim: int) -> Tensor:
    return compute(positions.shape, lambda i: unravel(position_at(positions, i), shape)[dim])


def _common_shape(indices: Sequence[Tensor]) -> tuple[Size, ...]:
    shape: tuple[Size, ...] = ()
    for index in indices:
        for a, b in zip(shape[::-1], index.shape[::-1], strict=False):
            message = "indices of shapes {} and {} cannot be broadcast"
            check((a == b) | (a == 1) | (b == 1), IndexError, message, [*shape], [*index.shape])
        shape = broadcast_shapes((shape, index.shape))
    return shape


def _select(x: Tensor, indices: Indices, values: Tensor | None = None) -> _Selection:
    """Eager checks the shape of the `values` to be written before it reads an index."""
    by_dim, in_range = _by_dim(x, indices)
    common = _common_shape(list(by_dim.values()))
    dims = list(by_dim)
    others = [dim for dim in range(x.rank) if dim not in by_dim]
    # The picked dims stay in place if they are neighbours, and otherwise come first.
    start = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    source = views.in_order(x, [*others[:start], *dims, *others[start:]])
    shape = (*source.shape[:start], *common, *source.shape[start + len(dims) :])
    if values is not None:
        has_places = is_empty(common) | negate(is_empty([x.shape[dim] for dim in dims]))
        check(has_places, IndexError, "an empty dim cannot be indexed")
        values = broadcast_to(values, shape)
    positions = []
    for dim, index in by_dim.items():
        unused = is_empty(common) | (is_empty(shape) & (x.shape[dim] > 0))
        if dim not in in_range:
            index = checked_positions(index, x.shape[dim], IndexError, True, unused)
        positions.append(broadcast_to(index, common))
    given = [broadcast_to(index, common) for index in by_dim.values()]
    return _Selection(source, shape, range(start, start + len(common)), positions, given, values)


@op("aten::index(Tensor self, Tensor?[] indices) -> Tensor", "aten::_unsafe_index")
def index(x: Tensor, indices: Indices) -> Tensor:
    selection = _select(x, indices)
    source, shape, start = selection.source, selection.shape, selection.picked.start
    before, after = source.strides[:start], source.strides[start + len(selection.positions) :]
    own = shape, (*before, *[0] * len(selection.picked), *after)
    others = (_padded_layout(given, start, len(after)) for given in selection.indices)
    order = result_order(shape, [own, *others])
    return compute(shape, lambda *point: source.at(*selection.locate(point)), order)


def _padded_layout(index: Tensor, before: int, after: int) -> tuple[Sizes, Sizes]:
    """Eager views each index with dims of size 1 round it, and their strides have a say too."""
    shape = (*[1] * before, *index.shape, *[1] * after)
    strides: list[Size] = [*[0] * before, *index.strides, *[0] * after]
    following = index.strides[-1] if index.rank else 1
    for dim in reversed(range(len(shape))):
        strides[dim] = following if same(shape[dim], 1) else strides[dim]
        following = strides[dim] * shape[dim]
    return shape, strides


def _fill_where(target: Tensor, dim: int, mask: Tensor, value: Tensor) -> None:
    _check_mask(target, dim, mask)
    element = cast(value.at(*[0] * value.rank), target.dtype)

    def chosen(*point: Expr) -> Expr:
        return select(
            cast(mask.at(*point[dim : dim + mask.rank]), BOOL), element, target.at(*point)
        )

    store(target, compute(target.shape, chosen))


def _added(a: Expr, b: Expr) -> Expr:
    working = working_type(a.dtype)
    return cast(cast(a, working) + cast(b, working), a.dtype)


@op_with_functional(
    "aten::index_put_(Tensor(a!) self, Tensor?[] indices, Tensor values, bool accumulate=False)"
    " -> Tensor(a!)"
)
def index_put_(target: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    dims = zip(target.shape, target.strides, strict=True)
    expanded = any(
        decided((stride == 0) & (size > 1) & (target.count > 0)) for size, stride in dims
    )
    require(not expanded, "it writes into an expanded tensor")
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    one_mask = len(given) == 1 and _is_mask(given[0][1]) and given[0][1].rank > 0
    if one_mask and not accumulate and same(values.count, 1):
        _fill_where(target, *given[0], values)
        return target
    selection = _select(target, indices, compute(values.shape, values.at))
    source = selection.values
    assert source is not None
    shared_type(target, values)
    check_apart(target, values, *indices)

    def step(*point: Expr) -> tuple[Sequence[Expr], Expr]:
        at, value = selection.locate(point), source.at(*point)
        steps = [point[dim] for dim in selection.picked]
        return at, _added(reread(selection.source, at, steps), value) if accumulate else value

    update(selection.source, selection.shape, step, selection.picked)
    return target


def _entries(index: object) -> list[Any]:
    """The parts of a Python index, with each sequence made a tensor."""
    if isinstance(index, list):
        # Torch reads a short list that holds anything but numbers as a tuple, for now.
        require(all(map(is_scalar, index)), "its index is a list of other indices")
    entries: list[Any] = []
    for entry in index if isinstance(index, tuple) else (index,):
        if isinstance(entry, _SEQUENCES):
            entries.append(_index_from(entry))
        elif is_scalar(entry):
            message = "a float cannot be an index"
            check(scalar_dtype(entry) in (INDEX, BOOL), IndexError, message)
            entries.append(entry)
        elif entry is None or entry is Ellipsis or isinstance(entry, (slice, Tensor)):
            entries.append(entry)
        else:
            raise NotNative(f"it is indexed by a {type(entry).__name__}")
    return entries


def _index_from(data: object) -> Tensor:
    if isinstance(data, NativeList):
        require(data.kind == "int[]", "it is indexed by a list of other things than ints")
        return from_data(data, DType.INT64)
    literal = from_data(data)
    require(literal.count == 0 or not literal.dtype.is_floating, "it is indexed by floats")
    converted: Tensor = literal if _is_mask(literal) else literal.to(DType.INT64)
    return converted


def _is_flag(entry: Any) -> bool:
    if isinstance(entry, Tensor):
        return entry.rank == 0 and _is_mask(entry)
    return is_scalar(entry) and scalar_dtype(entry) is BOOL


def _consumed(entry: object) -> int:
    if entry is None or entry is Ellipsis or _is_flag(entry):
        return 0
    return _dims_taken(entry) if isinstance(entry, Tensor) else 1


def _slice_number(part: Any) -> Any:
    if isinstance(part, Tensor):
        return part.IntImplicit()
    whole = part is None or (is_scalar(part) and scalar_dtype(part) in (INDEX, BOOL))
    check(whole, TypeError, "the bounds and the step of a slice must be ints or None")
    return part if part is None else +part


def _flag_index(flag: Any) -> Tensor:
    """What picks the one element of a new dim if the flag is set, and none of it otherwise."""
    if isinstance(flag, bool):
        return filled((int(flag),), 0, DType.INT64)
    return compute((1,), lambda _: flag.at() if isinstance(flag, Tensor) else unwrap(flag))


def _apply_views(x: Tensor, index: Any) -> tuple[Tensor, list[Tensor | None]]:
    """The view that the ints, slices and new dims of an index give, and the tensors left over."""
    entries = _entries(index)
    spare = x.rank - sum(map(_consumed, entries))
    check(spare >= 0, IndexError, "too many indices for a tensor with {} dims", x.rank)
    require(sum(entry is Ellipsis for entry in entries) < 2, "its index has two ellipses")
    view, dim = views.alias(x), 0
    indices: list[Tensor | None] = []
    for entry in entries:
        left: list[Tensor | None] = [None]
        if entry is Ellipsis:
            left *= spare
        elif entry is None or _is_flag(entry):
            view, left = views.unsqueeze(view, dim), [None if entry is None else _flag_index(entry)]
        elif isinstance(entry, slice):
            start, stop, step = map(_slice_number, (entry.start, entry.stop, entry.step))
            step = 1 if step is None else step
            check(step > 0, ValueError, "a step must be positive, not {}", step)
            view = views.slice_dim(view, dim, start, stop, step)
        elif isinstance(entry, Tensor) and (entry.rank or entry.dtype.is_floating):
            left = [entry]
        else:
            position = entry.item() if isinstance(entry, Tensor) else entry
            view, left = views.select(view, dim, position), []
        indices += left
        dim += sum(map(_dims_taken, left))
    return view, indices if any(index is not None for index in indices) else []


@op("aten::__getitem__(Tensor(a) self, Any index) -> Tensor(a)")
def get_item(x: Tensor, key: object) -> Tensor:
    view, indices = _apply_views(x, key)
    return index(view, indices) if indices else view


def _without_leading_ones(value: Tensor, rank: int) -> Tensor:
    """`value` with at most `rank` dims, where dropping dims of size 1 in front can do it."""
    extra = 0
    while extra < value.rank - rank and value.shape[extra] == 1:
        extra += 1
    return views.in_order(value, range(extra, value.rank)) if extra else value


def _picked_rank(view: Tensor, indices: Indices) -> int:
    given = [index for index in indices if index is not None]
    common = max(1 if _is_mask(index) else index.rank for index in given)
    return view.rank - sum(map(_dims_taken, given)) + common


@op("aten::_set_item(Tensor(a!) self, Any index, Operand value) -> Tensor(a!)")
def set_item(target: Tensor, key: object, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        element = element_of(value, target.dtype)
        value = compute((), lambda: element)
    if key is False:
        return target
    view, indices = _apply_views(target, None if key is True else key)
    if indices:
        index_put_(view, indices, _without_leading_ones(value, _picked_rank(view, indices)), False)
    elif value.rank == 0 and view.rank > 0:
        fill_(view, value)
    else:
        copy_(view, _without_leading_ones(value, view.rank))
    return target


derivatives.declare("__getitem__ _set_item _unsafe_index index index_put")
