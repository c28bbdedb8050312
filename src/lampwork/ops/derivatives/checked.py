"""Which operators may be differentiated natively, and which operands their results vary with.

A definition that gives eager's values can still have another derivative at a tie or an edge. So an
operator is listed only once `tools/conformance.py --gradients` finds that it does not.
"""

from __future__ import annotations

from collections.abc import Set


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


_CHECKED = _aten("""
ALL
""")
# Eager refuses to differentiate by these, and by the weights of a loss.
_STATISTICS = {"running_mean", "running_var", "pos_weight"}
_LOSSES = ("loss", "loss_nd", "cross_entropy", "with_logits")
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


def is_checked(name: str, parameters: Set[str]) -> bool:
    """Whether it can be differentiated by these parameters. A derivative always can be again."""
    if parameters & _STATISTICS or ("weight" in parameters and name.endswith(_LOSSES)):
        return False
    if name == "aten::soft_margin_loss" and "target" in parameters:
        return False
    return (
        name.removesuffix("_") in _CHECKED
        or name in _CHECKED
        or name.startswith("pullback")
        or "aten::ALL" in _CHECKED
    )


def depends_on(name: str, result: int, operand: int) -> bool:
    if name in _NORMALISERS:
        return result == 0
    return name not in _CONSTANT and (operand == 0 or name not in _SHAPED_BY_OTHER)


def saves_result(name: str) -> bool:
    return name in _SAVE_RESULT
