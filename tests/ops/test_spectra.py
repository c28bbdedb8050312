import pytest
import torch
from operator_cases import assert_same, assert_same_error, cases, randn, without_torch
from torch import fft, view_as_real

import lampwork as lw


def signal(*shape):
    return randn(*shape, dtype=torch.float64)


def stft(x, window):
    z = torch.stft(x, 32, 7, 20, window, normalized=True, return_complex=True)
    return z.abs().pow(2), view_as_real(z)


@pytest.mark.slow
@cases(
    *[(lambda x: view_as_real(fft.rfft(x)), signal(3, n)) for n in (2, 15, 64, 400)],
    (lambda x: fft.rfft(x, n=128, dim=0, norm="ortho").abs(), signal(75, 2, 3)),
    (lambda x: fft.rfft(x.mT, n=6).angle(), signal(2, 9, 3)),
    (lambda x: (fft.fft(x, norm="forward").imag, fft.ifft(x, 12).angle()), signal(2, 45)),
    (lambda x: view_as_real(fft.ifft(fft.fft(torch.view_as_complex(x)).conj())), signal(2, 60, 2)),
    *[
        (lambda x, n: fft.irfft(torch.view_as_complex(x), n), signal(33, 2), n)
        for n in (None, 35, 96)
    ],
    (lambda x, h: fft.irfft(fft.rfft(x) * fft.rfft(h, 48)), signal(3, 48), signal(5)),
    (stft, signal(2, 99), signal(20)),
    (
        lambda x: torch.stft(x, 16, None, 10, center=False, onesided=False, return_complex=False),
        signal(50),
    ),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_same_as_eager(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda x: fft.rfft(x, n=0).abs(), randn(4)),
    (lambda x: fft.rfft(x, norm="odd").abs(), randn(4)),
    (lambda x: fft.rfft(x, dim=2).abs(), randn(4)),
    (lambda x: torch.stft(x, 8, window=x[:3], return_complex=True).abs(), randn(40)),
    (lambda x: torch.stft(x, 8, window=x[:8]).abs(), randn(40)),
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)


def test_as_accurate_as_eager():
    def program(x):
        return view_as_real(fft.rfft(x))

    x = randn(4, 1024)
    ours, eager = ((f(x) - program(x.double())).norm() for f in (lw.script(program), program))
    assert ours < 1.5 * eager


def spectrum(*shape):
    return torch.view_as_complex(signal(*shape, 2))


def round_trip(x, window, length):
    z = torch.stft(x, 16, 5, 12, window, normalized=True, return_complex=True)
    return torch.istft(z, 16, 5, 12, window, normalized=True, length=length)


@pytest.mark.slow
@cases(
    *[(lambda x: (fft.rfft(x), fft.irfft(x, x.size(1))), signal(2, n)) for n in (1, 37, 262)],
    (lambda z: fft.ifft(z, 131, 0), spectrum(100, 2)),
    (lambda x: (fft.rfft2(x), fft.ifftn(x, norm="ortho")), signal(6, 2, 5).transpose(0, 1)),
    (lambda z: (fft.irfft2(z, (7, 6), (2, 0)), fft.fftn(z, (-1, 3))), spectrum(3, 2, 5)),
    (lambda z: (fft.hfft(z), fft.hfft2(z.conj(), norm="forward")), spectrum(4, 5)),
    (lambda x: (fft.ihfft(x), fft.ihfftn(x)), signal(4, 6)),
    (lambda n: (fft.fftfreq(n, 0.5), fft.rfftfreq(n + 1, dtype=torch.float64)), 6),
    (lambda z: torch.stft(z, 8, 3, center=False, window=z[:8].abs()), spectrum(20)),
    (round_trip, signal(2, 50), signal(12).abs() + 1, 47),
    (round_trip, signal(50), torch.arange(1.0, 13), 47),
    (
        lambda z, w: torch.istft(z, 12, 1, window=w, return_complex=True),
        spectrum(12, 5),
        signal(12),
    ),
)
def test_every_length_and_rank(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda z: fft.rfft(z), spectrum(4)),
    (lambda x: fft.fftn(x, dim=(0, -2)), signal(4, 2)),
    (lambda x: fft.irfft2(x), signal(4, 1)),
    (lambda z, w: torch.istft(z, 8, 4, window=w * 0), spectrum(5, 3), signal(8)),
)
def test_more_errors(program, arguments):
    assert_same_error(program, arguments)


def test_varying_lengths():
    compiled = lw.script(lambda x: (fft.rfft(x), fft.rfft(x, 32)))
    for n in (10, 16, 24):
        torch.testing.assert_close(
            compiled(signal(n)), (fft.rfft(signal(n)), fft.rfft(signal(n), 32))
        )
    assert not lw.explain(compiled, signal(24)).fallbacks


def test_a_long_transform_runs_without_torch(tmp_path):
    x = signal(1 << 15)
    torch.testing.assert_close(without_torch(lambda x: fft.rfft(x), (x,), tmp_path), fft.rfft(x))


def test_a_signal_of_varying_length():
    compiled, window = lw.script(stft), signal(20)
    for n in (99, 140, 61):
        torch.testing.assert_close(compiled(signal(2, n), window), stft(signal(2, n), window))
    assert not lw.explain(compiled, signal(2, 61), window).fallbacks


def test_a_real_expanded_spectrum_gives_eagers_strides():
    assert_same(lambda x: fft.irfft(x.expand(5, 6, 7)), [randn(6, 7)])


def test_a_long_real_signal():
    def program(x, z):
        return fft.rfft(x, norm="ortho"), fft.irfft(z, norm="ortho")

    assert_same(program, [randn(2, 8192), torch.view_as_complex(randn(2, 4097, 2))])
