"""Answers a question, with no torch. It needs `pip install tokenizers`.

python chat.py smollm2.lamp "What is the capital of France?"
"""

import argparse
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import lampwork as lw

TEMPLATE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("question")
parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--most", type=int, default=200, help="tokens in the answer")
parser.add_argument("--temperature", type=float, default=0.3)
options = parser.parse_args()

tokenizer = Tokenizer.from_pretrained(options.tokenizer)
prompt = np.array(tokenizer.encode(TEMPLATE.format(options.question)).ids, np.int64)
# A file is compiled at its first call. A folder from `lampwork prepare` is ready at once.
model = lw.load_prepared(options.model) if options.model.is_dir() else lw.load(options.model)
answer = model(prompt, options.most, options.temperature)
print(tokenizer.decode(answer.tolist()))
