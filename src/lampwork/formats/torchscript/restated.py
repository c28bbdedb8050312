"""Operators whose meaning in an archive is not today's, restated in the archive's own language."""

from __future__ import annotations

import math

from lampwork.ir.kinds import Kind

MODULE = "lampwork"

# For each operator, the function that stands in for it up to and including a format version.
OPERATORS: dict[str, tuple[str, float]] = {
    "aten::div": ("truncating_div", 3),
    "aten::div_": ("truncating_div_", 3),
    "aten::full": ("float_full", 4),
    "aten::linspace": ("linspace", 7),
    "aten::logspace": ("logspace", 8),
    **{
        kind: (kind.partition("::")[2].lstrip("_"), math.inf)
        for kind in (
            "aten::pow", "aten::stft", "aten::wait", "aten::list_with_default",
            "aten::has_torch_function", "aten::_get_tracing_state", "aten::_unwrap_optional",
            Kind.UNWRAP_OPTIONAL, "quantized::linear_prepack",
            "quantized::linear_prepack_fp16", "quantized::linear_unpack",
            "quantized::linear_unpack_fp16", "quantized::linear_dynamic",
            "quantized::linear_dynamic_fp16", "quantized::linear_relu_dynamic",
            "aten::quantized_lstm",
        )
    },
}  # fmt: skip

_FUNCTIONS = """
def is_integral(value):
  if isinstance(value, Tensor):
    return not (torch.is_floating_point(value) or torch.is_complex(value))
  return isinstance(value, int)
def truncating_div(self, other):
  if isinstance(self, Tensor) and lampwork.is_integral(self) and lampwork.is_integral(other):
    return torch.div(self, other, rounding_mode="trunc")
  return torch.div(self, other)
def truncating_div_(self, other):
  if lampwork.is_integral(self) and lampwork.is_integral(other):
    return torch.div_(self, other, rounding_mode="trunc")
  return torch.div_(self, other)
def float_full(size, fill_value, dtype=None, layout=None, device=None, pin_memory=None):
  value = float(fill_value) if dtype is None and isinstance(fill_value, int) else fill_value
  return torch.full(size, value, dtype=dtype, layout=layout, device=device)
def linspace(start, end, steps=None, dtype=None, layout=None, device=None, pin_memory=None):
  count = 100 if steps is None else steps
  return torch.linspace(start, end, count, dtype=dtype, layout=layout, device=device)
def logspace(start, end, steps=None, base=10., dtype=None, layout=None, device=None,
    pin_memory=None):
  count = 100 if steps is None else steps
  return torch.logspace(start, end, count, base, dtype=dtype, layout=layout, device=device)
def pow(self, exponent):
  if isinstance(self, int) and not isinstance(exponent, Tensor):
    return torch.pow(float(self), exponent)
  return torch.pow(self, exponent)
def stft(self, n_fft, hop_length=None, win_length=None, window=None, normalized=False,
    onesided=None, return_complex=None, align_to_window=None):
  result = torch.stft(self, n_fft, hop_length, win_length, window, normalized, onesided, True,
    align_to_window)
  if torch.is_complex(self) if return_complex is None else return_complex:
    return result
  return torch.view_as_real(result)
def wait(self):
  return self
def list_with_default(sizes, defaults):
  return sizes
def has_torch_function(*args):
  return False
def get_tracing_state():
  return False
def unwrap_optional(value):
  if value is None:
    ops.prim.RaiseException("Unwrapping null optional")
  return value
def unchecked_unwrap_optional(value):
  return value
def linear_prepack(weight, bias=None):
  packed = __torch__.torch.classes.quantized.LinearPackedParamsBase.__new__()
  packed.__setstate__((weight, bias))
  return packed
def linear_prepack_fp16(weight, bias=None):
  return lampwork.linear_prepack(weight, bias)
def linear_unpack(packed):
  return (packed.weight, packed.bias)
def linear_unpack_fp16(packed):
  return (packed.weight, packed.bias)
def linear_dynamic(x, packed, reduce_range=False):
  integers, row_scales = packed.weight
  levels = 127. if reduce_range else 255.
  low = torch.clamp(torch.min(x), None, 0.)
  high = torch.clamp(torch.max(x), 0., None)
  scale = torch.div(torch.sub(high, low), levels)
  scale = torch.masked_fill(scale, torch.eq(scale, 0.), 0.1)
  zero = torch.round(torch.clamp(torch.div(torch.neg(low), scale), 0., levels))
  shifted = torch.round(torch.add(torch.mul(x, torch.reciprocal(scale)), zero))
  steps = torch.sub(torch.clamp(shifted, 0., 255.), zero)
  result = torch.mul(torch.linear(steps, integers), torch.mul(row_scales, scale))
  return result if packed.bias is None else torch.add(result, packed.bias)
def linear_relu_dynamic(x, packed, reduce_range=False):
  return torch.relu(lampwork.linear_dynamic(x, packed, reduce_range))
def linear_dynamic_fp16(x, packed):
  return torch.linear(x, torch.to(torch.to(packed.weight, 5), 6), packed.bias)
def project(x, packed, cell):
  if cell.is_half:
    return lampwork.linear_dynamic_fp16(x, packed)
  return lampwork.linear_dynamic(x, packed, cell.reduce_range)
def lstm_direction(input, h, c, cell, backward):
  from_input = lampwork.project(input, cell.input_weights, cell)
  steps = torch.size(input, 0)
  outputs = []
  for step in range(steps):
    t = torch.sub(torch.sub(steps, 1), step) if backward else step
    from_hidden = lampwork.project(h, cell.hidden_weights, cell)
    gates = torch.add(from_hidden, torch.select(from_input, 0, t))
    i, f, g, o = torch.chunk(gates, 4, 1)
    c = torch.add(torch.mul(torch.sigmoid(f), c), torch.mul(torch.sigmoid(i), torch.tanh(g)))
    h = torch.mul(torch.sigmoid(o), torch.tanh(c))
    torch.append(outputs, h)
  output = torch.stack(outputs)
  return (torch.flip(output, [0]) if backward else output, h, c)
def quantized_lstm(input, hx, params, has_biases, num_layers, dropout, train, bidirectional,
    batch_first, dtype=None, use_dynamic=False):
  x = torch.transpose(input, 0, 1) if batch_first else input
  hs, cs = [], []
  for layer in range(num_layers):
    if layer:
      x = torch.dropout(x, dropout, train)
    outputs = []
    for backward in range(2 if bidirectional else 1):
      index = torch.len(hs)
      h, c = torch.select(hx[0], 0, index), torch.select(hx[1], 0, index)
      output, h, c = lampwork.lstm_direction(x, h, c, params[index], backward)
      torch.append(outputs, output)
      torch.append(hs, h)
      torch.append(cs, c)
    x = torch.cat(outputs, 2)
  return (torch.transpose(x, 0, 1) if batch_first else x, torch.stack(hs), torch.stack(cs))
"""

_QUANTIZED_CLASSES = """
class LinearPackedParamsBase:
  def __setstate__(self, state):
    self.weight, self.bias = state
"""

_RECURRENT_CLASSES = """
class CellParamsBase:
  def __setstate__(self, state):
    kind, tensors, doubles, longs, packed = state
    if kind not in ("quantized_dynamic", "quantized_fp16"):
      ops.prim.RaiseException("only dynamic quantization can be read", "builtins.ValueError")
    self.is_half = torch.eq(kind, "quantized_fp16")
    self.reduce_range = bool(torch.len(longs)) and bool(longs[0])
    self.input_weights, self.hidden_weights = packed
"""

MODULES = {
    MODULE: _FUNCTIONS,
    "__torch__.torch.classes.quantized": _QUANTIZED_CLASSES,
    "__torch__.torch.classes.rnn": _RECURRENT_CLASSES,
}
