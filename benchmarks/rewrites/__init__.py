"""The scripted workloads of `suite.py`, written again by hand for JAX and for Numba.

Each rewrite has its workload's name, and takes a module's parameters and then its inputs.
"""
