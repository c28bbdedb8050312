import pytest
import torch
from operator_cases import assert_same, cases, pairs, randn
from torch import view_as_complex, view_as_real

import lampwork as lw


def arithmetic(a, b):
    z, w = torch.complex(a, b), torch.polar(b.abs(), a[0])
    return view_as_real((z * w.conj() - 2) * a + -w / 3), (z * 1).abs().pow(2)


def views(x):
    z = view_as_complex(x)
    first, second = z.mT[1:, None, ::2].unbind(-1)
    return first.real, second.imag, z.reshape(-1).conj().angle(), z.size(1), z.is_complex()


def write_through(x):
    z = view_as_complex(x)
    before = z.abs()
    z[0].imag.mul_(3)
    return before, z.abs()


@cases(
    (arithmetic, randn(5, 3).t(), randn(3, 1)),
    (views, randn(3, 4, 2)),
    (write_through, randn(3, 4, 2)),
    (lambda a, b: (torch.complex(a, b).abs(), torch.complex(a, b).angle()), *pairs()),
)
def test_same_as_eager(program, arguments):
    assert_same(program, arguments)


def in_a_branch(x):
    z = view_as_complex(x)
    return (z if x.sum() > 0 else z * z).abs()


def in_a_loop(x):
    z, seen = view_as_complex(x), []
    while z.abs().sum() < 100:
        z = z * 2
        seen.append(z)
    return seen


def in_place(x):
    z = view_as_complex(x)
    z *= z
    z[0] = 1
    return z.conj().imag


class Keeper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(())

    def forward(self, x):
        previous, self.last = self.last, torch.fft.rfft(x)
        return previous.abs()


@cases(
    (lambda x: (torch.fft.rfft(x + 1) * 2, x * 2),),
    (lambda x: view_as_complex(x).exp().abs(),),
    (lambda x: torch.cat([view_as_complex(x)] * 2).real,),
    (lambda x: view_as_complex(x)[torch.tensor([1, 0])].real,),
    (lambda x: view_as_complex(x).t().reshape(-1).real,),
    (lambda x: torch.ones_like(view_as_complex(x)).real,),
    (lambda x: (view_as_complex(x) * x[..., 0].double() * 1j).real,),
    (in_a_branch,),
    (in_a_loop,),
    (in_place,),
)
def test_other_uses_go_to_torch(program, arguments):
    ours, theirs = randn(3, 4, 2), randn(3, 4, 2)
    torch.testing.assert_close((lw.script(program)(ours), ours), (program(theirs), theirs))


def test_an_attribute_may_hold_one():
    compiled, eager = lw.script(Keeper()), Keeper()
    for _ in range(2):
        torch.testing.assert_close(compiled(randn(8)), eager(randn(8)))


def test_a_result_is_blamed_on_what_made_it():
    compiled = lw.script(lambda x: torch.fft.rfft(x)[1:] * 2)
    assert "fft_rfft" in str(lw.explain(compiled, randn(8)).fallbacks[0])


def test_a_conjugate_cannot_be_viewed_as_real():
    with pytest.raises(RuntimeError):
        lw.script(lambda x: view_as_real(view_as_complex(x).conj()))(randn(3, 2))


def test_gradients():
    def program(x):
        return torch.fft.rfft(x).abs().sum() + x.sum()

    x = randn(3, 8).requires_grad_()
    results = lw.script(program)(x), program(x)
    torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in results))
