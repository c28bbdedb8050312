from operator_cases import assert_same, cases, randn
from structural_cases import EXTREMES, assert_same_on_each, ints

BOUNDS = (-7, -2, 0, 3, 5, *EXTREMES)


@cases(
    (
        lambda x: (x.t(), x.T, x.permute(1, 0), x[None].movedim(0, -1), x.detach(), x.mT),
        randn(3, 4),
    ),
    (lambda x: (x.squeeze(), x.squeeze(0), x.squeeze((1, 2)), x.unsqueeze(-1)), randn(1, 3, 1)),
    (lambda x, i: x[i], *((randn(5, 2), i) for i in (0, 4, -5, 5, -6, 2**63 - 1))),
    (lambda x, i: x.select(1, int(i)), *((randn(2, 5), *ints(i)) for i in BOUNDS)),
    (
        lambda x, a, b: x.narrow(0, 0, 5)[int(a) : int(b)] * 2,
        *((randn(5), *ints(a, b)) for a in BOUNDS for b in BOUNDS),
    ),
    (
        lambda x, a: (x[a:], x[:a:2], x[len(x) // 2 :]),
        *((randn(n), a) for n in (6, 9) for a in (2, -3, 20)),
    ),
    (lambda x, k: x[:: int(k)], *((randn(5), *ints(k)) for k in (1, 2, 7, 2**62))),
    (
        lambda x, a, n: x.narrow(0, int(a), int(n)),
        *((randn(5), *ints(a, n)) for a in BOUNDS for n in (-1, 2, 2**63 - 1)),
    ),
    (lambda x, k: x.diagonal(int(k)), *((randn(3, 5), *ints(k)) for k in (-7, -2, 0, 4, 2**62))),
    (
        lambda x, n, k: x.unfold(0, int(n), int(k)),
        *((randn(7), *ints(*a)) for a in ((3, 2), (7, 9), (8, 1), (2, 0), (-1, 1))),
    ),
    (lambda x, n: x.expand(2, int(n), -1), *((randn(1, 3), *ints(n)) for n in (4, -1, 0, -2))),
    (lambda x: x.transpose(0, 2), randn(2, 3)),
    (lambda x: x.permute(0, 0), randn(2, 3)),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)


def frames(x):
    doubled = (x.t() * 2)[1:]
    doubled.as_strided((2,), (5,)).add_(1)
    return x.as_strided((4, 5), (3, 1)), doubled.as_strided((3, 4), (2, 3)) + 1


def test_as_strided_reads_and_writes_memory_as_eager_lays_it_out():
    assert_same(frames, [randn(3, 6)])
