"""Runs what is not native."""
