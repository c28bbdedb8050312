"""Makes the support library ready for torch's tensors, by the fast binding if that fits."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from lampwork.codegen.support.interface import ElementType, Import, Library
from lampwork.hosts.torch import modes
from lampwork.hosts.torch.binding import fast, public
from lampwork.hosts.torch.binding.interface import LINKS, Link
from lampwork.hosts.torch.loaded import HostTensor
from lampwork.hosts.torch.values import sharing_array, sharing_tensor
from lampwork.system.log import LOGGER


class Connection(NamedTuple):
    """The quickest tests of torch's modes, for guards to call."""

    any_mode_is_active: Callable[[], object]  # Autocast, tracing, a transform, or a user's mode.
    grad_is_enabled: Callable[[], bool]
    misfit: str | None = None  # Why the public binding has taken over, if it has.


def connect_torch(library: Library) -> Connection:
    library.provide({Import.CONVERT: _of_other_host})
    library.describe_dtypes(ElementType.TORCH, lambda dtype: getattr(torch, dtype.name.lower()))
    library.store(LINKS, Link.VIEW, public.view)
    misfit = "LAMPWORK_TORCH_BINDING asks for it"
    if not wants_public_binding():
        try:
            return Connection(*fast.connect(library))
        except Exception as error:  # A private name may have gone, or changed in any way.
            misfit = str(error)
    LOGGER.info("torch is called through its public API: %s", misfit)
    library.store(LINKS, Link.EMPTY, public.empty)
    library.store(LINKS, Link.DATA_POINTER, torch.Tensor.data_ptr)
    library.store(LINKS, Link.READ, public.read)
    return Connection(modes.active_mode, modes.is_grad_enabled, misfit)


def wants_public_binding() -> bool:
    return os.environ.get("LAMPWORK_TORCH_BINDING") == "public"


def _of_other_host(owner: HostTensor) -> HostTensor:
    return sharing_tensor(owner) if isinstance(owner, np.ndarray) else sharing_array(owner)
