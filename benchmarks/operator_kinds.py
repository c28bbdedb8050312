"""Time random, complex, Fourier, linear algebra and other operators beside eager, at a small size
and a large one: python operator_kinds.py [KIND...]

The ratio is eager's time over lampwork's. The kind `detection` needs torchvision.
"""

import sys
import warnings

import torch
import torch.nn.functional as F
from operators import best_times
from torch import fft, linalg, special

import lampwork as lw

SECONDS = 0.15  # For each engine, in each case.


def uniform(n):
    return [torch.rand(n, 100) * 0.9 + 0.05]


def complex_rows(n):
    return [torch.randn(n, 100, dtype=torch.complex64)]


def signals(n):
    return [torch.randn(8, n)]


def matrices(size):
    a = torch.randn(*size, size[-1])
    return [a @ a.mT + torch.eye(size[-1]) * size[-1]]


def scene(n):
    corners = torch.rand(n, 2) * 48
    boxes = torch.cat([corners, corners + 2 + torch.rand(n, 2) * 14], 1)
    return [boxes, torch.rand(n), torch.randn(1, 32, 64, 64)]


def labelled(n):
    return [torch.randn(n, 100), torch.randint(1, 100, (n, 20))]


def spectrogram(x):
    return torch.stft(x, 64, window=torch.hann_window(64), return_complex=True)


def ctc(x, labels):
    scores = x.log_softmax(1).expand(50, -1, -1)
    return F.ctc_loss(scores, labels, [50] * len(x), [20] * len(x))


def detection():
    from torchvision import ops

    def deformed(boxes, scores, image):
        part = image[:, :, : 4 + len(boxes) // 20]
        return ops.deform_conv2d(
            part, part[:, :18], image.view(-1)[:9216].view(32, 32, 3, 3), padding=1
        )

    return {
        "nms": lambda boxes, scores, image: ops.nms(boxes, scores, 0.5),
        "roi_align": lambda boxes, scores, image: ops.roi_align(image, [boxes], 7, 1.0, 2),
        "deform_conv2d": deformed,
    }


# What makes the arguments, the small and the large size, and the programs.
KINDS = {
    "random": (uniform, (1, 10_000), lambda: {
        "rand": lambda x: torch.rand_like(x),
        "randn": lambda x: torch.randn_like(x),
        "randint": lambda x: torch.randint_like(x, 1000),
        "randperm": lambda x: torch.randperm(x.numel()),
        "bernoulli": lambda x: x.bernoulli(),
        "dropout": lambda x: F.dropout(x, 0.1),
        "multinomial": lambda x: x.multinomial(1),
        "poisson": lambda x: torch.poisson(x),
    }),
    "complex": (complex_rows, (1, 10_000), lambda: {
        "mul": lambda z: z * z,
        "abs": lambda z: z.abs(),
        "exp": lambda z: z.exp(),
        "polar": lambda z: torch.polar(z.real, z.imag),
        "matmul": lambda z: z @ z[:100].mH,
    }),
    "fourier": (signals, (256, 65_536), lambda: {
        "rfft": lambda x: fft.rfft(x),
        "fft": lambda x: fft.fft(x),
        "irfft": lambda x: fft.irfft(x, x.shape[1]),
        "odd length": lambda x: fft.rfft(x[:, 5:]),
        "fft2": lambda x: fft.fft2(x.view(8, -1, 256)),
        "stft": spectrogram,
    }),
    "algebra": (matrices, ((256, 4), (1, 128)), lambda: {
        "solve": lambda a: linalg.solve(a, a[..., :2]),
        "cholesky": lambda a: linalg.cholesky(a),
        "lu": lambda a: linalg.lu_factor(a),
        "qr": lambda a: linalg.qr(a),
        "eigh": lambda a: linalg.eigh(a),
        "svd": lambda a: linalg.svd(a),
        "lstsq": lambda a: linalg.lstsq(a, a[..., :2]),
        "matrix_exp": lambda a: linalg.matrix_exp(a / 100),
    }),
    "special": (uniform, (1, 10_000), lambda: {
        "digamma": lambda x: x.digamma(),
        "erfinv": lambda x: x.erfinv(),
        "i0": lambda x: x.i0(),
        "j0": lambda x: special.bessel_j0(x * 9),
        "k1": lambda x: special.modified_bessel_k1(x * 9),
        "legendre": lambda x: special.legendre_polynomial_p(x, 6),
        "chebyshev by tensor": lambda x: special.chebyshev_polynomial_t(x, x[0] * 12),
        "frexp": lambda x: x.frexp(),
    }),
    "other": (labelled, (2, 2_000), lambda: {
        "embedding_bag": lambda x, labels: F.embedding_bag(labels % len(x), x),
        "ctc_loss": ctc,
        "histc": lambda x, labels: x.histc(),
        "mode": lambda x, labels: labels.mode(),
        "unique rows": lambda x, labels: labels[:, :3].unique(dim=0),
        "gradient": lambda x, labels: torch.gradient(x),
        "masked mean": lambda x, labels: torch.masked.mean(x, 1, mask=x > 0),
        "view(dtype)": lambda x, labels: x.view(torch.int32) >> 23,
    }),
    "detection": (scene, (20, 1_000), detection),
}  # fmt: skip


def ratio(program, arguments):
    compiled = lw.script(program)
    for _ in range(2):  # A program that calls torch is compiled at its second call.
        compiled(*arguments)
    eager, ours = (best_times([f], arguments, SECONDS)[0] for f in (program, compiled))
    return f"{eager / ours:6.2f}x{'*' if lw.explain(compiled, *arguments).fallbacks else ' '}"


def main():
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    print("A star marks a case that runs on torch.")
    for kind in sys.argv[1:] or [*KINDS][:-1]:
        make, sizes, programs = KINDS[kind]
        for name, program in programs().items():
            print(f"{kind:10}{name:20}", *(ratio(program, make(n)) for n in sizes), flush=True)


if __name__ == "__main__":
    main()
