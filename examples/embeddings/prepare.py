"""Compile sentence-transformers/all-MiniLM-L6-v2 ahead, for `serve.py`.

    python prepare.py FOLDER [TARGET]     for example: minilm x86-64-v3,x86-64-v4

It needs `pip install torch transformers`. In a container image, this is the stage that builds.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import lampwork as lw

NAME = "sentence-transformers/all-MiniLM-L6-v2"
CALL = "forward(int64[batch=1..32,length=2..256], int64[batch,length])"


class Embedder(torch.nn.Module):
    """Gives a vector of length 1 for each sentence: the mean of its tokens' vectors."""

    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME, add_pooling_layer=False)

    def forward(self, tokens, mask):
        vectors = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((vectors * mask[..., None]).sum(1))


def main(folder, target="native"):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    batch = tokenizer(["An example.", "A longer one, so that the first is padded."], padding=True)
    example = torch.tensor(batch.input_ids), torch.tensor(batch.attention_mask)
    with torch.no_grad():
        model = lw.trace(Embedder().eval(), example)
    Path(folder).mkdir(exist_ok=True)
    tokenizer.backend_tokenizer.save(str(Path(folder, "tokenizer.json")))
    print(lw.prepare(model, CALL, Path(folder, "model"), target))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
