"""All that lampwork knows about NumPy's objects and its binary interface."""
