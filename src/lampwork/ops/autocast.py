"""Which dtype `torch.autocast` on the CPU gives the operands of each operator.

torch lists most of these. The others are composed of listed ones there, and are whole here.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir.containers import parts
from lampwork.ir.dtypes import DType
from lampwork.ops.symbolic.emission import require
from lampwork.ops.symbolic.tensor import Tensor

# It takes autocast's dtype and the operator's arguments, and gives None to leave them alone.
Policy = Callable[..., DType | None]

_LOWERED = """
addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
linalg_matmul linalg_multi_dot linalg_vecdot linear lstm matmul mm prelu rnn_relu rnn_relu_cell
rnn_tanh rnn_tanh_cell scaled_dot_product_attention
"""
_IN_FLOAT32 = """
_lu_with_info adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d binary_cross_entropy
binary_cross_entropy_with_logits cdist cholesky cholesky_inverse cholesky_solve
cosine_embedding_loss cross_entropy_loss ctc_loss fake_quantize_per_tensor_affine fft_fft fft_fft2
fft_fftn fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_irfft fft_irfft2 fft_irfftn fft_rfft
fft_rfft2 fft_rfftn fractional_max_pool2d fractional_max_pool3d geqrf grid_sampler grid_sampler_2d
grid_sampler_3d hinge_embedding_loss huber_loss inverse kl_div l1_loss linalg_cholesky
linalg_cholesky_ex linalg_cond linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh
linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq linalg_matrix_rank linalg_qr
linalg_solve linalg_svd linalg_svdvals linalg_tensorinv linalg_tensorsolve lu_solve
margin_ranking_loss max_pool3d max_unpool2d max_unpool3d mse_loss multi_margin_loss
multilabel_margin_loss nanquantile nll_loss nll_loss2d nll_loss_nd orgqr ormqr pinverse
poisson_nll_loss polar prod qr quantile reflection_pad1d reflection_pad2d replication_pad1d
replication_pad2d replication_pad3d smooth_l1_loss soft_margin_loss stft svd trace triangular_solve
triplet_margin_loss view_as_complex
"""
_PROMOTED = """
cat column_stack concat concatenate dstack hstack index_copy row_stack stack vstack
"""
# In torch only some of their steps are lowered, and which ones depends on the values or the sizes.
_PARTLY_LOWERED = "corrcoef cov linalg_matrix_power linalg_pinv matrix_power"


def is_eligible(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype.is_floating and value.dtype.itemsize < 8


def _promoted(lower: DType, *args: object) -> DType:
    for x in filter(is_eligible, parts(args)):
        if x.dtype is DType.FLOAT32:
            return x.dtype
        if x.dtype is not lower:
            raise NotNative(f"autocast to {lower} refuses a tensor of {x.dtype}")
    return lower


def _partly_lowered(lower: DType, *args: object) -> None:
    require(not any(map(is_eligible, args)), "autocast lowers only some of its steps")


def _of_state(lower: DType, x: Tensor, state: Any, *_: object) -> DType | None:
    """The products are lowered, and are then added to the state, which promotes them again."""
    last = state[-1] if isinstance(state, list) else state
    return _promoted(lower, last) if is_eligible(last) else None


def _of_padding(lower: DType, x: Tensor, pad: list[int], mode: str, *_: object) -> DType | None:
    is_listed = mode == "replicate" or (mode == "reflect" and len(pad) < 6)
    return DType.FLOAT32 if is_listed else None


def _of_tensordot(lower: DType, a: Tensor, b: Tensor, dims: list[int], _: object) -> DType | None:
    """A single number comes from `dot`, and anything else from `mm`."""
    return None if a.rank == b.rank == len(dims) else lower


def _of_inner(lower: DType, a: Tensor, b: Tensor) -> DType | None:
    return _of_tensordot(lower, a, b, [-1], [-1]) if a.rank and b.rank else None


def _of_einsum(lower: DType, equation: str, operands: list[Tensor], *_: object) -> DType | None:
    """Two operands go to `bmm` if they share a dim that is summed, and otherwise to `mul`."""
    require(isinstance(operands, list), "its operands are a list of unknown length")
    if len(operands) < 2 or all(x.dtype is lower or not is_eligible(x) for x in operands):
        return None
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(operands) > 2 or ("..." in inputs and arrow and "..." not in output):
        raise NotNative("which of its products autocast lowers depends on their order")
    uses: Counter[str] = Counter()
    for labels, x in zip(inputs.split(","), operands, strict=False):
        front, back = labels.partition("...")[::2]
        sizes = [*zip(front, x.shape, strict=False), *zip(back[::-1], x.shape[::-1], strict=False)]
        uses.update({label for label, size in sizes if size != 1})
    return lower if any(n > 1 and label not in output for label, n in uses.items()) else None


def _each(names: str, policy: Policy) -> dict[str, Policy]:
    return {f"aten::{name}": policy for name in names.split()}


POLICIES: dict[str, Policy] = {
    **_each(_LOWERED, lambda lower, *_: lower),
    **_each(_IN_FLOAT32, lambda *_: DType.FLOAT32),
    **_each(_PROMOTED, _promoted),
    **_each(_PARTLY_LOWERED, _partly_lowered),
    **_each("gru gru_cell lstm_cell", _of_state),
    "aten::pad": _of_padding,
    "aten::tensordot": _of_tensordot,
    "aten::inner": _of_inner,
    "aten::einsum": _of_einsum,
}
