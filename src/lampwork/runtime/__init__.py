"""Loading code, threads, binding arrays, and the interpreter."""
