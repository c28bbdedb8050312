"""The passes that shape kernels for a processor with vectors, caches and threads."""
