"""The symbolic tensors and numbers that operators compute with, and the operator table."""
