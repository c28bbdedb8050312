"""Serves all-MiniLM-L6-v2 from a prepared model and from ONNX Runtime, each in a fresh process.

    python examples/embeddings/prepare.py minilm
    python benchmarks/serving.py minilm/model [--threads 4] [--requests 40]

Both get the same tokens, in batches of 1 to 32 rows of 2 to 256. ONNX Runtime runs the export in
Xenova/all-MiniLM-L6-v2, with its default threads and with one for each call. It needs Linux.
"""

import json
import sys
import time

ENGINES = ("lampwork", "onnxruntime", "onnxruntime, 1 thread a call")
STARTS = 9


def opened(engine, path):
    import numpy as np

    if engine == "lampwork":
        import lampwork as lw

        lw.forbid_compiling()
        return lw.load_prepared(path)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(engine != "onnxruntime")
    session = onnxruntime.InferenceSession(path, options)

    def embed(tokens, mask):
        feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
        total = (mask[:, None].astype(np.float32) @ session.run(None, feed)[0])[:, 0]
        return total / np.linalg.norm(total, axis=1, keepdims=True)

    return embed


def request(seed):
    import numpy as np

    chance = np.random.default_rng(seed)
    batch, length = chance.integers(1, 33), chance.integers(2, 257)
    mask = np.arange(length) < np.append(chance.integers(2, length + 1, batch - 1), length)[:, None]
    return chance.integers(1000, 30000, (batch, length)) * mask, mask.astype(np.int64)


def serve(engine, path, threads, requests):
    """Prints a line at the first answer, and another with the figures."""
    import numpy as np

    embed = opened(engine, path)
    embed(np.arange(1000, 1016)[None], np.ones((1, 16), np.int64))
    print(flush=True)
    from concurrent.futures import ThreadPoolExecutor

    work = [request(seed) for seed in range(int(requests))]
    start = time.perf_counter()
    with ThreadPoolExecutor(int(threads)) as pool:
        answers = list(pool.map(lambda given: embed(*given), work))
    seconds = time.perf_counter() - start
    assert "torch" not in sys.modules
    with open("/proc/self/status", encoding="utf-8") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    rate = sum(tokens.size for tokens, _ in work) / seconds
    print(json.dumps([rate, peak / 1024, [answer[0].tolist() for answer in answers]]))


def measured(*words):
    import subprocess

    command = [sys.executable, __file__, "--serve", *map(str, words)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        return time.perf_counter() - start, *json.loads(server.stdout.readline())


def main():
    import argparse
    import statistics

    import numpy as np
    from huggingface_hub import hf_hub_download

    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--requests", type=int, default=40)
    options = parser.parse_args()
    onnx, ours = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), None
    print("| Engine | First answer | Tokens a second | Peak memory | Largest difference |")
    print("|---|---|---|---|---|")
    paths = {engine: options.folder if engine == "lampwork" else onnx for engine in ENGINES}
    starts = [{x: measured(x, path, 1, 0)[0] for x, path in paths.items()} for _ in range(STARTS)]
    for engine, path in paths.items():
        first = statistics.median(seconds[engine] for seconds in starts)
        _, rate, peak, answers = measured(engine, path, options.threads, options.requests)
        ours = np.array(answers) if ours is None else ours
        difference = np.abs(ours - answers).max(initial=0)
        print(f"| {engine} | {first:.3f} s | {rate:,.0f} | {peak:,.0f} MiB | {difference:.1g} |")


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
