"""The driver, which takes a graph through every stage to a callable variant."""
