"""The library, compiled once, that stands between Python and every program's entry point.

It needs libc, the system's threads and clock, and CPython's exported functions. The clock, the
memory and the pool call no Python, and so serve exported models too. What reads and makes the
tensors of NumPy and torch lies in `hosts/`, and is called by name.
"""
