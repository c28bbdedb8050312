import pytest
import torch
from gradient_checks import check_gradients
from operator_cases import assert_same, assert_same_error, cases, randn
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import lampwork as lw


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(3, 5, num_layers=2, bidirectional=True)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        outputs, last = self.rnn(packed)
        return pad_packed_sequence(outputs, True, -1.0, total_length=7), last


@pytest.mark.slow
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_sequences_of_several_lengths(kind):
    with torch.no_grad():
        assert_same(Tagger(kind), [randn(4, 6, 3), torch.tensor([2, 5, 1, 4])])


@pytest.mark.slow
def test_gradients_are_torchs():
    arguments = [randn(2, 6, 3).requires_grad_(), torch.tensor([2, 5])]
    check_gradients(Tagger(nn.GRU), arguments, native=False)


@cases(
    (lambda x, n: pack_padded_sequence(x, n).data, randn(4, 2), torch.tensor([1, 3])),
    (lambda x, n: pack_padded_sequence(x, n).data, randn(4, 2), torch.tensor([3, 0])),
)
def test_lengths_out_of_order_or_zero(program, arguments):
    assert_same_error(program, arguments)


def test_a_size_may_be_a_tensor():
    def padded(x, lengths):
        longest = lengths.max()
        return x.new_ones(2, longest) * x.view(longest, -1).sum(1) + torch.ones((longest,))

    x, lengths = randn(6, dtype=torch.float64), torch.tensor([1, 3])
    assert_same(padded, [x, lengths])
    torch.testing.assert_close(
        *(
            torch.autograd.grad(f(x.requires_grad_(), lengths).sum(), x)
            for f in (lw.script(padded), padded)
        )
    )
