"""Which custom operators have a definition. A warm start reads this, so it imports nothing."""

from __future__ import annotations

from collections.abc import Callable

# The module that defines each operator of another library's. It is imported when that is first met.
SHIPPED = {
    "torchaudio::_lfilter_core_loop": "lampwork.extensions.lfilter",
    "torchvision::deform_conv2d": "lampwork.extensions.deform_conv",
    "torchvision::nms": "lampwork.extensions.nms",
    "torchvision::roi_align": "lampwork.extensions.roi_align",
}

# Each operator that the user has defined, with its definition and then any pullback.
USER_DEFINED: dict[str, tuple[Callable[..., object], ...]] = {}


def is_custom(kind: str) -> bool:
    """Whether `lampwork.extend` may define it. The rest are the namespaces of ordinary graphs."""
    return not kind.startswith(("aten::", "prim::", "py::", "torchscript::", "grad::"))


def is_defined(kind: str) -> bool:
    return kind in SHIPPED or kind in USER_DEFINED
