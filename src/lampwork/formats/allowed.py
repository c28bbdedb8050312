"""The operators that a file may use.

`operators.txt` lists those of torch's that only compute on their arguments. It is written by
`tools/allowed_operators.py`, which holds the rule. Some are safe only behind one of `guards`.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from pathlib import Path

from lampwork.errors import LateCompileError
from lampwork.frontend.lowering.builder import Builder
from lampwork.hosts.torch.loaded import loaded_torch
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ops import custom
from lampwork.ops.builtins.table import builtin_named
from lampwork.ops.quantized import FORMS
from lampwork.ops.quantized_packing import PACKERS


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TORCHS_NAMESPACES = _names("""
aten c10d coor cuda debug_mode_ops debugprims export fsdp grad higher_order inductor inductor_prims
mkl mkldnn mkldnn_prepacked onednn onnx prepacked prim prims profiler py quantization quantized
rngprims sparse static_runtime symm_mem torchscript xnnpack
""")

_PRIM = _names("""
NumToTensor RaiseException data device dtype grad is_cpu is_cuda is_meta is_mkldnn is_mps is_nested
is_quantized is_sparse is_sparse_csr is_xpu itemsize layout requires_grad shape
""")


@cache
def _aten() -> frozenset[str]:
    return _names(Path(__file__).with_name("operators.txt").read_text())


def is_allowed(kind: str) -> bool:
    namespace, _, name = kind.partition("::")
    if namespace in ("aten", "prim", "torchscript") and builtin_named(kind):
        return True
    if kind in FORMS or kind in PACKERS:
        return True
    if namespace == "aten":
        return name in _aten() or name.removesuffix("_") in _aten() or name == "_unsafe_index"
    if namespace == "prim":
        return name in _PRIM
    if custom.is_defined(kind):
        return True
    if namespace in _TORCHS_NAMESPACES or namespace.startswith("_") or not loaded_torch():
        return False
    from lampwork.hosts.torch.schemas import operator_exists

    # An operator in a namespace that is not torch's was put there by the caller.
    return operator_exists(kind)


def refuse_if_reached(builder: Builder, kind: str) -> Value:
    """Stands for an operator that may not run. Most are in branches that are never taken."""
    message = f"the operator `{kind}` is unknown, or not allowed in a file"
    builder.node(Kind.RAISE, builder.constant(message), builder.constant(LateCompileError))
    return builder.uninitialized()


def takes_a_function_or_file(kind: str, keywords: Collection[str]) -> bool:
    if kind == Kind.CALL_METHOD:  # It reaches only the file's own functions, which are checked.
        return False
    return "file" in keywords or ("key" in keywords and builtin_named(kind) is not None)
