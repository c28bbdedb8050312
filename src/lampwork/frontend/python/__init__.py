"""Python's own meaning of names, attributes and calls."""
