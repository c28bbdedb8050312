"""Makes a `Packed` of what torch's packing operators take, or of a packed object's saved state.

Tensors are NumPy's here, but for a bias. Since a file may hold anything, all is checked: the
result may later be handed to one of torch's engines.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lampwork.ops.quantized_values import Layer, Packed, Quantized

_GREATEST_HALF = 65504
_LEAST_SCALE = 2.0**-60  # Too small to show, and a value can still be divided by it.
_GREATEST_STEP = 1 << 15
# For each kind, how many layers it has, and the ranks that their weights may have.
_KINDS = {
    "linear": (1, (2,)), "convolution": (1, (4, 5)), "embedding": (1, (2,)),
    "embedding_4bit": (1, (2,)), "cell": (2, (2,)),
}  # fmt: skip


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"a quantized layer has {what}")


def checked(x: Quantized) -> Quantized:
    shape, dtype = tuple(x.integers.shape), str(x.integers.dtype).removeprefix("torch.")
    if x.axis is None:
        fits = type(x.scale) is float and type(x.zero_point) is int
    else:
        fits = type(x.axis) is int and 0 <= x.axis < len(shape)
        fits = fits and tuple(x.scale.shape) == tuple(x.zero_point.shape) == (shape[x.axis],)
    if not fits or dtype not in ("int8", "uint8", "int32"):
        raise ValueError("a quantized tensor is malformed")
    return x


def packed(kind: str, layers: Sequence[Layer], reduce_range: bool = False) -> Packed:
    count, ranks = _KINDS[kind]
    _require(len(layers) == count, "the wrong number of weights")
    for layer in layers:
        weight = layer.weight
        _require(weight.ndim in ranks and weight.size, "a weight of the wrong shape")
        dtypes = ["uint8"] if kind.startswith("embedding") else ["int8"]
        dtypes = ["float16"] if layer.scales is None and kind in ("linear", "cell") else dtypes
        _require(weight.dtype.name in dtypes, f"a weight of {weight.dtype}")
        _check_geometry(layer)
        _check_vectors(layer)
    return Packed(kind, tuple(layers), reduce_range is True)


def _check_geometry(layer: Layer) -> None:
    rank = layer.weight.ndim - 2
    extra = layer.padding if layer.output_padding is None else layer.output_padding
    for steps, least in ((layer.stride, 1), (layer.dilation, 1), (layer.padding, 0), (extra, 0)):
        fits = all(type(n) is int and least <= n < _GREATEST_STEP for n in steps)
        _require(type(steps) is tuple and len(steps) == rank and fits, "an impossible window")
    groups = layer.groups
    divides = type(groups) is int and groups > 0 and len(layer.weight) % groups == 0
    _require(divides, "channels that do not split into its groups")


def _check_vectors(layer: Layer) -> None:
    is_transposed = layer.output_padding is not None
    scaled = layer.weight.shape[is_transposed]
    channels = scaled * layer.groups if is_transposed else scaled
    if (scales := layer.scales) is not None:
        fits = scales.shape == (1,) or scales.shape == (scaled,) == (channels,)
        _require(fits and scales.dtype == np.float32, "scales that do not fit its weight")
    if (zeros := layer.zero_points) is not None:
        dtype = np.int32 if layer.weight.dtype == np.int8 else np.float32
        _require(zeros.shape == scales.shape and zeros.dtype == dtype, "unfit zero points")
    if (bias := layer.bias) is not None:
        fits = tuple(bias.shape) == (channels,) and str(bias.dtype).endswith("float32")
        _require(fits, "a bias that does not fit its weight")


def _layer(weight: Any, bias: Any, axis: int = 0) -> Layer:
    if not isinstance(weight, Quantized):
        halves = np.clip(np.asarray(weight), -_GREATEST_HALF, _GREATEST_HALF).astype(np.float16)
        return Layer(halves, bias=bias)
    _require(weight.axis in (None, axis), "scales along another dim than its channels")
    integers, scales, zeros = map(np.asarray, weight[:3])
    zeros = zeros.astype(np.int32 if integers.dtype == np.int8 else np.float32).reshape(-1)
    return Layer(
        integers, scales.astype(np.float32).reshape(-1), zeros if zeros.any() else None, bias
    )


def _linear(weight: Any, bias: Any = None) -> Packed:
    return packed("linear", [_layer(weight, bias)])


def _convolution(weight: Any, bias: Any, *geometry: Any) -> Packed:
    output_padding, groups = geometry[3:]
    layer = _layer(weight, bias, int(output_padding is not None))
    steps = [None if x is None else tuple(x) for x in geometry[:4]]
    if layer.weight.ndim == 3:  # One dim is packed as two.
        layer = layer._replace(weight=layer.weight[:, :, None])
        steps = [x and (unit, *x) for unit, x in zip((1, 0, 1, 0), steps, strict=True)]
    return packed("convolution", [Layer._make([*layer[:4], *steps, groups])])


def _saved_convolution(version: Any, first: Any, second: Any, *rest: Any) -> Packed:
    """torch has had three versions of this state. The first has no number."""
    if rest:
        steps = [[int(np.asarray(x).item()) for x in each] for each in (second, *rest[:2])]
        return _convolution(version, first, *steps, None, int(np.asarray(rest[2]).item()))
    _require(version in ("2", 3), "a state of an unknown version")
    if version == "2":
        numbers, weight, bias = np.asarray(first[0]).tolist(), first[1], [*second, None][0]
    else:
        numbers, (_, weight, bias) = first, second
    rank, *numbers, groups, flags = numbers
    stride, padding, dilation, extra = (numbers[n * rank : (n + 1) * rank] for n in range(4))
    return _convolution(
        weight, bias, stride, padding, dilation, extra if flags & 1 else None, groups
    )


def _embedding(weight: Any, bits: int = 8) -> Packed:
    table = packed("embedding", [layer := _layer(weight, None)])
    if bits != 4:
        return table
    # The engine keeps each row's scale, and the value of its integer 0, in float16.
    offsets = layer.scales * (0 if layer.zero_points is None else layer.zero_points)
    scales, offsets = (x.astype(np.float16).astype(np.float32) for x in (layer.scales, offsets))
    scales = np.maximum(scales, np.float32(_LEAST_SCALE))
    return packed("embedding_4bit", [Layer(layer.weight, scales, offsets / scales)])


def _cell(first: Packed, second: Packed, *rest: Any) -> Packed:
    """The rest are the two biases, which are packed too, and then whether to reduce the range."""
    return packed("cell", [*first.layers, *second.layers], bool(rest[2:] and rest[2]))


def _saved_cell(kind: str, tensors: Any, doubles: Any, longs: Any, linears: Any) -> Packed:
    _require(kind in ("quantized_dynamic", "quantized_fp16"), "a cell of an obsolete kind")
    first, second = linears
    return _cell(first, second, None, None, *longs)


def _plain_convolution(weight: Any, bias: Any, *geometry: Any) -> Packed:
    return _convolution(weight, bias, *geometry[:3], None, *geometry[3:])


def _transposed_convolution(weight: Any, bias: Any, *geometry: Any) -> Packed:
    stride, padding, output_padding, dilation, groups = geometry
    return _convolution(weight, bias, stride, padding, dilation, output_padding, groups)


def _saved_embedding(version: int, tensors: Any, doubles: Any, longs: Any) -> Packed:
    return _embedding(tensors[0], longs[0])


_CLASSES = "__torch__.torch.classes"
# By the name of torch's class. Each takes the items of the state.
FROM_STATE: dict[str, Callable[..., Packed]] = {
    f"{_CLASSES}.quantized.LinearPackedParamsBase": _linear,
    f"{_CLASSES}.quantized.Conv2dPackedParamsBase": _saved_convolution,
    f"{_CLASSES}.quantized.Conv3dPackedParamsBase": _saved_convolution,
    f"{_CLASSES}.quantized.EmbeddingPackedParamsBase": _saved_embedding,
    f"{_CLASSES}.rnn.CellParamsBase": _saved_cell,
}
# The operators with which a module restores its state as a file is loaded.
PACKERS: dict[str, Callable[..., Packed]] = {
    "quantized::linear_prepack": _linear,
    "quantized::linear_prepack_fp16": _linear,
    **{f"quantized::conv{n}_prepack": _plain_convolution for n in ("", "1d", "2d", "3d")},
    **{f"quantized::conv_transpose{n}d_prepack": _transposed_convolution for n in (1, 2, 3)},
    "quantized::embedding_bag_prepack": _embedding,
    "quantized::make_quantized_cell_params_dynamic": _cell,
    "quantized::make_quantized_cell_params_fp16": _cell,
}
