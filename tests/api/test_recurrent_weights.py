"""A recurrent module reads its weights from a list, which must follow its parameters."""

import io

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import lampwork as lw


def saved(module):
    lw.save(lw.script(module), file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue()))


def pair(prepare, compiler):
    """The same module twice: as it is, and compiled."""
    made = []
    for _ in range(2):
        torch.manual_seed(0)
        made.append(prepare(nn.RNN(2, 3)))
    return made[0], compiler(made[1])


def weight_norm(rnn):
    return parametrizations.weight_norm(rnn, "weight_hh_l0")


def spectral_norm(rnn):
    return parametrizations.spectral_norm(rnn, "weight_hh_l0")


def pruned(rnn):
    return prune.l1_unstructured(rnn, "weight_ih_l0", 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prepare", "compiler"),
    [
        (weight_norm, saved),
        (spectral_norm, lw.script),
        (pruned, saved),
    ],
)
def test_computed_weights_train(prepare, compiler):
    modules, x = pair(prepare, compiler), torch.randn(3, 1, 2)
    for module in modules:
        optimiser = torch.optim.SGD(module.parameters(), lr=0.5)
        for _ in range(3):
            optimiser.zero_grad()
            module(x)[0].square().sum().backward()
            optimiser.step()
    assert_close(*(dict(module.state_dict()) for module in modules))


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [lw.script, saved])
@torch.no_grad()
def test_replaced_weights_are_read(compiler):
    (eager, compiled), x = pair(lambda rnn: rnn, compiler), torch.randn(3, 1, 2)
    doubled = {name: weight * 2 for name, weight in eager.state_dict().items()}
    assert_close(functional_call(compiled, doubled, x), functional_call(eager, doubled, x))
    assert_close(compiled(x), eager(x))
    for module in (eager, compiled):
        module.load_state_dict(doubled, assign=True)
    assert_close(compiled(x), eager(x))
    assert_close(compiled.double()(x.double()), eager.double()(x.double()))
    assert lw.explain(compiled, x.double()).fallbacks == []


@pytest.mark.parametrize("compiler", [lw.script, saved])
@torch.no_grad()
def test_a_list_that_was_edited_by_hand_is_kept(compiler):
    def edited(rnn):
        rnn._flat_weights[0] = torch.ones(3, 2)
        return rnn

    (eager, compiled), x = pair(edited, compiler), torch.randn(3, 1, 2)
    assert_close(compiled(x), eager(x))
