"""How near each engine stays to float32 on real inputs: python accuracy.py PHOTOS [--only A,B]

The text is the prose of Python's language reference, which comes with Python. PHOTOS is a folder
of photographs, of which random crops are taken. Every third topic or photograph is used only for
calibration, and the rest only for testing.

The cosine is between an engine's result and eager's, for each input. The top choice is the nearest
other passage for MiniLM, the next token for DistilGPT2, and the class for ResNet-50.
"""

import argparse
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics

import suite
import torch
import torch.nn.functional as F
import transformers
from engines import ENGINES, TAKES_NUMPY
from lowering import CALIBRATION_SETS
from PIL import Image

TRIALS = [
    ("bfloat16", "openvino"),
    ("bfloat16", "lampwork"),
    ("int8", "onnxruntime"),
    ("int8", "openvino"),
    ("int8", "lampwork"),
]
TOKENS, SIDE = 32, 224
MEAN, SPREAD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def split(items: list) -> tuple[list, list]:
    return items[::3], items[1::3] + items[2::3]


def passages(model: str, texts: list[str], count: int) -> list[torch.Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    paragraphs = {" ".join(part.split()) for text in texts for part in text.split("\n\n")}
    prose = sorted(x for x in paragraphs if len(x.split()) >= TOKENS and x.endswith("."))
    options = {"truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
    return [tokenizer(x, **options).input_ids for x in random.sample(prose, count)]


def crops(paths: list[Path], count: int) -> list[torch.Tensor]:
    def crop(photo: Image.Image) -> torch.Tensor:
        side = int(min(photo.size) * random.uniform(0.5, 1))
        left, top = (random.randint(0, size - side) for size in photo.size)
        square = photo.resize((SIDE, SIDE), box=(left, top, left + side, top + side))
        pixels = torch.frombuffer(bytearray(square.tobytes()), dtype=torch.uint8) / 255
        return ((pixels.view(1, SIDE, SIDE, 3) - MEAN) / SPREAD).permute(0, 3, 1, 2).contiguous()

    photos = [Image.open(path).convert("RGB") for path in paths]
    return [crop(photos[n % len(photos)]) for n in range(count)]


def nearest_other(embeddings: torch.Tensor) -> torch.Tensor:
    units = F.normalize(embeddings)
    return (units @ units.T).fill_diagonal_(-1).argmax(1)


def centred(scores: torch.Tensor) -> torch.Tensor:
    """A shift that all the scores share changes no choice, and would flatter the cosine."""
    return (scores - scores.mean(-1, keepdim=True)).flatten(0, -2)


def report(name: str, draw: Callable, sources: list, count: int, is_embedding: bool) -> None:
    random.seed(0)
    seen, unseen = map(draw, split(sources), (CALIBRATION_SETS, count))
    work = next(work for work in suite.WORKLOADS if work.name == name)
    program, threads = work.build().eval(), torch.get_num_threads()
    vectors = partial(torch.mean, dim=1) if is_embedding else centred
    choose = nearest_other if is_embedding else partial(torch.argmax, dim=1)

    def results(engine: str, precision: str) -> torch.Tensor:
        own = replace(work, precision=precision, inputs=cycle(zip(seen)).__next__)
        run = ENGINES[engine](own, program, (seen[0],), threads)
        inputs = [x.numpy() if engine in TAKES_NUMPY else x for x in unseen]
        return torch.cat([vectors(torch.as_tensor(run(x))) for x in inputs])

    exact = results("eager", "float32")
    for precision, engine in TRIALS:
        found = results(engine, precision)
        cosines = F.cosine_similarity(found, exact)
        agreement = (choose(found) == choose(exact)).float().mean()
        print(
            f"{name:12}{precision:10}{engine:13}cosine: mean {cosines.mean():.5f}, "
            f"least {cosines.min():.5f}   top choice: {agreement:.1%} of {len(exact)}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", default="minilm_16,distilgpt2,resnet50")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    texts = [topics[name] for name in sorted(topics)]
    cases = {
        "minilm_16": (partial(passages, suite.MINILM), texts, 300, True),
        "distilgpt2": (partial(passages, "distilbert/distilgpt2"), texts, 30, False),
        "resnet50": (crops, sorted(options.photos.iterdir()), 140, False),
    }
    for name in options.only.split(","):
        report(name, *cases[name])


if __name__ == "__main__":
    main()
