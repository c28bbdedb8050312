"""Compile PyTorch functions, modules and TorchScript archives to native code."""

from lampwork.runtime.threads import get_num_threads, set_num_threads

__all__ = ["get_num_threads", "set_num_threads"]

from lampwork.errors import CompileError as CompileError
from lampwork.loading import load as load
from lampwork.scripting import freeze as freeze
from lampwork.scripting import script as script
