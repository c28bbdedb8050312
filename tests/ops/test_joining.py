import torch
from operator_cases import cases, channels_last, randn
from structural_cases import assert_same_on_each, some_rows


def cat_in_a_loop(x, counts):
    parts = []
    for i in range(int(counts[0])):
        parts.append(x[:, : int(counts[i + 1])] * 2)
    return torch.cat(parts, 1)


def stack_in_a_loop(x, counts):
    parts = []
    for i in range(int(counts[0])):
        parts.append(x[: int(counts[i + 1])] + i)
    return torch.stack(parts, 1)


COUNTS = [torch.tensor(counts) for counts in ([3, 2, 2, 2], [3, 1, 0, 3], [0, 0, 0, 0])]


@cases(
    (
        lambda a, b: torch.cat([a, b, a], 1),
        (randn(2, 3, dtype=torch.int32), randn(2, 4)),
        (randn(0), randn(2, 4)),
        (randn(2, 3), randn(3, 3)),
        (randn(), randn()),
    ),
    (
        lambda x: (torch.cat([x, x]), torch.stack([x, -x], 1), torch.stack([x], -1)),
        channels_last(randn(2, 3, 2, 2)),
    ),
    (lambda x, m: torch.cat([x[m], x[~m]]), *map(some_rows, (0, 2, 6))),
    (
        lambda a, b: (
            torch.hstack([a, b]),
            torch.block_diag(a, b),
            torch.meshgrid(a, b, indexing="xy"),
        ),
        (randn(2), randn(3)),
    ),
    (cat_in_a_loop, *((randn(2, 4), counts) for counts in COUNTS)),
    (stack_in_a_loop, *((randn(4, 2), counts) for counts in COUNTS)),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)
