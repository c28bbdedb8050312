"""Measure what this machine can do at best: python limits.py

The multiply-add peak comes from a loop of independent ones, and bandwidth from a plain copy.
"""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import lampwork as lw
from lampwork.codegen.builder import I64, PTR, VOID, Module, vector
from lampwork.codegen.target import host_target
from lampwork.runtime.native.jit import load_code

CHAINS, STEPS = 12, 20_000_000


def best_seconds(function, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_gflops(threads):
    module, lanes = Module(), host_target().vector_bytes // 4
    with module.define("spin", VOID, PTR, I64, exported=True) as f:
        memory, steps = f.parameters
        places = [f.offset(memory, n * lanes, "float") for n in range(CHAINS + 1)]
        factor, *chains = (f.variable(f.load(vector("float", lanes), place)) for place in places)
        with f.loop(0, steps):
            for chain in chains:
                chain.set(f.intrinsic("fma", factor.get(), factor.get(), chain.get()))
        for chain, place in zip(chains, places, strict=False):
            f.store(chain.get(), place)
        f.leave()
    code = load_code(module.text())
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.address("spin"))
    arrays = np.zeros((threads, (CHAINS + 1) * lanes), np.float32)
    with ThreadPoolExecutor(threads) as pool:
        seconds = best_seconds(
            lambda: list(pool.map(lambda a: spin(a.ctypes.data, STEPS), arrays)), 8
        )
    return threads * 2 * lanes * CHAINS * STEPS / seconds / 1e9


def copy_rate(size):
    """GB/s read and written, for `size` bytes of each."""
    source, target = np.ones(size // 4, np.float32), np.ones(size // 4, np.float32)
    copy = lw.script(lambda target, source: target.copy_(source))
    return 2 * size / best_seconds(lambda: copy(target, source), max(8, 10**9 // size // 4)) / 1e9


def matmul_gflops(size):
    layer, x = lw.freeze(torch.nn.Linear(size, size, bias=False)), torch.randn(size, size)
    return 2 * size**3 / best_seconds(lambda: layer(x), 8) / 1e9


def main():
    for threads in sorted({1, lw.get_num_threads()}):
        lw.set_num_threads(threads)
        peak, product = peak_gflops(threads), matmul_gflops(2048)
        print(f"{threads} threads: {peak:.0f} GFLOP/s of float32 multiply-adds")
        print(f"  a 2048 x 2048 matmul: {product:.0f} GFLOP/s, {product / peak:.0%} of that")
        for size in (128 << 10, 4 << 20, 256 << 20):
            print(f"  copying {size >> 10:,} KiB: {copy_rate(size):.0f} GB/s")


if __name__ == "__main__":
    main()
