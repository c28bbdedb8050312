"""Turns syntax trees into SSA, for Python and for the code in archives alike."""
