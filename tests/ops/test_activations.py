import torch
import torch.nn.functional as F
from operator_cases import (
    assert_same,
    assert_same_error,
    cases,
    randn,
    specials,
)


@cases(
    (
        lambda x: (F.relu(x), F.relu6(x), F.hardtanh(x), F.leaky_relu(x), F.threshold(x, 0.5, 9)),
        specials(),
    ),
    (
        lambda x: (F.elu(x, 0.3), F.selu(x), F.celu(x, 2.0), F.softplus(x, 2, 5), F.logsigmoid(x)),
        specials(),
    ),
    (lambda x: (F.hardsigmoid(x), F.hardswish(x), F.hardshrink(x), F.softshrink(x)), specials()),
    (lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x)), randn(40) * 4),
    (lambda x, w: (F.prelu(x, w), F.glu(x, 1), F.rrelu(x)), randn(2, 6, 5), randn(6)),
    (lambda x: (x.relu_(), F.relu6(x)), randn(19, dtype=torch.int32)),
    (lambda x: (F.dropout(x, 0.5, training=False) is x, F.dropout(x, 0.0) is x), randn(3)),
)
def test_values(program, arguments):
    assert_same(program, arguments)


@cases((lambda x: F.glu(x), randn(3)), (lambda x: torch.dropout(x, 1.5, False), randn(3)))
def test_errors(program, arguments):
    assert_same_error(program, arguments)
