"""Dynamically quantized layers, restated in the archive's own language as arithmetic on floats."""

OPERATORS = (
    "quantized::linear_prepack", "quantized::linear_prepack_fp16", "quantized::linear_unpack",
    "quantized::linear_unpack_fp16", "quantized::linear_dynamic", "quantized::linear_dynamic_fp16",
    "quantized::linear_relu_dynamic", "aten::quantized_lstm", "aten::quantized_gru",
    "quantized::quantized_lstm_cell_dynamic", "quantized::quantized_gru_cell_dynamic",
    "quantized::quantized_rnn_tanh_cell_dynamic", "quantized::quantized_rnn_relu_cell_dynamic",
)  # fmt: skip

FUNCTIONS = """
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
def step(kind, from_input, from_hidden, h, c):
  if torch.eq(kind, "gru"):
    input_r, input_z, input_n = torch.chunk(from_input, 3, 1)
    hidden_r, hidden_z, hidden_n = torch.chunk(from_hidden, 3, 1)
    r, z = torch.sigmoid(torch.add(hidden_r, input_r)), torch.sigmoid(torch.add(hidden_z, input_z))
    n = torch.tanh(torch.add(input_n, torch.mul(hidden_n, r)))
    return (torch.add(torch.mul(torch.sub(h, n), z), n), c)
  i, f, g, o = torch.chunk(torch.add(from_hidden, from_input), 4, 1)
  c = torch.add(torch.mul(torch.sigmoid(f), c), torch.mul(torch.sigmoid(i), torch.tanh(g)))
  return (torch.mul(torch.sigmoid(o), torch.tanh(c)), c)
def direction(kind, input, h, c, cell, backward):
  from_input = lampwork.project(input, cell.input_weights, cell)
  steps = torch.size(input, 0)
  outputs = []
  for step in range(steps):
    t = torch.sub(torch.sub(steps, 1), step) if backward else step
    from_hidden = lampwork.project(h, cell.hidden_weights, cell)
    h, c = lampwork.step(kind, torch.select(from_input, 0, t), from_hidden, h, c)
    torch.append(outputs, h)
  output = torch.stack(outputs)
  return (torch.flip(output, [0]) if backward else output, h, c)
def recurrent(kind, input, hx, params, num_layers, dropout, train, bidirectional, batch_first):
  x = torch.transpose(input, 0, 1) if batch_first else input
  hs, cs = [], []
  for layer in range(num_layers):
    if layer:
      x = torch.dropout(x, dropout, train)
    outputs = []
    for backward in range(2 if bidirectional else 1):
      index = torch.len(hs)
      h, c = torch.select(hx[0], 0, index), torch.select(hx[1], 0, index)
      output, h, c = lampwork.direction(kind, x, h, c, params[index], backward)
      torch.append(outputs, output)
      torch.append(hs, h)
      torch.append(cs, c)
    x = torch.cat(outputs, 2)
  return (torch.transpose(x, 0, 1) if batch_first else x, torch.stack(hs), torch.stack(cs))
def quantized_lstm(input, hx, params, has_biases, num_layers, dropout, train, bidirectional,
    batch_first, dtype=None, use_dynamic=False):
  return lampwork.recurrent("lstm", input, hx, params, num_layers, dropout, train, bidirectional,
    batch_first)
def quantized_gru(input, hx, params, has_biases, num_layers, dropout, train, bidirectional,
    batch_first):
  output, h, _ = lampwork.recurrent("gru", input, (hx, hx), params, num_layers, dropout, train,
    bidirectional, batch_first)
  return (output, h)
def cell_projection(x, packed):
  if isinstance(packed.weight, Tensor):
    return lampwork.linear_dynamic_fp16(x, packed)
  return lampwork.linear_dynamic(x, packed, True)
def quantized_lstm_cell_dynamic(input, hx, w_ih, w_hh, bias_ih, bias_hh):
  return lampwork.step("lstm", lampwork.cell_projection(input, w_ih),
    lampwork.cell_projection(hx[0], w_hh), hx[0], hx[1])
def quantized_gru_cell_dynamic(input, hx, w_ih, w_hh, b_ih, b_hh):
  return lampwork.step("gru", lampwork.cell_projection(input, w_ih),
    lampwork.cell_projection(hx, w_hh), hx, hx)[0]
def quantized_rnn_tanh_cell_dynamic(input, hx, w_ih, w_hh, b_ih, b_hh):
  return torch.tanh(torch.add(lampwork.cell_projection(hx, w_hh),
    lampwork.cell_projection(input, w_ih)))
def quantized_rnn_relu_cell_dynamic(input, hx, w_ih, w_hh, b_ih, b_hh):
  return torch.relu(torch.add(lampwork.cell_projection(hx, w_hh),
    lampwork.cell_projection(input, w_ih)))
"""

PACKED_WEIGHTS = """
class LinearPackedParamsBase:
  def __setstate__(self, state):
    self.weight, self.bias = state
"""

PACKED_CELLS = """
class CellParamsBase:
  def __setstate__(self, state):
    kind, tensors, doubles, longs, packed = state
    if kind not in ("quantized_dynamic", "quantized_fp16"):
      ops.prim.RaiseException("only dynamic quantization can be read", "builtins.ValueError")
    self.is_half = torch.eq(kind, "quantized_fp16")
    self.reduce_range = bool(torch.len(longs)) and bool(longs[0])
    self.input_weights, self.hidden_weights = packed
"""
