"""What a compiled call needs: native code, guards, weights, the cache and the interpreter."""
