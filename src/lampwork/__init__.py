"""Compile PyTorch functions, modules and TorchScript archives to native code."""
