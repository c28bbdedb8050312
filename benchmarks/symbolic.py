"""Time code for symbolic sizes beside code for constant ones: python symbolic.py [--only A,B]

A size becomes a symbol by changing, so a program is first called with other sizes: with one of
them doubled, as a batch or a length varies, and with all of them doubled. Sizes up to 4, such as
the 3 of xyz, are left alone. The ratios are of time, over that with constant sizes.
"""

import argparse
import contextlib
import statistics

import breadth
import suite
import torch
from engines import lampwork
from operators import best_times

import lampwork as lw

LEAST_VARYING = 5
SECONDS = 0.15


def doubled(tensor, sizes):
    return tensor.repeat([2 if size in sizes else 1 for size in tensor.shape])


def compiled_after(work, program, args, varying, threads):
    compiled = lampwork(work, program, args, threads)
    # A size that does not suit the program is refused, and is a symbol from then on all the same.
    with contextlib.suppress(RuntimeError, IndexError):
        compiled(*(doubled(tensor, varying) for tensor in args))
    compiled(*args)
    return compiled


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="workload names, separated by commas")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    cores, rows = lw.get_num_threads(), []
    print(f"{'':20}{'constant, us':>14}{'one size':>10}{'all sizes':>10}")
    for work in (*suite.WORKLOADS, *breadth.WORKLOADS):
        if work.frontend != "script" or (options.only and work.name not in options.only.split(",")):
            continue
        torch.manual_seed(0)
        program, args = work.build(), work.inputs()
        if isinstance(program, torch.nn.Module):
            program.eval()
        sizes = [size for tensor in args for size in tensor.shape if size >= LEAST_VARYING]
        threads = 1 if work.kind == "latency" else cores
        versions = [
            compiled_after(work, program, args, varying, threads)
            for varying in ([], sizes[:1], sizes)
        ]
        constant, *others = best_times(versions, args, SECONDS)
        rows.append([other / constant for other in others])
        ratios = "".join(f"{ratio:10.2f}" for ratio in rows[-1])
        print(f"{work.name:20}{constant * 1e6:14.1f}{ratios}", flush=True)
    for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", max)):
        print(f"{label:34}" + "".join(f"{summary(c):10.2f}" for c in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
