import pytest
import torch
from operator_cases import assert_same, cases, pairs, randn, without_torch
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


def noise(*shape, dtype=torch.float64):
    return view_as_complex(randn(*shape, 2, dtype=dtype)).clone()


def in_a_branch(z):
    return z if z.real.sum() > 0 else z * z


def in_a_loop(z):
    seen = [z]
    while z.abs().sum() < 100:
        z = z * (2 + 1j)
        seen.append(z)
    return z, seen, torch.stack(seen)


def in_place(z, w):
    z *= w
    z[0] = 1j
    z.conj()[1:, 1] += w[0]
    z[torch.tensor([2, 0]), 2] = w[:2]
    return z, z.real, z[1].conj()


def moved(z, w):
    padded = torch.nn.functional.pad(torch.cat([z, w.real[None]]), (1, 2))
    picked = z[torch.tensor([1, 0])], torch.where(z.real > 0, z, 2j), z.t().reshape(-1)
    return padded.roll(1, 0).flip(1), picked, z.sum(0), z.conj().mean()


def products(a, b):
    return a @ b.mH, torch.einsum("ij,kj->ki", a, b), torch.vdot(a[0], b[0])


def norms(z):
    of_matrix = [torch.linalg.norm(z, p) for p in (None, "fro", 1, -torch.inf)]
    return z.norm(), z.norm(3, 1), torch.linalg.vector_norm(z.conj(), dim=0), of_matrix


def made(x):
    z = torch.zeros(3, dtype=torch.complex128) + torch.tensor([1j, 2, 3 - 1j])
    return z, x.to(torch.complex64), torch.full_like(z, 2j), x.double() * 1j, x.long() + 1j


@pytest.mark.slow
@cases(
    (in_a_branch, noise(3, 4)),
    (in_a_loop, noise(3, 4)),
    (in_place, noise(3, 4), noise(4)),
    (moved, noise(3, 4), noise(4)),
    (products, noise(6, 9), noise(7, 9)),
    (made, randn(3)),
    (norms, noise(3, 4)),
    (lambda z, w: (z.conj().trace(), z.diff(2), torch.kron(z, w)), noise(3, 4), noise(2)),
    (lambda z, w: (z / w, z**w, z**2, z**-0.5, z**1.5, 2**z, z == w), noise(3, 5).t(), noise(3)),
    (lambda z, w: (z * w[0], w - z), noise(3, dtype=torch.float32), noise(3)),
)
def test_complex_arguments_and_results(program, arguments):
    assert_same(program, arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_zeros_infinities_and_nans(dtype):
    def program(z):
        results = z.exp(), z.log(), z.sqrt(), 1.5 + z, z * 2, z / z.flip(0), 2 / z
        power = view_as_real(z.to(torch.complex128) ** 1.5)
        return [view_as_real(x) for x in results], power, z.isnan(), z.isinf(), z.isfinite()

    assert_same(program, [torch.complex(*pairs(dtype=dtype))])


def test_a_result_is_the_argument_or_a_view_of_it():
    z = noise(3)
    same, real, conjugate = lw.script(lambda z: (z.to(z.dtype), z.real, z.conj()))(z)
    z += 1j + 1
    assert same is z and conjugate.is_conj()
    assert torch.equal(real, z.real) and torch.equal(conjugate, z.conj())


def test_a_conjugate_argument_is_not_taken_for_a_plain_one(each_binding):
    compiled, z = lw.script(lambda z: z * 1j), noise(3)
    for argument in (z, z.conj(), z, z.conj()):
        torch.testing.assert_close(compiled(argument), argument * 1j)


def test_a_fallback_takes_and_gives_them():
    def program(z, flip):
        return (z * 2).tan() * 1j + z.conj().tan() + (z.conj() if flip else z).tan()

    compiled, z = lw.script(program), noise(3)
    for flip in (False, False, True, True, False):
        torch.testing.assert_close(compiled(z, flip), program(z, flip))


class Filter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("response", noise(5))

    def forward(self, z):
        return torch.fft.ifft(torch.fft.fft(z) * self.response), z[1:].imag


def test_a_file_with_a_complex_weight_runs_without_torch(tmp_path):
    model, z = Filter(), noise(2, 5)
    torch.testing.assert_close(without_torch(model, (z,), tmp_path), model(z))


class Keeper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(())

    def forward(self, x):
        previous, self.last = self.last, torch.fft.rfft(x)
        return previous.abs()


@cases(
    (lambda z: z.conj().imag,),
    (lambda z: z.tanh() + z.prod(),),
    (lambda z: torch.linalg.norm(z, 2) + z.norm("nuc"),),
    (lambda z: z.mul_(z.conj()),),
    (lambda z: (z if z.real.sum() > 0 else z.conj()) * 2,),
    (lambda z: z * z[0, 0].item(),),
)
def test_other_uses_go_to_torch(program, arguments):
    compiled = lw.script(program)
    for _ in range(2):
        ours, theirs = noise(3, 4), noise(3, 4)
        torch.testing.assert_close((compiled(ours), ours), (program(theirs), theirs))


def test_an_attribute_may_hold_one():
    compiled, eager = lw.script(Keeper()), Keeper()
    for _ in range(2):
        torch.testing.assert_close(compiled(randn(8)), eager(randn(8)))


def test_a_conjugate_cannot_be_viewed_as_real():
    with pytest.raises(RuntimeError):
        lw.script(lambda x: view_as_real(view_as_complex(x).conj()))(randn(3, 2))


def spectral_layer(x, weight):
    modes = torch.einsum("bik,iok->bok", torch.fft.rfft(x)[..., :3], weight)
    padded = torch.zeros(2, 4, 7, dtype=modes.dtype)
    padded[..., :3] = modes
    return torch.fft.irfft(padded)


def masked(x, window):
    z = torch.stft(x, 16, 4, window=window, return_complex=True)
    return torch.istft(z * z.abs().sigmoid(), 16, 4, window=window)


def evolved(z, w):
    for _ in range(20):
        z = z * (0.1j * w).exp() + 0.01 * z.roll(1).conj()
    return z


def gradients(program, arguments, order):
    leaves = [x.clone().requires_grad_() for x in arguments]
    results = [program(*leaves)]
    for n in range(order):
        loss = sum((y * (2 + 1j)).real.sin().sum() for y in results)
        results = torch.autograd.grad(loss, leaves, create_graph=n + 1 < order)
    return results


REAL = torch.float64


@pytest.mark.slow
@cases(
    (spectral_layer, randn(2, 3, 12, dtype=REAL), noise(3, 4, 3)),
    (masked, randn(40, dtype=REAL), randn(16, dtype=REAL).abs() + 1),
    (evolved, noise(5), randn(5, dtype=REAL)),
    (lambda z, w: (z / w).log().sqrt() ** 1.5 + z.angle() * w.abs(), noise(3, 4), noise(4)),
    (lambda z: z.exp().abs() + z.angle(), torch.tensor([0j, 2, -1, 1j], dtype=torch.complex128)),
    (lambda r, t: torch.polar(r, t).imag, randn(3, 4, dtype=REAL), randn(4, dtype=REAL)),
    (lambda z: torch.fft.fft2(z, (5, 131)), noise(4, 6)),
)
def test_gradients_are_native(program, arguments):
    compiled = lw.script(program)
    assert not lw.explain(compiled, *(x.clone().requires_grad_() for x in arguments)).fallbacks
    torch.testing.assert_close(gradients(compiled, arguments, 1), gradients(program, arguments, 1))


@cases(
    (lambda z: z.imag, noise(3)),
    (lambda z: (z * z).conj(), noise(3)),
    (lambda z, w: (z**w).abs(), noise(3), noise(3)),
    (lambda z: torch.fft.irfft(z * z.conj()), noise(3)),
)
@pytest.mark.parametrize("order", [1, 2])
def test_other_gradients_are_right(program, arguments, order):
    ours, theirs = (gradients(f, arguments, order) for f in (lw.script(program), program))
    torch.testing.assert_close(ours, theirs)
