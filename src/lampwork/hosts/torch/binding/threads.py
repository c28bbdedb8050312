"""How many threads torch would use, and on which CPUs."""

from __future__ import annotations

import ctypes

import torch

from lampwork.hosts.torch.binding.libraries import address_of, libraries

get_num_threads = torch.get_num_threads
_through_python = ctypes.CFUNCTYPE(ctypes.c_int32)(get_num_threads)


def thread_count_function() -> int:
    """The address of `int get_num_threads()`, which may be called without the GIL."""
    exported = address_of("_ZN2at15get_num_threadsEv")
    return exported or ctypes.cast(_through_python, ctypes.c_void_p).value or 0


def openmp_team() -> list[int]:
    """The addresses of the functions that run, number and count torch's threads, or zeros."""
    found = [*map(address_of, ("GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads"))]
    return found if all(found) else [0] * len(found)


def openmp_cpus() -> set[int]:
    """The CPUs to which OpenMP binds its threads, or none if it does not bind them.

    With `OMP_PROC_BIND`, importing torch ties the main thread to the first of these alone.
    """
    cpus: set[int] = set()
    if address_of("omp_get_num_places"):
        openmp = libraries()
        for place in range(openmp.omp_get_num_places()):
            numbers = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            openmp.omp_get_place_proc_ids(place, numbers)
            cpus.update(numbers)
    return cpus
