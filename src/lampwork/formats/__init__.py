"""Reads and writes model files. What is here at the top serves every format."""
