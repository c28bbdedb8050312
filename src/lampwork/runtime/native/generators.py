"""The seed of a program's random numbers. They come from torch's generator if torch is loaded."""

from __future__ import annotations

import ctypes
import operator

from lampwork.hosts.torch.loaded import after_loading_torch, loaded_torch
from lampwork.runtime.native.support import support_library


def manual_seed(seed: int) -> None:
    """Seed the random numbers that programs draw.

    They are those that PyTorch gives on the CPU after `torch.manual_seed(seed)`. If torch has been
    imported, this seeds its CPU generator, which programs then draw from.
    """
    if not -(1 << 63) <= (seed := operator.index(seed)) < 1 << 64:
        raise ValueError(f"a seed must fit in 64 bits, but this one has {seed.bit_length()}")
    if torch := loaded_torch():
        torch.default_generator.manual_seed(seed)
        return
    library = support_library()
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint64)
    prototype(library.address("seed_generator"))(library.address("own_generator"), seed)
    after_loading_torch.add(_hand_over)


def _hand_over() -> None:
    """A fallback has had torch imported, which must not lose the seed."""
    from lampwork.hosts.torch.binding.generators import take_over

    library = support_library()
    prototype = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    take_over(prototype(library.address("seeded_generator"))(library.address("own_generator")))
