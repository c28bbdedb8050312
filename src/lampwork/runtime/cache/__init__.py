"""Compiled variants on disk, and the keys that they are kept under."""
