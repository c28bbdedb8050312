"""How native code reads, makes and views torch's tensors.

The `native_` modules write torch's part of the support library, and do not import torch. That part
has two ways to do each thing. The *fast* binding calls the functions that torch's libraries export.
The *public* binding calls back into Python, and takes over wherever the fast one does not fit.
"""
