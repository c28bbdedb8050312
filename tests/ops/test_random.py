import pytest
import torch
from random_checks import assert_draws_as_eager
from torch.nn import functional

import lampwork as lw

GRID = torch.linspace(0.05, 0.95, 35).reshape(5, 7)
IMAGES = torch.linspace(-1, 1, 72).reshape(2, 3, 4, 3)


def factories(n: int):
    wide = torch.float64
    return (
        torch.rand(n),
        torch.randn(n),
        torch.rand(n, 2, dtype=wide),
        torch.randn(n, dtype=wide),
        torch.normal(1.0, 2.0, (n,)),
        torch.randint(10, (n,)),
        torch.randint(-5, 2**40, (n,)),
        torch.randperm(n),
    )


@pytest.mark.slow
def test_factories_at_sizes_round_a_block_and_past_a_twist():
    assert_draws_as_eager(factories, *([n] for n in (3, 15, 16, 17, 0, 1, 700)))


def like(x):
    return (
        torch.rand_like(x),
        torch.randn_like(x),
        torch.randint_like(x, 3, 9),
        torch.bernoulli(x),
        torch.bernoulli(x, 0.3),
        torch.normal(x, 2.0),
        torch.normal(x[:1], x),
    )


def in_place(x):
    y = x.clone()
    return (
        y.uniform_(-1, 3).clone(),
        y.normal_(1, 2).clone(),
        y.bernoulli_(x).clone(),
        y.exponential_(2).clone(),
        y.cauchy_().clone(),
        y.log_normal_(0, 0.5).clone(),
        y.geometric_(0.3).clone(),
        y.random_().clone(),
        y.long().random_(),
        y.int().random_(),
        x[:, ::2].normal_(),
    )


@pytest.mark.slow
@pytest.mark.parametrize("program", [like, in_place])
@pytest.mark.parametrize("x", [GRID, GRID.t().double(), GRID.bfloat16()])
def test_numbers_go_where_eager_puts_them(program, x):
    assert_draws_as_eager(program, [x])


def choices(weights):
    one = torch.multinomial(weights, 1)
    return one, weights.multinomial(3), weights.multinomial(20, True), weights[0].multinomial(2)


@pytest.mark.slow
def test_weighted_choices():
    assert_draws_as_eager(choices, [GRID], [GRID.t()])


def rejections(x):
    return torch._standard_gamma(x * 3), torch.poisson(x * 25)


def test_gamma_and_poisson():
    assert_draws_as_eager(rejections, [GRID], [(GRID.t().double() - 0.2).relu()])


def dropouts(x):
    return (
        functional.dropout(x, 0.3),
        functional.dropout2d(x, 0.5),
        functional.alpha_dropout(x, 0.2, True),
        functional.feature_alpha_dropout(x, 0.2, True),
        functional.dropout(x * 2, 0.3, inplace=True),
        functional.dropout(x, 1.0),
        torch.native_dropout(x, 0.4, True)[0],
        functional.rrelu(x, training=True),
        functional.rrelu(x),
    )


def attends(x):
    attention = functional.scaled_dot_product_attention
    return (
        attention(x, x, x, dropout_p=0.3, is_causal=True),
        attention(x, x[:, :1], x[:, :1], x[0, 0, :, 0] > -0.9, 0.2, enable_gqa=True),
    )


@pytest.mark.slow
@pytest.mark.parametrize("program", [dropouts, attends])
def test_dropout(program):
    assert_draws_as_eager(program, [IMAGES], [IMAGES.to(memory_format=torch.channels_last)])


@pytest.mark.slow
@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_dropout_between_recurrent_layers(layer):
    torch.manual_seed(0)
    module = layer(3, 4, 2, batch_first=True, dropout=0.4).requires_grad_(False)
    assert_draws_as_eager(module, [IMAGES[0]])


def repeats(x, steps: int):
    torch.rand(3)
    for _ in range(steps):
        x = x + torch.randn(7) - torch.randn(7)
        if torch.rand(()) < 0.5:
            x = x * torch.empty(7).uniform_(1, 2)
    return x


def test_draws_are_not_merged_hoisted_or_dropped():
    assert_draws_as_eager(repeats, [GRID, 6], [GRID, 9])


def sized_by_data(x):
    kept = x[x > 0.5]
    positions = torch.randint(kept.size(0) + 1, (4,))
    return torch.randn_like(kept), functional.dropout(x[x > 0.4], 0.5), positions


def test_sizes_that_data_decide():
    assert_draws_as_eager(sized_by_data, [GRID], [GRID * 0.7], [GRID * 2], [GRID * 0.45])


def from_generator(x, generator):
    noise = torch.randn(x.shape, generator=generator)
    return noise + torch.rand(7) + torch.bernoulli(x, generator=generator)


def test_generator_objects():
    compiled = lw.script(from_generator)
    for seed in range(3):
        ours, eagers = (torch.Generator().manual_seed(seed) for _ in range(2))
        torch.manual_seed(9)
        expected = from_generator(GRID, eagers)
        torch.manual_seed(9)
        torch.testing.assert_close(compiled(GRID, ours), expected)
        assert torch.equal(ours.get_state(), eagers.get_state())
    assert not lw.explain(compiled, GRID, ours).fallbacks


@pytest.mark.parametrize(
    "program",
    [
        lambda x: torch.bernoulli(x * 2),
        lambda x: torch.normal(x, -x),
        lambda x: x.clone().uniform_(2, 1),
        lambda x: torch.randint(3, 3, (2,)),
        lambda x: torch.multinomial(x - 0.5, 1),
        lambda x: torch.multinomial(x * 0, 1),
        lambda x: torch.multinomial(x, 8),
        lambda x: torch.multinomial(0.7 - x, 2, True),
        lambda x: torch.poisson(0.7 - x),
        lambda x: torch.empty_like(x.t()).bernoulli_(x.t() * 2),
    ],
)
def test_bad_parameters_raise_after_as_many_draws_as_in_eager(program):
    states = []
    for function in (program, lw.script(program)):
        torch.manual_seed(0)
        with pytest.raises(RuntimeError):
            function(GRID)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)
