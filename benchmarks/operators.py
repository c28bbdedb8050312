"""Time single operators beside eager: python operators.py [--only A,B] [--shapes 3x1000,1000x3]

Each runs at three sizes, on contiguous and transposed inputs, in four dtypes. The two engines take
turns and each one's best round counts. The ratio is eager's time over lampwork's. If it is low,
each engine is timed again in one long turn, since eager's idle threads spin through a short one.
"""

import argparse
import itertools
import math
import statistics
import time

import torch

import lampwork as lw

SHAPES = "2x5,100x100,3125x3200"
DTYPES = "float32,float64,int64,bfloat16"
ROUND_SECONDS = 0.002
# No further round begins after this long.
CASE_SECONDS = 0.01

# Each takes two tensors of one shape and dtype, and an index tensor of that shape.
OPERATORS = {
    "add": lambda x, y, index: x + y,
    "add_row": lambda x, y, index: x + y[0],
    "mul_scalar": lambda x, y, index: x * 3,
    "div": lambda x, y, index: x / y,
    "compare": lambda x, y, index: x < y,
    "where": lambda x, y, index: torch.where(x < y, x, y),
    "relu": lambda x, y, index: x.relu(),
    "exp": lambda x, y, index: x.exp(),
    "tanh": lambda x, y, index: x.tanh(),
    "sqrt": lambda x, y, index: x.sqrt(),
    "to_float": lambda x, y, index: x.to(torch.float32, copy=True),
    "transposed_copy": lambda x, y, index: x.t().clone(memory_format=torch.contiguous_format),
    "cat": lambda x, y, index: torch.cat([x, y], 1),
    "sum": lambda x, y, index: x.sum(),
    "sum_0": lambda x, y, index: x.sum(0),
    "sum_1": lambda x, y, index: x.sum(1),
    "amax_0": lambda x, y, index: x.amax(0),
    "amax_1": lambda x, y, index: x.amax(1),
    "argmax": lambda x, y, index: x.argmax(),
    "argmax_0": lambda x, y, index: x.argmax(0),
    "argmax_1": lambda x, y, index: x.argmax(1),
    "var_0": lambda x, y, index: x.var(0),
    "var_1": lambda x, y, index: x.var(1),
    "softmax_0": lambda x, y, index: x.softmax(0),
    "softmax_1": lambda x, y, index: x.softmax(1),
    "cumsum_0": lambda x, y, index: x.cumsum(0),
    "cumsum_1": lambda x, y, index: x.cumsum(1),
    "sort_0": lambda x, y, index: x.sort(0)[0],
    "sort_1": lambda x, y, index: x.sort(1)[0],
    "topk_0": lambda x, y, index: x.topk(min(2, x.size(0)), 0)[0],
    "topk_1": lambda x, y, index: x.topk(min(5, x.size(1)), 1)[0],
    "topk_many": lambda x, y, index: x.topk(x.size(1) // 10 + 1, 1)[0],
    "gather_0": lambda x, y, index: x.gather(0, index),
    "gather_1": lambda x, y, index: x.gather(1, index),
    "index_select_0": lambda x, y, index: x.index_select(0, index[:, 0]),
    "index_select_1": lambda x, y, index: x.index_select(1, index[0]),
    "scatter_0": lambda x, y, index: x.scatter(0, index, y),
    "scatter_1": lambda x, y, index: x.scatter(1, index, y),
    "scatter_add_0": lambda x, y, index: x.scatter_add(0, index, y),
    "scatter_add_1": lambda x, y, index: x.scatter_add(1, index, y),
}


def inputs(shape, dtype, transposed):
    stored = shape[::-1] if transposed else shape
    scale = 9 if dtype.is_floating_point else 10**6
    x, y = ((1 + scale * torch.rand(stored)).to(dtype) for _ in range(2))
    tensors = x, y, torch.randint(min(shape), stored)
    return [tensor.t() if transposed else tensor for tensor in tensors]


def best_times(functions, args, seconds):
    best, began = [math.inf] * len(functions), time.perf_counter()
    while time.perf_counter() - began < seconds:
        for position, function in enumerate(functions):
            calls = max(1, int(ROUND_SECONDS / best[position]))
            start = time.perf_counter()
            for _ in range(calls):
                function(*args)
            best[position] = min(best[position], (time.perf_counter() - start) / calls)
    return best


def sweep(shape, dtypes, names, below):
    ratios = []
    for dtype, transposed in itertools.product(dtypes, (False, True)):
        args = inputs(shape, dtype, transposed)
        for name in names:
            if not dtype.is_floating_point and name.startswith(("var", "softmax")):
                continue
            compiled = lw.script(OPERATORS[name])
            compiled(*args)
            eager, ours = best_times([OPERATORS[name], compiled], args, CASE_SECONDS)
            if eager / ours < below:
                eager, ours = (
                    best_times([function], args, 10 * CASE_SECONDS)[0]
                    for function in (OPERATORS[name], compiled)
                )
            ratios.append(eager / ours)
            if ratios[-1] < below:
                case = f"{name} {dtype}{' transposed' * transposed}"
                print(f"  {case:44}{ratios[-1]:5.2f}x {ours * 1e6:12.1f} us", flush=True)
    mean, low = statistics.geometric_mean(ratios), sum(ratio < below for ratio in ratios)
    summary = f"geometric mean {mean:.2f}x, worst {min(ratios):.2f}x, {low} below {below}x"
    print(f"{shape}, {len(ratios)} cases: {summary}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(OPERATORS), help="operator names")
    parser.add_argument("--shapes", default=SHAPES)
    parser.add_argument("--dtypes", default=DTYPES)
    parser.add_argument("--below", type=float, default=0.8, help="print ratios under this")
    parser.add_argument("--threads", type=int, default=lw.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    lw.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    dtypes = [getattr(torch, name) for name in options.dtypes.split(",")]
    for shape in options.shapes.split(","):
        sweep(tuple(map(int, shape.split("x"))), dtypes, options.only.split(","), options.below)


if __name__ == "__main__":
    main()
