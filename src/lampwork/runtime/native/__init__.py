"""Loads object code into this process, and makes it callable from Python."""
