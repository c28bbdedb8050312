"""Reads a TorchScript archive as data: its container, its pickles and its code."""
