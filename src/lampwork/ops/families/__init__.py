"""Operator definitions, a module for each family. The table imports them all."""
