"""The recursive part of torchaudio's `lfilter`, which its biquad filters call too."""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.extend import (
    DType,
    Expr,
    Tensor,
    check,
    check_shape,
    operator,
    require,
    reread,
    shared_type,
    update,
)

_MOST_COEFFICIENTS = 256  # Each is a term in the code.


@operator(
    "torchaudio::_lfilter_core_loop(Tensor input_signal_windows, Tensor a_coeff_flipped,"
    " Tensor(a!) padded_output_waveform) -> Tensor(a!)"
)
def lfilter_core_loop(signal: Tensor, feedback: Tensor, output: Tensor) -> Tensor:
    tensors = signal, feedback, output
    require([x.rank for x in tensors] == [3, 2, 3], "its tensors have unusual dims")
    require(shared_type(*tensors) in (DType.FLOAT32, DType.FLOAT64), f"it filters {signal.dtype}")
    for x in tensors:
        check(x.is_contiguous(), RuntimeError, "the filter's tensors must be contiguous")
    (batch, channels, length), order = signal.shape, feedback.shape[1]
    check(order > 0, RuntimeError, "the filter has no coefficients")
    check(feedback.shape[0] >= channels, RuntimeError, "each channel needs its coefficients")
    check_shape("the padded output", output.shape, (batch, channels, length + order - 1))
    require(order <= _MOST_COEFFICIENTS, f"it has more than {_MOST_COEFFICIENTS} coefficients")

    def step(n: Expr, channel: Expr, time: Expr) -> tuple[Sequence[Expr], Expr]:
        # Feedback magnifies rounding, so the terms keep torchaudio's order. The exception is the
        # one for the element being written, which is zero and need not hold up the next step.
        value = signal.at(n, channel, time)
        for k in (order - 1, *range(order - 1)):
            value -= reread(output, (n, channel, time + k), [time]) * feedback.at(channel, k)
        return (n, channel, time + order - 1), value

    update(output, signal.shape, step, ordered=[2])
    return output
