"""Tokens a second of SmolLM2-135M, beside llama.cpp: python generation.py FOLDER

The folder keeps the models between runs. It must hold `float32.gguf`, from llama.cpp's
`convert_hf_to_gguf.py --outtype f32`. Install llama-cpp-python from source, so that it is built for
this processor.

Each engine reads a prompt, and then picks the likeliest token again and again. They take turns on
every core, and the best round counts. llama.cpp counts with or without flash attention, whichever
is faster. `reading` is the limit that memory sets: how often a second the weights can be read.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

import lampwork as lw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, STEPS = np.arange(1000, 1128), 128
CALL = "forward(int64[length=2..4096], int(1..4096), float)"
LARGEST = "graph(%x : Tensor):\n  %y : Tensor = aten::max(%x)\n  return (%y)"
FORMATS = {
    "float32": llama_cpp.LLAMA_FTYPE_ALL_F32,
    "bfloat16": llama_cpp.LLAMA_FTYPE_MOSTLY_BF16,
    "int8": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "int4": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
}
# For the other engine's idle threads to stop spinning.
PAUSE_SECONDS = 0.05

# It gives the seconds that the prompt took, and those of the prompt and the steps together.
Round = Callable[[], tuple[float, float]]


def seconds(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


@cache
def generator() -> Any:
    import torch
    import transformers

    sys.path.append(str(Path(__file__).parents[1] / "examples/generation"))
    from generator import Generator

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id = -1  # So that it never stops early.
    return Generator(model).eval()


def lampwork(folder: Path) -> Round:
    generate = lw.load_prepared(folder)
    # The first token comes of the prompt, and each later one takes a step.
    return lambda: (seconds(generate, PROMPT, 1, 0.0), seconds(generate, PROMPT, 1 + STEPS, 0.0))


def llama(path: Path, flash_attn: bool) -> Round:
    cores = len(os.sched_getaffinity(0))
    options = {"n_threads": cores, "n_threads_batch": cores, "flash_attn": flash_attn}
    model = llama_cpp.Llama(str(path), verbose=False, **options)

    def decode() -> None:
        for _ in range(STEPS):
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            model.eval([int(np.ctypeslib.as_array(logits, [model.n_vocab()]).argmax())])

    def run() -> tuple[float, float]:
        model.reset()
        prompt = seconds(model.eval, PROMPT.tolist())
        return prompt, prompt + seconds(decode)

    return run


def reading(weights: Path) -> Round:
    """It only reads the weights, as decoding must for each token."""
    total, words = lw.compile(lw.parse_ir(LARGEST)), np.memmap(weights, np.int32, "c")

    def run() -> tuple[float, float]:
        return 0.0, sum(seconds(total, np.asarray(words)) for _ in range(16)) * STEPS / 16

    run()
    return run


def build(prepared: Path, gguf: Path, precision: str) -> None:
    if not prepared.exists():
        lw.prepare(lw.freeze(generator(), precision=precision), CALL, prepared)
    if not gguf.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = FORMATS[precision]
        llama_cpp.llama_model_quantize(bytes(gguf.with_stem("float32")), bytes(gguf), settings)


def compare(prepared: Path, gguf: Path, rounds: int) -> None:
    engines = {
        "lampwork": [lampwork(prepared)],
        "reading": [reading(prepared / "native.weights")],
        "llama.cpp": [llama(gguf, False), llama(gguf, True)],
    }
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, ways in engines.items():
            for run in ways:
                time.sleep(PAUSE_SECONDS)
                samples[name].append(run())
    for name, found in samples.items():
        short, long = np.min(found, axis=0)
        prompt = f"prompt {len(PROMPT) / short:5.0f}" if short else ""
        print(f"{prepared.name:9} {name:10} decoding {STEPS / (long - short):4.0f}  {prompt}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precisions", default=",".join(FORMATS))
    parser.add_argument("--rounds", type=int, default=5, help="0 only builds the models")
    options = parser.parse_args()
    for precision in options.precisions.split(","):
        files = options.folder / precision, options.folder / f"{precision}.gguf"
        build(*files, precision)
        if options.rounds:
            compare(*files, options.rounds)


if __name__ == "__main__":
    main()
