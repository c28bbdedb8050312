"""Operators whose meaning in an archive is not today's, restated in the archive's own language."""

from __future__ import annotations

import math

from lampwork.ir.kinds import Kind

MODULE = "lampwork"
_RARE_DEVICES = ("ipu", "maia", "mtia", "ort", "vulkan", "xla")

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
            "aten::stft", "aten::wait", "aten::list_with_default", "aten::has_torch_function",
            "aten::_get_tracing_state", "aten::is_scripting", "aten::_unwrap_optional",
            Kind.UNWRAP_OPTIONAL, "aten::popitem", "aten::sort", "aten::sorted", "prim::rangelist",
            "aten::__round_to_zero_floordiv", "aten::_list_to_tensor", "prim::nbytes", "prim::name",
            "prim::awaitable_wait", "prim::awaitable_nowait", "aten::is_autocast_enabled",
            "aten::is_autocast_cpu_enabled", "aten::get_autocast_dtype",
            "profiler::_record_function_enter", "profiler::_record_function_enter_new",
            "profiler::_record_function_exit", "profiler::_call_end_callbacks_on_jit_fut",
            *(f"prim::is_{device}" for device in _RARE_DEVICES),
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
def is_scripting():
  return True
def popitem(self):
  if not torch.len(self):
    ops.prim.RaiseException("popitem(): dictionary is empty", "builtins.KeyError")
  key = torch.keys(self)[0]
  return (key, torch.pop(self, key))
def holds_objects(items):
  if isinstance(items, Tensor) or not torch.len(items):
    return False
  return not isinstance(items[0], (int, bool, float, str, tuple, Tensor))
def sorted(input):
  if not lampwork.holds_objects(input):
    return torch.sorted(input)
  result = []
  for item in input:
    low, high = 0, torch.len(result)
    while torch.lt(low, high):
      middle = torch.floordiv(torch.add(low, high), 2)
      if item.__lt__(result[middle]):
        high = middle
      else:
        low = torch.add(middle, 1)
    torch.insert(result, low, item)
  return result
def sort(self, dim_or_reverse=None, reverse=False):
  if isinstance(self, Tensor):
    return torch.sort(self, -1 if dim_or_reverse is None else dim_or_reverse)
  is_reversed = reverse if dim_or_reverse is None else dim_or_reverse
  if not lampwork.holds_objects(self):
    return torch.sort(self, is_reversed)
  items = lampwork.sorted(self)
  torch.clear(self)
  torch.extend(self, items)
  if is_reversed:
    torch.reverse(self)
  return None
def child_name(container, key):
  if isinstance(key, str):
    return key
  for position in range(container.__len__()):
    if torch.eq(position, key):
      return str(position)
  ops.prim.RaiseException("a module's index is out of range", "builtins.IndexError")
def rangelist(n):
  return torch.list(ops.py.range(n))
def round_to_zero_floordiv(a, b):
  quotient = torch.floordiv(ops.prim.abs(a), ops.prim.abs(b))
  return quotient if torch.eq(torch.lt(a, 0), torch.lt(b, 0)) else torch.neg(quotient)
def list_to_tensor(self):
  return torch.tensor(self, dtype=3)
def nbytes(a):
  return torch.mul(torch.numel(a), torch.element_size(a))
def name(a):
  return None
def awaitable_wait(self):
  return self
def awaitable_nowait(self):
  return self
def is_autocast_enabled():
  return ops.py.is_autocast_enabled("cuda")
def is_autocast_cpu_enabled():
  return ops.py.is_autocast_enabled("cpu")
def get_autocast_dtype(device_type):
  return ops.py.autocast_dtype(device_type)
def legacy_tensor(args, dtype, is_shape, device=None):
  wanted = ops.prim.dtype(torch.zeros([0])) if dtype is None else dtype
  if torch.ne(torch.len(args), 1) or isinstance(args[0], int):
    return torch.zeros(args if torch.len(args) else [0], dtype=wanted)
  if isinstance(args[0], Tensor):
    if torch.ne(ops.prim.dtype(args[0]), wanted):
      ops.prim.RaiseException("a tensor of another dtype was expected", "builtins.TypeError")
    return torch.alias(args[0])
  return torch.zeros(args[0], dtype=wanted) if is_shape else torch.tensor(args[0], dtype=wanted)
class record_function:
  def __enter__(self):
    return self
  def __exit__(self, exc_type, exc_value, traceback):
    return None
def new_record_function(name, args=None):
  return lampwork.record_function.__new__()
def record_function_enter(name, args=None):
  return name
def record_function_enter_new(name, args=None):
  return name
def record_function_exit(record):
  return None
def call_end_callbacks_on_jit_fut(record, future):
  return future
""" + "".join(
    f"def is_{device}(a):\n  return torch.eq(ops.prim.type(ops.prim.device(a)), {device!r})\n"
    for device in _RARE_DEVICES
)

# An archive's copy of this class does nothing: TorchScript's optimiser looks for it by name.
_AUTOCAST = """
class autocast:
  def __init__(self, device_type, dtype=None, enabled=True, cache_enabled=None):
    self.device, self.fast_dtype, self._enabled = device_type, dtype, enabled
  def __enter__(self):
    ops.py.enter_autocast(self.device, self.fast_dtype, self._enabled)
    return self
  def __exit__(self, exc_type, exc_val, exc_tb):
    ops.py.exit_autocast(None)
    return None
"""


def _autocast_on(device: str) -> str:
    """The classes for one device take their arguments in another order."""
    general = "device_type, dtype=None, enabled=True, cache_enabled=None):"
    particular = f"enabled=True, dtype=None, cache_enabled=None):\n    device_type = {device!r}"
    return _AUTOCAST.replace(general, particular)


MODULES = {
    MODULE: _FUNCTIONS,
    "__torch__.torch.amp.autocast_mode": _AUTOCAST,
    "__torch__.torch.cpu.amp.autocast_mode": _autocast_on("cpu"),
    "__torch__.torch.cuda.amp.autocast_mode": _autocast_on("cuda"),
}
