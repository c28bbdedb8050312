from operator_cases import cases, randn
from structural_cases import assert_same_on_each, ints


@cases(
    (
        lambda x: (x.chunk(3, 1), x.split(3, 1), x.unbind(), x.tensor_split(3, 1)),
        *(randn(2, n) for n in (7, 8, 4, 0)),
    ),
    (
        lambda x, a, b: x.split([int(a), int(b)]),
        *((randn(5), *ints(*a)) for a in ((2, 3), (0, 5), (-1, 6), (2, 2))),
    ),
    (lambda x: x.chunk(2), randn()),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)
