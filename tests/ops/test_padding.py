import pytest
import torch.nn.functional as F
from operator_cases import cases, channels_last, randn
from structural_cases import assert_same_on_each, ints

AMOUNTS = ((2, 3), (0, 1), (-1, 2), (5, 0), (-9, 0))


@pytest.mark.slow
@cases(
    (
        lambda x: (F.pad(x, (1, 2, -1, 1), value=7.0), F.pad(x, (2, 1, 1, 1), mode="reflect")),
        channels_last(randn(2, 3, 4, 5)),
    ),
    (
        lambda x: (F.pad(x, (3, 1), mode="replicate"), F.pad(x, (2, 4), mode="circular")),
        *(randn(1, 2, n) for n in (5, 6, 3)),
    ),
    (
        lambda x, a, b: F.pad(x, (int(a), int(b))),
        *((randn(2, 5), *ints(*a)) for a in (*AMOUNTS, (2**63 - 1, 2))),
    ),
    (
        lambda x, a, b: F.pad(x, (int(a), int(b)), mode="reflect"),
        *((randn(2, 5), *ints(*a)) for a in AMOUNTS),
    ),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)
