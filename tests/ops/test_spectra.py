import pytest
import torch
from operator_cases import assert_same, assert_same_error, cases, randn
from torch import fft, view_as_real

import lampwork as lw


def signal(*shape):
    return randn(*shape, dtype=torch.float64)


def stft(x, window):
    z = torch.stft(x, 32, 7, 20, window, normalized=True, return_complex=True)
    return z.abs().pow(2), view_as_real(z)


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


def test_awkward_and_varying_lengths_go_to_torch():
    compiled = lw.script(lambda x: fft.rfft(x).abs())
    for n in (101, 16, 24):
        torch.testing.assert_close(compiled(signal(n)), fft.rfft(signal(n)).abs())
    assert lw.explain(compiled, signal(101)).fallbacks


def test_a_signal_of_varying_length():
    compiled, window = lw.script(stft), signal(20)
    for n in (99, 140, 61):
        torch.testing.assert_close(compiled(signal(2, n), window), stft(signal(2, n), window))
    assert not lw.explain(compiled, signal(2, 61), window).fallbacks


def test_a_real_expanded_spectrum_gives_eagers_strides():
    assert_same(lambda x: fft.irfft(x.expand(5, 6, 7)), [randn(6, 7)])
