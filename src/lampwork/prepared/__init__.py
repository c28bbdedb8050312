"""Models that are compiled ahead, into a folder that a server loads without the compiler.

`coverage` compiles all that the declared calls need. `storage` writes those variants and reads them
back, `folder` says which processors and which lampwork they are for, and `methods` runs them.
"""
