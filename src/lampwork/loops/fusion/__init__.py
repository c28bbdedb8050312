"""Turns definitions and updates into kernels, computing temporaries where they are read."""
