"""Saves a chat model, with its whole loop of generation, as one file.

python build.py smollm2.lamp --precision int8
"""

import argparse

import torch
import transformers
from generator import Generator

import lampwork as lw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--precision", default="int8")
options = parser.parse_args()

model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
lw.save(lw.freeze(Generator(model).eval(), precision=options.precision), options.output)
