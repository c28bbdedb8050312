"""Examples from the documentation of libraries for signals, geometry, tables and more."""

import torch
from torch import Tensor, nn

from libraries.case import case
from libraries.other_fields import Calling, pairs_of_pictures, pictures


@case(lacks=("whole", "ships", "fast"))
def x_transformers_decoder():
    from x_transformers import Decoder, TransformerWrapper

    layers = Decoder(dim=16, depth=1, heads=2, attn_dim_head=8)
    model = TransformerWrapper(num_tokens=50, max_seq_len=32, attn_layers=layers)
    return model, [(torch.randint(50, (1, n)),) for n in (6, 9)]


@case()
def local_attention_window():
    from local_attention import LocalAttention

    model = LocalAttention(dim=8, window_size=4, causal=True, look_backward=1)
    return model, [tuple(torch.randn(3, n, 2, 8, 8)) for n in (2, 3)]


@case(lacks=("whole", "ships"))
def wavelet_decomposition():
    import ptwt

    def decompose(x: Tensor):
        return ptwt.wavedec(x, "haar", mode="zero", level=2)

    return decompose, [(torch.randn(n, 16),) for n in (2, 3)]


@case()
def factorisation_machine():
    from torchfm.model.dfm import DeepFactorizationMachineModel

    model = DeepFactorizationMachineModel([5, 7, 4], embed_dim=4, mlp_dims=(8,), dropout=0.2)
    return model, [(torch.randint(4, (n, 3)),) for n in (4, 9)]


@case()
def geomloss_energy_distance():
    from geomloss import SamplesLoss

    return SamplesLoss("energy"), [(torch.randn(n, 3), torch.randn(7, 3)) for n in (6, 9)]


@case(lacks=("whole", "ships", "fast"))
def gpytorch_kernel():
    from gpytorch.kernels import RBFKernel, ScaleKernel

    model = Calling(ScaleKernel(RBFKernel()), lambda kernel, a, b: kernel(a, b).to_dense())
    return model, [(torch.randn(n, 3), torch.randn(7, 3)) for n in (6, 9)]


@case()
def siren_field():
    from siren_pytorch import SirenNet

    model = SirenNet(dim_in=2, dim_hidden=8, dim_out=3, num_layers=2, final_activation=nn.Sigmoid())
    return model, [(torch.randn(n, 2),) for n in (6, 9)]


@case()
def cosine_transform():
    import torch_dct

    def smooth(x: Tensor):
        return torch_dct.idct(torch_dct.dct(x) * 0.5)

    return smooth, [(torch.randn(n, 16),) for n in (2, 3)]


@case()
def unfold_volume():
    from unfoldNd import UnfoldNd

    return UnfoldNd(2), [(torch.randn(n, 2, 4, 4, 4),) for n in (2, 3)]


@case()
def nbeats_forecast():
    from nbeats_pytorch.model import NBeatsNet

    model = NBeatsNet(nb_blocks_per_stack=1, hidden_layer_units=8)
    return model, [(torch.randn(n, 10),) for n in (2, 3)]


@case()
def focal_frequency():
    from focal_frequency_loss import FocalFrequencyLoss

    return FocalFrequencyLoss(loss_weight=1.0, alpha=1.0), pairs_of_pictures()


@case()
def mixer_classifier():
    from mlp_mixer_pytorch import MLPMixer

    model = MLPMixer(image_size=16, channels=3, patch_size=4, dim=8, depth=1, num_classes=5)
    return model, pictures((2, 16), (3, 16))
