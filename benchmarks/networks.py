"""Five more networks.

python compare.py --suite networks    times them beside the peers
python networks.py [NAME ...]         checks each against eager, at three sizes, traced and frozen
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from workload import Inputs, Pretrained, Workload, randn, tokens

import lampwork as lw
from lampwork.dispatch.executor import observed

GPT2_LAYERS, GPT2_HEADS, GPT2_HEAD_SIZE = 12, 12, 64


class MaskedBert(Pretrained):
    def __init__(self) -> None:
        super().__init__("AutoModel", "google-bert/bert-base-uncased")

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


class DecodingStep(Pretrained):
    """The logits of one token, given each layer's keys and values for the tokens before it."""

    def __init__(self) -> None:
        super().__init__("AutoModelForCausalLM", "openai-community/gpt2")

    def forward(self, ids: Tensor, *past: Tensor) -> Tensor:
        from transformers import DynamicCache

        cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
        return self.model(input_ids=ids, past_key_values=cache).logits


class Translation(Pretrained):
    def __init__(self) -> None:
        super().__init__("AutoModelForSeq2SeqLM", "google-t5/t5-small")

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        return self.model(input_ids=source, decoder_input_ids=target, use_cache=False).logits


def vision() -> nn.Module:
    return Pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224")


def speech() -> nn.Module:
    return Pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h")


def padded(batch: int, length: int) -> Callable[[], Inputs]:
    def make() -> Inputs:
        lengths = torch.randint(length // 2, length + 1, (batch, 1))
        return *tokens(batch, length)(), (torch.arange(length) < lengths).long()

    return make


def after(batch: int, length: int) -> Callable[[], Inputs]:
    past = randn(*[(batch, GPT2_HEADS, length, GPT2_HEAD_SIZE)] * (2 * GPT2_LAYERS))
    return lambda: (*tokens(batch, 1)(), *past())


def pairs(batch: int, source: int, target: int) -> Callable[[], Inputs]:
    return lambda: (*tokens(batch, source)(), *tokens(batch, target)())


# The first size of each is the one that is timed.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], list[Callable[[], Inputs]]]] = {
    "bert_masked": (MaskedBert, [padded(4, 64), padded(1, 19), padded(3, 37)]),
    "gpt2_step": (DecodingStep, [after(1, 64), after(1, 65), after(2, 9)]),
    "t5_small": (Translation, [pairs(1, 48, 24), pairs(2, 17, 5), pairs(3, 30, 1)]),
    "vit_base": (vision, [randn((batch, 3, 224, 224)) for batch in (1, 2, 3)]),
    "wav2vec2": (speech, [randn((1, 32000)), randn((1, 12345)), randn((2, 8000))]),
}
WORKLOADS = [
    Workload(name, "dense", build, sizes[0], "trace") for name, (build, sizes) in NETWORKS.items()
]


def faults(compiled: Any, args: Inputs, expected: Tensor) -> list[str]:
    # `lw.explain` would compile it again. This sees the very code that ran.
    observed.set(variants := [])
    result = compiled(*args)
    found = [f"{v.refusal.source}: {v.refusal}" for v in variants if v.refusal]
    tolerance = 1e-4 * expected.abs().max().item()
    if result.shape != expected.shape or not torch.allclose(result, expected, 1e-3, tolerance):
        found.append("the result is not eager's")
    return found


@torch.no_grad()
def main(names: list[str]) -> int:
    failures = 0
    for name in names or NETWORKS:
        build, sizes = NETWORKS[name]
        torch.manual_seed(0)
        model, calls = build().eval(), [make() for make in sizes]
        expected = [model(*args) for args in calls]
        traced = lw.trace(model, calls[0])
        for form, compiled in (("traced", traced), ("frozen", lw.freeze(traced))):
            for args, result in zip(calls, expected, strict=True):
                found = faults(compiled, args, result)
                failures += bool(found)
                shapes = " ".join(str(tuple(arg.shape)) for arg in args[:2])
                print(f"{name} {form} {shapes}:", "\n  ".join(found) or "ok", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
