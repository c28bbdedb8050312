"""Describes a call's arguments to the specialiser, with a guard for each fact."""
