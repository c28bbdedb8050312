"""The programs and checks that the tests of tracing share."""

import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lampwork as lw


def agrees(compiled, eager, *args, **kwargs):
    assert_close(compiled(*args, **kwargs), eager(*args, **kwargs))
    assert lw.explain(compiled, *args, **kwargs).fallbacks == []


def kinds(graph):
    return [node.kind for node in graph.walk()]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.out = nn.Conv2d(2, 8, 3), nn.LayerNorm(8), nn.Linear(8, 3)
        self.scale = 2.0

    def forward(self, x):
        tokens = self.norm(self.conv(x).flatten(2).transpose(1, 2))
        heads = tokens.view(len(x), tokens.shape[1], 2, 4).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)
        return self.out(mixed.reshape(tokens.shape)) * self.scale

    def embed(self, x):
        return self.conv(x).mean((2, 3))


def one_row_apart(x):
    return x + 1 if x.shape[0] == 1 else x * x.size(0)


def by_rank(x):
    return x.sum(1) if x.dim() == 2 else -x
