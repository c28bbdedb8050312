"""The weights of frozen and loaded modules: who owns them, and where they lie."""
