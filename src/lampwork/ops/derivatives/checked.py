"""Which operators may be differentiated natively, and which operands their results vary with.

A definition that gives eager's values can still have another derivative at a tie or an edge. So an
operator is listed only once `tools/conformance.py --gradients` finds that it does not.
"""

from __future__ import annotations

from collections.abc import Set


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


_CHECKED = _aten("""
__getitem__ _adaptive_avg_pool1d _adaptive_avg_pool2d _adaptive_avg_pool3d _batch_norm_with_update
_cdist_forward _convolution _log_softmax _native_batch_norm_legit
_native_batch_norm_legit_no_training _pdist_forward _safe_softmax _set_item _softmax
_softmax_backward_data _to_copy _unsafe_index _unsafe_view _weight_norm abs absolute acos acosh
adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
adaptive_max_pool3d add addbmm addcdiv addcmul addmm addmv addr adjoint alias alias_copy amax amin
aminmax angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh atan atan2 atanh
atleast_1d atleast_2d atleast_3d avg_pool1d avg_pool2d avg_pool3d baddbmm batch_norm bilinear
binary_cross_entropy binary_cross_entropy_with_logits block_diag bmm broadcast_tensors broadcast_to
cartesian_prod cat cdist ceil celu channel_shuffle chunk clamp clamp_max clamp_min clip clone
column_stack combinations concat concatenate constant_pad_nd contiguous conv1d conv2d conv3d
conv_transpose1d conv_transpose2d conv_transpose3d convolution copy copysign corrcoef cos cosh
cosine_similarity cov cross cross_entropy_loss cummax cummin cumsum deg2rad diag diag_embed diagflat
diagonal diagonal_copy diagonal_scatter diff dist div divide dot dsplit dstack einsum elu embedding
erf erfc exp exp2 expand expand_as expand_copy expm1 fft_fftshift fft_ifftshift fill fix flatten
flip fliplr flipud float_power floor fmax fmin fmod frac frobenius_norm gather gelu ger glu
group_norm gru_cell hardshrink hardsigmoid hardswish
hardtanh hsplit hstack huber_loss hypot im2col index index_add index_copy index_fill index_put
index_reduce index_select inner instance_norm kl_div kron kthvalue l1_loss layer_norm ldexp
leaky_relu lerp lift_fresh_copy linalg_cross linalg_diagonal linalg_matmul linalg_matrix_norm
linalg_matrix_power linalg_multi_dot linalg_norm linalg_vecdot linalg_vector_norm linear log log10
log1p log2 log_sigmoid log_softmax logaddexp logaddexp2 logsumexp lstm_cell mH mT
margin_ranking_loss masked_fill masked_scatter masked_select matmul matrix_H matrix_power max
max_pool1d_with_indices max_pool2d_with_indices
max_pool3d_with_indices max_unpool2d max_unpool3d maximum mean meshgrid min minimum mish mm moveaxis
movedim mse_loss msort mul multi_margin_loss multiply mv nan_to_num nanmean nansum
narrow narrow_copy native_batch_norm native_dropout_backward native_layer_norm neg negative nll_loss
nll_loss_nd norm numpy_T outer pad pairwise_distance pdist permute permute_copy pixel_shuffle
pixel_unshuffle poisson_nll_loss pow prelu prod put rad2deg ravel reciprocal
reflection_pad1d reflection_pad2d reflection_pad3d relu relu6 remainder renorm repeat
repeat_interleave replication_pad1d replication_pad2d replication_pad3d reshape reshape_as rms_norm
rnn_relu_cell rnn_tanh_cell roll rot90 round row_stack rrelu rsqrt rsub scaled_dot_product_attention
scatter scatter_add scatter_reduce select select_copy select_scatter selu sgn sigmoid sign silu sin
sinc sinh slice slice_copy slice_scatter smooth_l1_loss soft_margin_loss softmax softplus softshrink
sort special_erf special_erfc special_exp2 special_expit special_expm1 special_log1p
special_log_softmax special_logsumexp special_ndtr special_sinc special_softmax split
split_with_sizes split_with_sizes_copy sqrt square squeeze squeeze_copy stack std std_mean sub
subtract sum sum_to_size swapaxes swapdims t t_copy take take_along_dim tan tanh tensor_split
tensordot threshold tile to topk trace transpose transpose_copy trapezoid trapz tril
triplet_margin_loss triu true_divide trunc type_as unbind unbind_copy unflatten unfold unfold_copy
unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze unsqueeze_copy upsample_bicubic2d
upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
upsample_trilinear3d var var_mean vdot view view_as view_copy vsplit vstack where zero
cumprod logit special_logit xlogy special_xlogy special_xlog1py special_entr cosine_embedding_loss
hinge_embedding_loss col2im cumulative_trapezoid _pad_circular _upsample_nearest_exact1d
_upsample_nearest_exact2d _upsample_nearest_exact3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
split_copy
""")
# Eager refuses to differentiate by these, and by the weights of a loss.
_STATISTICS = {"running_mean", "running_var", "pos_weight"}
_LOSSES = ("loss", "loss_nd", "cross_entropy", "with_logits")
_FIXED_TARGET = _aten(
    "soft_margin_loss cosine_embedding_loss hinge_embedding_loss poisson_nll_loss"
)
# The other results of these are statistics, which have no gradient.
_NORMALISERS = _aten("""
native_layer_norm native_batch_norm _native_batch_norm_legit batch_norm
_native_batch_norm_legit_no_training _batch_norm_with_update instance_norm
""")
# These read only the sizes or the dtype of every operand, or of all but the first.
_CONSTANT = _aten("""
detach detach_copy zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full
new_tensor tensor
""") | {"prim::data"}
_SHAPED_BY_OTHER = _aten("to type_as reshape_as view_as expand_as")
# Eager's derivative reads the result, and so raises if that has been changed in place.
_SAVE_RESULT = _aten("""
exp exp2 expm1 sigmoid tanh tan sqrt rsqrt reciprocal relu softmax _softmax log_softmax
_log_softmax logsumexp norm linalg_norm linalg_vector_norm std amax amin hypot
""")
_NOT_IN_PLACE = _aten("acosh asinh atanh arccosh arcsinh arctanh")
_ONCE = _aten("prelu binary_cross_entropy")


def works_in_place(name: str) -> bool:
    return name not in _NOT_IN_PLACE


def is_checked(name: str, parameters: Set[str]) -> bool:
    """Whether it can be differentiated by these parameters. A derivative always can be again."""
    if parameters & _STATISTICS or ("weight" in parameters and name.endswith(_LOSSES)):
        return False
    if "target" in parameters and name in _FIXED_TARGET:
        return False
    return (
        name in _CHECKED
        or name.removesuffix("_") in _CHECKED
        or (name.startswith("pullback") and name.removeprefix("pullback of ") not in _ONCE)
    )


def depends_on(name: str, result: int, operand: int) -> bool:
    if name in _NORMALISERS:
        return result == 0
    return name not in _CONSTANT and (operand == 0 or name not in _SHAPED_BY_OTHER)


def saves_result(name: str) -> bool:
    return name in _SAVE_RESULT
