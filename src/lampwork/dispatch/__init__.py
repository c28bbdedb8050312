"""Picks the compiled variant for a call, and has another compiled when none fits."""
