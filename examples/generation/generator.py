"""The whole loop of text generation round a Hugging Face model, as one module.

The model is traced, since its Python is beyond `lw.script`. The loop is scripted, since how long it
runs depends on the tokens.
"""

import torch
import transformers
from torch import nn

import lampwork as lw

TOP_K = 40


class InPlaceLayer(transformers.DynamicLayer):
    """One layer's keys and values, written into memory that has room for them all."""

    def __init__(self, room, length):
        super().__init__()
        self.room, self.length, self.is_initialized = room, length, True

    def update(self, keys, values, *args, **kwargs):
        start, count = self.length, keys.shape[-2]
        self.length = start + count
        self.room[0].narrow(-2, start, count).copy_(keys)
        self.room[1].narrow(-2, start, count).copy_(values)
        return self.room.narrow(-2, 0, self.length).unbind()

    def get_seq_length(self):
        return self.length


class Step(nn.Module):
    """Adds some tokens to a cache that holds `start` already, and scores the one to follow."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, rooms, start):
        cache = transformers.Cache([InPlaceLayer(room, start) for room in rooms])
        return self.model(tokens[None], cache=cache, logits_to_keep=1).logits[0, -1]


class Generator(nn.Module):
    @torch.no_grad()
    def __init__(self, model):
        super().__init__()
        token = torch.zeros(1, dtype=torch.int64)
        cache = transformers.DynamicCache()
        model(token[None], cache=cache)
        self.layers, (_, self.heads, _, self.width) = len(cache), cache.layers[0].keys.shape
        self.stops = torch.tensor(model.generation_config.eos_token_id).flatten()
        # The model takes another path for one token than for several, so there are two traces.
        rooms = self.empty_cache(8).zero_()
        self.step = lw.trace(
            Step(model).eval(), (token.repeat(3), rooms, 0), check_inputs=[(token, rooms, 3)]
        )

    def empty_cache(self, length):
        return torch.empty(self.layers, 2, 1, self.heads, length, self.width)

    def forward(self, prompt, most: int, temperature: float):
        """Up to `most` tokens that follow a prompt of two or more, and end at a stop token."""
        rooms = self.empty_cache(len(prompt) + most)
        answer = torch.empty(most, dtype=torch.int64)
        logits = self.step(prompt, rooms, 0)
        for count in range(most):
            token = sample(logits, temperature)
            answer[count] = token[0]
            if count + 1 == most or (token == self.stops).any():
                return answer[: count + 1]
            logits = self.step(token, rooms, len(prompt) + count)
        return answer


def sample(logits, temperature):
    if temperature == 0:
        return logits.argmax(0, keepdim=True)
    best, tokens = logits.topk(TOP_K)
    return tokens[torch.multinomial((best / temperature).softmax(0), 1)]
