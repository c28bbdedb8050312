"""Changes the binding through which this process calls torch."""

import os
import sys
from contextlib import contextmanager
from unittest import mock

import pytest

from lampwork.hosts.torch.binding.connection import connect_torch
from lampwork.runtime.native.support import support_library


@contextmanager
def reconnected(binding):
    if binding == "fast" and sys.platform == "win32":
        pytest.skip("Windows has only the public binding")
    library = support_library()
    library.torch()
    try:
        with mock.patch.dict(os.environ, LAMPWORK_TORCH_BINDING=binding):
            connection = connect_torch(library)
        with mock.patch.object(library, "_torch", connection):
            yield connection
    finally:
        connect_torch(library)
