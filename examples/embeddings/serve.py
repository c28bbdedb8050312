"""Embed sentences on several threads, with no torch and no compiling.

    python serve.py FOLDER     what `prepare.py` wrote

It needs `pip install tokenizers`. Each request is a random number of sentences of random lengths.
"""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import lampwork as lw

MOST_SENTENCES, MOST_TOKENS = 32, 256  # As `prepare.py` has declared.
THREADS, REQUESTS = 4, 40


class Service:
    def __init__(self, folder):
        lw.forbid_compiling()  # A call that was not prepared is an error, and never a stall.
        self.model = lw.load_prepared(Path(folder, "model"))
        self.tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(MOST_TOKENS)

    def embed(self, sentences):
        batch = self.tokenizer.encode_batch(sentences)
        tokens = np.array([each.ids for each in batch])
        return self.model(tokens, np.array([each.attention_mask for each in batch]))


def random_request(seed):
    chance, words = random.Random(seed), __doc__.split()
    most_words = chance.randint(1, 100)
    count = chance.randint(1, MOST_SENTENCES)
    return [" ".join(chance.choices(words, k=chance.randint(1, most_words))) for _ in range(count)]


def main(folder):
    service = Service(folder)
    question, *answers = "How do I bake bread?", "Knead the dough.", "The train leaves at noon."
    asked, *offered = service.embed([question, *answers])
    for answer, vector in zip(answers, offered, strict=True):
        print(f"{asked @ vector:5.2f}  {question}  {answer}")
    start = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        count = sum(map(len, pool.map(service.embed, map(random_request, range(REQUESTS)))))
    print(f"{count} sentences in {REQUESTS} requests took {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
