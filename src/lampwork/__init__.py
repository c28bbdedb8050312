"""Compile PyTorch functions, modules and TorchScript archives to native code."""

from lampwork.runtime.threads import get_num_threads, set_num_threads

__all__ = ["get_num_threads", "set_num_threads"]
