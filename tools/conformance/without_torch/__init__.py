"""Runs saved programs in another process, in which torch cannot be imported."""
