"""Joins compiled code to torch's autograd."""
