"""The private functions and modules of torch that the front end recognises or stands in for."""

from __future__ import annotations

from types import FunctionType

import torch
from torch.nn.utils import rnn

# The parts of torch that are tensor programs. The rest configures things, and runs in Python.
TENSOR_PROGRAMS = (
    "torch.nn.",
    "torch.ao.nn.",
    "torch.ao.quantization.stubs",
    "torch.functional",
    "torch.distributions.",
    "torch.masked._ops",
    "torch.signal.",
    "torch._linalg_utils",
    "torch._lowrank",
    "torch._tensor",
    "torch._jit_internal",
    "torch.backends.mha",
)

TensorBase = torch._C.TensorBase
tracing_state = torch._C._get_tracing_state
check = torch._check
assert_true = torch._assert
is_all_true = torch._is_all_true
infer_size = torch._C._infer_size
unwrap_optional = torch.jit._unwrap_optional
einsum = torch._VF.einsum
fused_attention = torch._native_multi_head_attention
fused_encoder_layer = torch._transformer_encoder_layer_fwd
packed_sequence_fields = rnn._packed_sequence_init_args
with_neutral_elements = torch.masked._ops._combine_input_and_mask
neutral_element = torch.masked._ops._reduction_identity
broadcast_mask = torch.masked._ops._input_mask
where_masked = torch.masked._ops._where


SETTINGS = (torch._C._are_functorch_transforms_active, torch._C._is_torch_function_enabled)


def without_script_if_tracing(callee: object) -> object:
    """That decorator changes nothing unless TorchScript is tracing."""
    is_wrapper = isinstance(callee, FunctionType) and "__script_if_tracing_wrapper" in vars(callee)
    return vars(callee)["__original_fn"] if is_wrapper else callee


def only_calls_module(cls: type, member: object) -> bool:
    """Whether it is the `__call__` of an FX module, which adds only a note to errors."""
    is_wrapper = getattr(member, "__qualname__", "").endswith("recompile.<locals>.call_wrapped")
    wrapped = getattr(cls, "_wrapped_call", None) if is_wrapper else None
    return wrapped is not None and wrapped.cls_call is None
