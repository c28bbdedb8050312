import io

import pytest
import torch
from random_checks import drawn
from torch.distributions import Bernoulli, Categorical, Normal

import lampwork as lw


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.prior = Bernoulli(torch.full((4,), 0.3))

    def forward(self, x, spread):
        moves, choices = Normal(0.5, spread, validate_args=True), Categorical(logits=x)
        with torch.no_grad():  # The lazy `probs` keeps its gradient all the same.
            choice = choices.sample()
        score = moves.log_prob(moves.sample()).sum() + choices.log_prob(choice) + choices.entropy()
        return choice, score, self.prior.log_prob(self.prior.sample())


@pytest.fixture(scope="module")
def loaded():
    lw.save(lw.script(Policy()), file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue()))


@pytest.mark.slow
def test_a_saved_program_samples_natively(loaded):
    args = [torch.linspace(-1, 1, 12).reshape(3, 4), torch.ones(2)]
    torch.testing.assert_close(drawn(loaded, args), drawn(Policy(), args))
    assert not lw.explain(loaded, *args).fallbacks
    with pytest.raises(ValueError, match="scale"):
        loaded(args[0], -args[1])


def test_a_lazy_property_has_a_gradient(loaded):
    x = torch.linspace(-1, 1, 12).reshape(3, 4).requires_grad_()

    def gradient(model):
        (_, score, _), (copy, _), _ = drawn(model, [x, torch.ones(2)])
        return torch.autograd.grad(score.sum(), copy)

    torch.testing.assert_close(gradient(loaded), gradient(Policy()))
