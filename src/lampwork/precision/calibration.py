"""Runs a module on the user's examples, and looks at what each of its layers is given."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lampwork.errors import GuardFailed
from lampwork.hosts.torch.loaded import load_torch
from lampwork.hosts.torch.values import is_tensor, sharing_tensor, to_numpy, to_operand
from lampwork.ir.graph import Node
from lampwork.ops.symbolic.encoded import GROUP
from lampwork.precision.layers import CONVOLUTIONS, USES
from lampwork.runtime.fallback.interpreter import Interpreter
from lampwork.runtime.snapshot import undoing_changes
from lampwork.runtime.weights.encodings import Encoded, InputRange, along, as_float32, from_float32

# One range for all would leave a quarter of the samples with two bits less, as in quiet speech.
_MOST_SPREAD = 4

Example = tuple[tuple[object, ...], dict[str, object]]  # By position, and by keyword.
Examples = Sequence[Example]


def checked_examples(given: Iterable[object] | None) -> Examples:
    """A mapping holds keyword arguments, as a tokenizer's result does. A tensor is the only one."""
    if given is None:
        return []
    if is_tensor(given) or isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise TypeError("calibration takes a list of argument tuples, such as [(x,), (y,)]")
    examples: list[Example] = []
    for item in given:
        if isinstance(item, Mapping):
            examples.append(((), dict(item)))
        else:
            examples.append((tuple(item) if isinstance(item, tuple | list) else (item,), {}))
    if not examples:
        raise ValueError("calibration holds no examples; leave it out to do without")
    return examples


class LayerCall(NamedTuple):
    weight: int  # Its `id`.
    input: np.ndarray
    dim: int  # Of the input's channels.
    # The layer's result for another input, and other rows of weights.
    run: Callable[[np.ndarray, np.ndarray], np.ndarray]


class _Observer(Interpreter):
    def __init__(self, rows: Mapping[int, np.ndarray], note: Callable[[LayerCall], None]) -> None:
        self._note = note
        self._weights = {_place(view): key for key, view in rows.items()}

    def run_operator(self, node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        result = super().run_operator(node, args, kwargs)
        for call in self._layer_calls(node, args, kwargs):
            self._note(call)
        return result

    def _layer_calls(
        self, node: Node, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Iterator[LayerCall]:
        use = next(iter(USES.get(node.kind, ())), None)
        if use is None or use.input is None or use.position >= len(args):
            return
        x, weight = (to_numpy(args[n]) for n in (use.input, use.position))
        if not (is_tensor(x) and is_tensor(weight) and weight.ndim >= 2 and x.size):
            return
        if (key := self._weights.get(_place(np.moveaxis(weight, use.dim, 0)))) is None:
            return

        def run(other: np.ndarray, rows: np.ndarray) -> np.ndarray:
            changed = {use.input: other, use.position: np.moveaxis(rows, 0, use.dim)}
            operands = [
                sharing_tensor(from_float32(changed[n], weight.dtype)) if n in changed else arg
                for n, arg in enumerate(args)
            ]
            return as_float32(to_numpy(Interpreter().run_operator(node, operands, kwargs)))

        dim = x.ndim - (weight.ndim - 1 if node.kind in CONVOLUTIONS else 1)
        yield LayerCall(key, as_float32(x), dim, run)


def _place(view: np.ndarray) -> tuple[object, ...]:
    return view.ctypes.data, view.shape, view.strides


def _observe(module: Any, examples: Examples, observer: _Observer) -> None:
    """The examples are run in order, as a stream would be, and then all is put back as it was."""
    if not load_torch():
        raise RuntimeError("calibration runs the model on torch's operators: install torch")
    import torch

    with undoing_changes([module._lampwork_receiver, examples]), torch.no_grad():
        for number, example in enumerate(examples):
            try:
                executor, arguments = module.executor_for(*to_operand(example))
                _run(executor, arguments, observer)
            except Exception as error:
                error.add_note(f"This was raised by calibration[{number}].")
                raise


def _run(executor: Any, arguments: Sequence[object], observer: _Observer) -> None:
    try:
        observer.call(executor.graph, arguments)
    except GuardFailed:
        if not hasattr(executor, "trace_example"):
            raise
        executor.trace_example(arguments[1:])
        observer.call(executor.graph, arguments)


def input_ranges(
    module: object, examples: Examples, rows: Mapping[int, np.ndarray]
) -> dict[int, InputRange]:
    """`rows` has a view of each weight with its output channels first."""
    ranges: dict[int, InputRange] = {}
    peaks: dict[int, list[float]] = defaultdict(list)  # Of each sample of each batch.
    counts: Counter[int] = Counter()  # Of the values seen in each channel.

    def note(call: LayerCall) -> None:
        others = tuple(dim for dim in range(call.input.ndim) if dim != call.dim)
        within = tuple(range(call.dim, call.input.ndim))
        width = rows[call.weight].shape[1]  # The groups of a convolution share their scales.
        low = call.input.min(others).reshape(-1, width).min(0)
        high = call.input.max(others).reshape(-1, width).max(0)
        peaks[call.weight] += np.abs(call.input).max(within).ravel().tolist()
        counts[call.weight] += call.input.size // call.input.shape[call.dim]
        seen = ranges.get(call.weight, InputRange(low, high))
        ranges[call.weight] = InputRange(np.minimum(seen.low, low), np.maximum(seen.high, high))

    _observe(module, examples, _Observer(rows, note))
    if ranges and _is_blank(next(iter(ranges.values())), counts[next(iter(ranges))]):
        return {}
    for key, sizes in peaks.items():
        is_steady = max(sizes) <= _MOST_SPREAD * sorted(sizes)[len(sizes) // 4]
        ranges[key] = ranges[key]._replace(is_steady=bool(is_steady))
    return ranges


def _is_blank(first: InputRange, count: int) -> bool:
    """Whether the first layer met only a stand-in such as `torch.zeros`. The others then see what
    the biases give, which says nothing of real inputs."""
    return count > 1 and np.array_equal(first.low, first.high)


def layer_errors(
    module: object,
    examples: Examples,
    rows: Mapping[int, np.ndarray],
    encodings: Mapping[int, Encoded],
) -> dict[int, float]:
    """For each layer alone, the length of the error in its results over the length of those."""
    squares: dict[int, np.ndarray] = {}
    decoded = {key: np.moveaxis(x.decoded(), x.dim, 0) for key, x in encodings.items()}

    def note(call: LayerCall) -> None:
        exact = call.run(call.input, as_float32(rows[call.weight]))
        rounded = call.run(_as_read(call, encodings[call.weight]), decoded[call.weight])
        sums = [np.square(x).sum(dtype=np.float64) for x in (rounded - exact, exact)]
        squares[call.weight] = squares.get(call.weight, 0) + np.array(sums)

    _observe(module, examples, _Observer(rows, note))
    return {key: float(np.sqrt(error / size)) for key, (error, size) in squares.items() if size > 0}


def _as_read(call: LayerCall, weight: Encoded) -> np.ndarray:
    """The input, rounded as the layer rounds it."""
    x, parts = call.input, weight.parts
    if weight.precision == "bfloat16":
        return as_float32(from_float32(x, parts["values"].dtype))
    if "input_scales" not in parts and call.dim == x.ndim - 1 and x.shape[-1] % GROUP == 0:
        groups = x.reshape(-1, GROUP)
        step = np.maximum(np.abs(groups).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny)
        return np.reshape(np.rint(groups / step) * step, x.shape)
    scales = np.resize(parts.get("input_scales", np.float32(1)), x.shape[call.dim])
    x = x * (scales := along(scales, call.dim, x.ndim))
    if "input_zero" in parts:
        zero = int(parts["input_zero"])
        x = np.clip(np.rint(x), -zero, 255 - zero)
    else:
        dims = tuple(range(call.dim, x.ndim))
        extent = x.max(dims, keepdims=True, initial=0) - x.min(dims, keepdims=True, initial=0)
        step = np.maximum(extent / 254, np.finfo(np.float32).tiny)
        x = np.rint(x / step) * step
    rounded: np.ndarray = x / scales
    return rounded
