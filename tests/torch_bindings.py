"""Changes the binding through which this process calls torch."""

import os
from contextlib import contextmanager
from unittest import mock

from lampwork.hosts.torch.binding.connection import connect_torch
from lampwork.runtime.native.support import support_library


@contextmanager
def reconnected(binding):
    library = support_library()
    library.torch()
    try:
        with mock.patch.dict(os.environ, LAMPWORK_TORCH_BINDING=binding):
            connection = connect_torch(library)
        with mock.patch.object(library, "_torch", connection):
            yield connection
    finally:
        connect_torch(library)
