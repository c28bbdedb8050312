"""Operators on values other than tensors."""
