"""The library, compiled once, that stands between Python and every program's entry point.

It needs a 64-bit POSIX system: libc, pthreads and CPython's exported functions.
"""
