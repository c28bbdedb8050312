"""Time quantized models beside TorchScript: python quantized.py [NAME ...]

Each is traced by `torch.jit`, frozen and saved, and the same archive is then loaded by both. The
last figures are for `lw.freeze` on the live module. The image models need torchvision. Their
weights are random, which changes no time.
"""

import argparse
import io
import warnings
from functools import partial

import torch
from operators import best_times
from torch import nn
from torch.ao import quantization

import lampwork as lw

SECONDS = 0.4


def image_model(name):
    from torchvision.models import quantization as models

    model = getattr(models, name)(num_classes=1000).eval()
    image = torch.randn(1, 3, 224, 224)
    model.fuse_model()
    model.qconfig = quantization.get_default_qconfig()
    quantization.prepare(model, inplace=True)(image)
    return quantization.convert(model), image


def dynamic(make, *shape):
    return quantization.quantize_dynamic(nn.Sequential(*make()).eval()), torch.randn(shape)


def mlp(width):
    return nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.LayerNorm(width)


IMAGE_MODELS = ("mobilenet_v2", "mobilenet_v3_large", "shufflenet_v2_x1_0", "resnet18", "resnet50")
MODELS = {
    **{name: partial(image_model, name) for name in IMAGE_MODELS},
    "mlp_1x64": partial(dynamic, partial(mlp, 64), 1, 64),
    "mlp_1x768": partial(dynamic, partial(mlp, 768), 1, 768),
    "mlp_128x768": partial(dynamic, partial(mlp, 768), 128, 768),
    "lstm_50x1x256": partial(dynamic, lambda: [nn.LSTM(256, 256, 2)], 50, 1, 256),
    "gru_50x16x512": partial(dynamic, lambda: [nn.GRU(512, 512)], 50, 16, 512),
}


def archive_of(name):
    torch.manual_seed(0)
    model, example = MODELS[name]()
    traced = torch.jit.freeze(torch.jit.trace(model, example, check_trace=False))
    torch.jit.save(traced, file := io.BytesIO())
    return model, file.getvalue(), example


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS, help=", ".join(MODELS))
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    for name in parser.parse_args().names:
        live, archive, example = archive_of(name)
        loaded = [load(io.BytesIO(archive)) for load in (torch.jit.load, lw.load)]
        times = []
        for model in (*loaded, lw.freeze(live)):
            model(example)
            times += best_times([model], [example], SECONDS)
        theirs, *ours = times
        figures = "".join(f"{spent * 1e3:9.3f} ms{theirs / spent:7.2f}x" for spent in ours)
        print(f"{name:20}{theirs * 1e3:9.3f} ms{figures}", flush=True)


if __name__ == "__main__":
    main()
