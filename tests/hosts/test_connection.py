"""A torch that the fast binding does not fit is called through its public API."""

import pytest
import torch
from compiled_calls import agree
from torch._subclasses.fake_tensor import FakeTensorMode
from torch_bindings import reconnected

from lampwork.hosts.torch.binding import fast, loans
from lampwork.hosts.torch.binding.interface import Symbol
from lampwork.hosts.torch.binding.libraries import address_of


def step(x, total):
    total += x.sum()
    return (x * 2)[1:], x.t(), torch.zeros(600, 600)


def exporting(symbol, instead):
    return lambda name: address_of(instead if name == symbol.value else name)


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (fast, "address_of", exporting(Symbol.RANK, "no_such_function"), "does not export"),
        (fast, "address_of", exporting(Symbol.SIZES, Symbol.STRIDES.value), "read otherwise"),
        (fast, "_HANDLE_OFFSETS", (0,), "laid out in another way"),
        (fast, "_key_set", lambda *names: 0 if names[1:] else 1 << 62, "modes read otherwise"),
        (loans._Loan, "renewed", lambda self, twin: twin.data, "counts the users"),
        (torch._C, "_parse_dispatch_key", None, "not callable"),
    ],
)
def test_the_public_binding_takes_over(owner, name, value, reason):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(owner, name, value)
        with reconnected("fast") as connection:
            patches.undo()
            assert reason in connection.misfit
            agree(step, (torch.arange(6.0).view(2, 3), torch.ones(())))


@pytest.mark.parametrize(
    "mode",
    [
        torch.enable_grad,
        torch.inference_mode,
        FakeTensorMode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_the_fast_binding_fits_whatever_mode_it_is_first_met_in(mode):
    with mode(), reconnected("fast") as connection:
        assert connection.misfit is None
