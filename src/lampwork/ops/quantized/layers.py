"""The operators of `torch.ops.quantized`. A packed operand reaches a form as a `Packed`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir.dtypes import DType, MemoryFormat
from lampwork.ops.quantized.forms import (
    MAKERS,
    Run,
    clamped,
    form,
    per_tensor,
    quantized,
    real,
)
from lampwork.ops.quantized.tensors import joined
from lampwork.ops.quantized_values import Layer, Packed, Quantized

layer_form = partial(form, namespace="quantized")


def _layer(packed: object, *kinds: str) -> Layer:
    if not isinstance(packed, Packed) or packed.kind not in kinds:
        raise NotNative("its packed weights are of another kind")
    return packed.layers[0]


def _weights(run: Run, layer: Layer) -> list[Any]:
    """As the primitives take them. No gradient passes through a quantized layer."""
    bias = None if layer.bias is None else run("aten::detach", layer.bias)
    return [layer.weight, layer.scales, layer.zero_points, bias]


def _with_relu(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a form under these names, and under each with `_relu`, which follows it by one."""

    def register(plain: Callable[..., Any]) -> Callable[..., Any]:
        def rectified(run: Run, /, *args: Any, **named: Any) -> Any:
            result = plain(run, *args, **named)
            if isinstance(result, Quantized):
                return clamped(run, result, 0.0, None)
            return run("aten::relu", result)

        for name in names:
            start, dynamic, end = name.partition("_dynamic")
            layer_form(name)(plain)
            layer_form(f"{start}_relu{dynamic}{end}")(rectified)
        return plain

    return register


@_with_relu("linear")
def linear(run: Run, x: Quantized, packed: Packed, scale: Any, zero_point: Any) -> Quantized:
    weights = _weights(run, _layer(packed, "linear"))
    integers = run("lampwork::quantized_linear", *per_tensor(x)[:3], *weights, scale, zero_point)
    return Quantized(integers, scale, zero_point)


@_with_relu("linear_dynamic", "linear_dynamic_fp16")
def linear_dynamic(run: Run, x: Any, packed: Packed, reduce_range: bool = False) -> Any:
    weights = _weights(run, _layer(packed, "linear"))
    return run("lampwork::dynamic_linear", run("aten::detach", x), *weights, reduce_range)


def _convolved(run: Run, rank: int, x: Quantized, packed: Packed, *output: Any) -> Any:
    """The integers, or the real values if `output` is two Nones for its scale and zero point."""
    layer = _layer(packed, "convolution")
    if x.integers.rank != rank + 2:
        raise NotNative("its input has the wrong number of dims")
    # One dim is packed as two.
    image = run("aten::unsqueeze", x.integers, 2) if rank == 1 else x.integers
    operands = image, x.scale, x.zero_point, *_weights(run, layer), *output, *layer[4:]
    result = run("lampwork::quantized_convolution", *operands)
    return run("aten::squeeze", result, 2) if rank == 1 else result


def _convolution(rank: int, run: Run, x: Quantized, packed: Packed, *rest: Any) -> Quantized:
    """An old overload repeats the stride and the like, which count only as they were packed."""
    scale, zero_point = rest[-2:]
    integers = _convolved(run, rank, per_tensor(x), packed, scale, zero_point)
    return Quantized(integers, scale, zero_point)


def _dynamic_convolution(
    rank: int, run: Run, x: Any, packed: Packed, reduce_range: bool = False
) -> Any:
    """As in torch, the result is quantized too, and with the scale of the input."""
    x = run("aten::detach", x)
    scale, zero_point = run("lampwork::dynamic_scale", x, reduce_range)
    integers = quantized(run, x, scale, zero_point, DType.UINT8)
    return real(run, _convolution(rank, run, integers, packed, scale, zero_point))


for _rank in (1, 2, 3):
    _with_relu(f"conv{_rank}d")(partial(_convolution, _rank))
    layer_form(f"conv_transpose{_rank}d")(partial(_convolution, _rank))
    layer_form(f"conv{_rank}d_dynamic conv_transpose{_rank}d_dynamic")(
        partial(_dynamic_convolution, _rank)
    )


@_with_relu("conv2d_add")
def conv2d_add(
    run: Run, x: Quantized, addend: Quantized, packed: Packed, scale: Any, zero_point: Any
) -> Quantized:
    total = run(
        "aten::add", _convolved(run, 2, per_tensor(x), packed, None, None), real(run, addend)
    )
    return quantized(run, total, scale, zero_point, x.integers.dtype)


def _through_floats(
    kind: str, run: Run, x: Quantized, scale: Any, zero_point: Any, *args: Any
) -> Quantized:
    operands = [real(run, arg) for arg in (per_tensor(x), *args)]
    operands = [run("aten::detach", x) if hasattr(x, "buffer") else x for x in operands]
    return quantized(run, run(kind, *operands), scale, zero_point, x.integers.dtype)


@_with_relu("add", "add_scalar")
def add(run: Run, qa: Any, qb: Any, scale: Any = None, zero_point: Any = None) -> Quantized:
    if scale is not None and zero_point is not None:
        return _through_floats("aten::add", run, qa, scale, zero_point, per_tensor(qb))
    x, number = _tensor_and_number(qa, qb, scale)
    shifted, scale, zero_point = run("lampwork::shifted_scale", *x[:3], number)
    values = real(run, x._replace(zero_point=shifted))
    return quantized(run, values, scale, zero_point, x.integers.dtype)


@_with_relu("mul", "mul_scalar")
def mul(run: Run, qa: Any, qb: Any, scale: Any = None, zero_point: Any = None) -> Quantized:
    if scale is not None and zero_point is not None:
        return _through_floats("aten::mul", run, qa, scale, zero_point, per_tensor(qb))
    x, number = _tensor_and_number(qa, qb, scale)
    if not isinstance(number, int | float):
        raise NotNative("the sign of its factor is not known")
    if number == 0:
        return Quantized(run("aten::zeros_like", x.integers), 1.0, 0)
    scale = run("aten::mul", x.scale, abs(number))
    if number > 0:
        return Quantized(run("aten::clone", x.integers), scale, x.zero_point)
    ends = sum(x.integers.dtype.limits)
    zero_point = run("aten::add", run("aten::neg", x.zero_point), ends)
    return Quantized(run("aten::bitwise_not", x.integers), scale, zero_point)


def _tensor_and_number(a: Any, b: Any, out: object) -> tuple[Quantized, Any]:
    if out is not None or isinstance(a, Quantized) == isinstance(b, Quantized):
        raise NotNative("it has no native form for these arguments")
    return (per_tensor(a), b) if isinstance(a, Quantized) else (per_tensor(b), a)


@_with_relu("cat")
def cat(run: Run, qx: Any, dim: Any, scale: Any, zero_point: Any) -> Quantized:
    return joined("aten::cat", run, qx, dim, scale, zero_point)


@layer_form("matmul")
def matmul(run: Run, qa: Quantized, qb: Quantized, scale: Any, zero_point: Any) -> Quantized:
    return _through_floats("aten::matmul", run, qa, scale, zero_point, per_tensor(qb))


for _name in ("hardswish", "sigmoid", "elu", "celu"):
    layer_form(_name)(partial(_through_floats, f"aten::{_name}"))


@layer_form("leaky_relu")
def leaky_relu(run: Run, x: Quantized, slope: Any, inplace: bool, *output: Any) -> Quantized:
    """torch ignores `inplace`."""
    return _through_floats("aten::leaky_relu", run, x, output[0], output[1], slope)


@layer_form("softmax")
def softmax(run: Run, x: Quantized, dim: Any, scale: Any, zero_point: Any) -> Quantized:
    return _through_floats("aten::softmax", run, x, scale, zero_point, dim)


@_with_relu("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d")
def batch_norm(
    run: Run, x: Quantized, weight: Any, bias: Any, mean: Any, var: Any, eps: Any, *output: Any
) -> Quantized:
    options = weight, bias, mean, var, False, 0.0, eps, False
    result = _through_floats("aten::batch_norm", run, x, output[0], output[1], *options)
    layout = {4: MemoryFormat.CHANNELS_LAST, 5: MemoryFormat.CHANNELS_LAST_3D}.get(x.integers.rank)
    if layout is None:
        return result
    return result._replace(integers=run("aten::contiguous", result.integers, memory_format=layout))


def _norm(
    kind: str,
    run: Run,
    input: Quantized,
    shape_or_groups: Any,
    weight: Any,
    bias: Any,
    eps: Any,
    output_scale: Any,
    output_zero_point: Any,
) -> Quantized:
    options = shape_or_groups, weight, bias, eps
    return _through_floats(kind, run, input, output_scale, output_zero_point, *options)


layer_form("layer_norm")(partial(_norm, "aten::layer_norm"))
layer_form("group_norm")(partial(_norm, "aten::group_norm"))


@layer_form("instance_norm")
def instance_norm(run: Run, x: Quantized, *rest: Any) -> Quantized:
    return _norm("aten::group_norm", run, x, run("aten::size", per_tensor(x).integers, 1), *rest)


def _embedding(
    kind: str, run: Run, packed: Packed, indices: Any, pruned_weights: bool = False
) -> Any:
    layer = _layer(packed, kind)
    if pruned_weights:
        raise NotNative("its table is pruned")
    return run("lampwork::quantized_rows", *layer[:3], indices)


def _embedding_bag(
    kind: str,
    run: Run,
    packed: Packed,
    indices: Any,
    offsets: Any = None,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    pruned_weights: bool = False,
    per_sample_weights: Any = None,
    compressed_indices_mapping: Any = None,
    include_last_offset: bool = False,
) -> Any:
    """torch gives the sums, whatever the `mode`."""
    rows = _embedding(kind, run, packed, indices, pruned_weights)
    if per_sample_weights is not None:
        factors = run("aten::unsqueeze", run("aten::detach", per_sample_weights), -1)
        rows = run("aten::mul", rows, factors)
    if offsets is None and indices.rank == 2:
        return run("aten::sum", rows, [1])
    each = run("aten::arange", run("aten::size", rows, 0))
    return run(
        "aten::embedding_bag", rows, each, offsets, False, 0, False, None, include_last_offset
    )[0]


for _kind, _size in (("embedding", "byte"), ("embedding_4bit", "4bit")):
    layer_form(f"embedding_{_size}")(partial(_embedding, _kind))
    layer_form(f"embedding_bag_{_size}")(partial(_embedding_bag, _kind))


def _recurrent(step: str, run: Run, x: Any, *args: Any, **_: object) -> Any:
    """The keywords are `dtype` and `use_dynamic`, which the packed cells say too."""
    is_packed_sequence = isinstance(args[2], list | tuple)  # It has one more operand in front.
    sizes, args = (args[0], args[1:]) if is_packed_sequence else (None, args)
    state, cells, _biases, layers, dropout, train, bidirectional, *rest = args
    weights = []
    for cell in cells:
        _layer(cell, "cell")
        weights += [part for layer in cell.layers for part in _weights(run, layer)]
    state = [run("aten::detach", part) for part in (state if step == "lstm" else [state])]
    options = layers, dropout if train else 0.0, bidirectional, not is_packed_sequence and rest[0]
    ranges = [int(cell.reduce_range) for cell in cells]
    operands = run("aten::detach", x), sizes, state, weights, ranges, *options
    return tuple(run("lampwork::dynamic_recurrence", step, *operands))


def _cell(step: str, run: Run, x: Any, hx: Any, w_ih: Packed, w_hh: Packed, *_: object) -> Any:
    """The last operands are the biases, which are packed too."""
    state = [run("aten::detach", part) for part in (hx if step == "lstm" else [hx])]
    projections = linear_dynamic(run, x, w_ih, True), linear_dynamic(run, state[0], w_hh, True)
    state = run("lampwork::recurrent_step", step, *projections, state)
    return tuple(state) if step == "lstm" else state[0]


for _step in ("lstm", "gru"):
    form(f"quantized_{_step}")(partial(_recurrent, _step))
    MAKERS.add(f"aten::quantized_{_step}")
for _step in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    layer_form(f"quantized_{_step}_cell_dynamic")(partial(_cell, _step))
