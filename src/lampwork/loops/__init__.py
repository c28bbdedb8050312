"""Fusion, loop order, tiling and the memory plan."""
