"""List torch's operators that a model file may use: those that only compute on their arguments.

python tools/allowed_operators.py > src/lampwork/formats/operators.txt

The list is kept as a file, since it is needed without torch, and so that an operator which a new
torch brings is seen by a person before any file may use it. Run this on the newest torch.
"""

import re
import textwrap

import torch

# An argument of one of these types leads out of the tensors, to memory, a device's queue or C++.
FOREIGN_ARGUMENT = re.compile(r"\b(Storage|Stream|PyObject|RRef|Future|filename|__torch__)\b")

# These leave it to their caller to check shapes and indices, or are no computation.
TRUSTS_ITS_CALLER = re.compile(
    r"""backward | _jvp | _forward$ | overrideable     # Kernels behind a function that checks.
      | cudnn | miopen | mkldnn | ^mps_ | fbgemm | thnn | ^slow_conv | conv_depthwise
      | ^batch_norm_ | ^native_norm | rrelu_with_noise
      | quantized | qparams | ^fused_moving | quantize_per_(tensor|channel)(_dynamic)?$
      | sparse_resize | resize_as_sparse | sparse_to_sparse    # They change a checked structure.
      | ^set_?$ | ^set_data | shallow_copy | slice_inverse     # They swap or reach past a storage.
      | ^get_gradients | pin_memory | ldl_solve""",
    re.VERBOSE,
)

# A name with an underscore in front promises no checks, so each of these has been looked at.
CHECKED_PRIVATE = re.compile(
    r"""_(adaptive_avg_pool.d | add_relu | addmm_activation | aminmax | assert_\w+
      | autocast_to_\w+ | batch_norm_(impl_index|no_update|with_update) | cast_\w+ | cdist_forward
      | chunk_cat | conj\w* | convolution(_mode)? | dim_arange | euclidean_dist
      | fake_quantize_\w+_affine(_cachemask_tensor_qparams)? | foreach_\w+ | indices | int_mm
      | is_(all|any)_true | linalg_(check_errors|det|eigh|eigvals|slogdet|solve_ex|svd)
      | local_scalar_dense | log_softmax | logcumsumexp | lu_with_info | masked_softmax
      | native_batch_norm_legit\w* | native_multi_head_attention | neg_view
      | nested_tensor_from_(mask|mask_left_aligned|tensor_list) | nnz | pack_padded_sequence
      | pad_(circular|enum|packed_sequence) | pdist_forward | reshape_(copy|from_tensor)
      | safe_softmax | sample_dirichlet | scaled_dot_product_attention_math | shape_as_tensor
      | softmax | sparse_(addmm|log_softmax|mm|softmax|sparse_matmul|sum) | stack | standard_gamma
      | to_(copy|dense|sparse\w{0,4}) | transformer_encoder_layer_fwd | unique2? | unsafe_view
      | upsample_\w+\dd(_aa)?| validate_sparse_\w+ | values | version | weight_norm(_interface)?
      )_?""",
    re.VERBOSE,
)

# Operators that TorchScript's interpreter defines, and the dispatcher therefore does not know.
TORCHSCRIPTS = """
Generator __interpolate __upsample __upsample_bilinear __upsample_nearest _infer_size
_no_grad_embedding_renorm_ _no_grad_fill_ _no_grad_normal_ _no_grad_uniform_ _no_grad_zero_
_pack_sequence as_tensor backward broadcast_shapes cpu cuda device dim element_size get_device grad
initial_seed is_autocast_cpu_enabled is_autocast_enabled is_contiguous is_grad_enabled manual_seed
numel seed set_grad_enabled storage_offset tensor
"""
# Methods of Python's tensors, which graphs name as if they were operators.
PYTHONS = "ndimension nelement new_tensor tolist"
# Those that an older torch has, and the newest does not.
RETIRED = "cholesky qr"


def computes_only(name):
    if name.startswith("_") and not name.endswith("__"):
        return bool(CHECKED_PRIVATE.fullmatch(name))
    packet = getattr(torch.ops.aten, name)
    schemas = [str(getattr(packet, overload)._schema) for overload in packet.overloads()]
    is_foreign = any(FOREIGN_ARGUMENT.search(schema.partition("(")[2]) for schema in schemas)
    return not is_foreign and not TRUSTS_ITS_CALLER.search(name)


def allowed_names():
    overloads = (name for name in torch._C._dispatch_get_all_op_names() if name[:6] == "aten::")
    names = {overload[6:].partition(".")[0] for overload in overloads}
    allowed = {*filter(computes_only, names), *f"{TORCHSCRIPTS} {PYTHONS} {RETIRED}".split()}
    # An operator's name stands for its form in place too.
    return sorted(name for name in allowed if not (name[-1] == "_" and name[:-1] in allowed))


if __name__ == "__main__":
    print(textwrap.fill(" ".join(allowed_names()), 100))
