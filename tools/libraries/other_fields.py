"""Examples from the documentation and tests of libraries in other fields, at small sizes."""

import torch
from torch import Tensor, nn

from libraries.case import case


class Calling(nn.Module):
    """Holds a library's module whose users call something other than its `forward`."""

    def __init__(self, module, use):
        super().__init__()
        self.module, self.use = module, use

    def forward(self, *args):
        return self.use(self.module, *args)


def pictures(*sizes):
    return [(torch.rand(batch, 3, side, side),) for batch, side in sizes]


def pairs_of_pictures():
    return [(torch.rand(n, 3, 24, w), torch.rand(n, 3, 24, w)) for n, w in ((2, 24), (3, 30))]


# Images


@case()
def timm_transformer():
    import timm

    sizes = {"img_size": 32, "depth": 1, "embed_dim": 24, "num_classes": 5}
    return timm.create_model("vit_tiny_patch16_224", **sizes), pictures((2, 32), (3, 32))


@case(way="trace")
def segmentation_unet():
    import segmentation_models_pytorch as smp

    model = smp.Unet("resnet18", encoder_depth=2, encoder_weights=None, decoder_channels=(8, 4))
    return model, pictures((1, 16), (1, 24))


@case()
def msssim_similarity():
    from pytorch_msssim import SSIM

    return SSIM(data_range=1, size_average=True, channel=3), pairs_of_pictures()


@case()
def piq_gradient_similarity():
    import piq

    return piq.GMSDLoss(data_range=1.0), pairs_of_pictures()


# Sequences


@case()
def einops_layers():
    from einops.layers.torch import Rearrange, Reduce

    model = nn.Sequential(
        nn.Conv2d(3, 6, kernel_size=5),
        Reduce("b c (h h2) (w w2) -> b c h w", "max", h2=2, w2=2),
        Rearrange("b c h w -> b (c h w)"),
        nn.Linear(6 * 4 * 4, 10),
    )
    return model, pictures((2, 12), (3, 12))


@case()
def rotary_embedding():
    from rotary_embedding_torch import RotaryEmbedding

    model = Calling(RotaryEmbedding(dim=8), lambda rotary, q: rotary.rotate_queries_or_keys(q))
    return model, [(torch.randn(1, 2, n, 16),) for n in (12, 7)]


@case()
def crf_likelihood():
    from torchcrf import CRF

    return CRF(5), [(torch.randn(n, 2, 5), torch.randint(5, (n, 2))) for n in (6, 9)]


@case()
def entmax_attention():
    from entmax import entmax15, sparsemax

    def weights(x: Tensor):
        return sparsemax(x, dim=-1), entmax15(x, dim=-1)

    return weights, [(torch.randn(3, n),) for n in (6, 9)]


# Sound


@case(lacks=("whole",))
def julius_resampling():
    import julius

    model = nn.Sequential(julius.ResampleFrac(10, 7), julius.LowPassFilter(0.1))
    return model, [(torch.randn(2, 2, n),) for n in (256, 301)]


@case(way="trace")
def asteroid_filterbank():
    from asteroid_filterbanks import make_enc_dec

    model = nn.Sequential(*make_enc_dec("stft", n_filters=16, kernel_size=16, stride=8))
    return model, [(torch.randn(2, 1, n),) for n in (256, 304)]


@case()
def auraloss_spectral_loss():
    import auraloss

    loss = auraloss.freq.MultiResolutionSTFTLoss([64, 32], [16, 8], [48, 24])
    return loss, [(torch.rand(2, 1, n), torch.rand(2, 1, n)) for n in (256, 301)]


# Motion and control


@case(lacks=("ships",))
def roma_rotations():
    import roma

    def convert(rotvec: Tensor):
        q = roma.rotvec_to_unitquat(rotvec)
        motion = roma.Rigid(roma.unitquat_to_rotmat(q), rotvec)
        return roma.unitquat_to_euler("xyz", q, degrees=True), motion.inverse().to_homogeneous()

    return convert, [(torch.randn(n, 3, 3),) for n in (2, 5)]


class Spiral(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, t, y):
        return self.net(y**3)


@case()
def diffeq_runge_kutta():
    from torchdiffeq import odeint

    model = Calling(Spiral(), lambda slope, start, t: odeint(slope, start, t, method="rk4"))
    return model, [(torch.randn(n, 2), torch.linspace(0, 1, 3)) for n in (2, 5)]


@case(way="trace")
def baselines_policy():
    from stable_baselines3 import PPO

    policy = PPO("MlpPolicy", "Pendulum-v1", device="cpu").policy
    model = Calling(policy, lambda policy, seen: policy(seen, deterministic=True))
    return model, [(torch.randn(n, 3),) for n in (2, 5)]


# Densities


@case()
def nflows_density():
    from nflows import distributions, flows, transforms

    steps = [
        transforms.MaskedAffineAutoregressiveTransform(features=2, hidden_features=4),
        transforms.RandomPermutation(features=2),
    ]
    flow = flows.Flow(transforms.CompositeTransform(steps), distributions.StandardNormal([2]))
    return Calling(flow, lambda flow, x: flow.log_prob(x)), [(torch.randn(n, 2),) for n in (6, 9)]


@case()
def zuko_density():
    import zuko

    flow = zuko.flows.NSF(3, 5, transforms=1, hidden_features=[8])
    model = Calling(flow, lambda flow, x, context: flow(context).log_prob(x))
    return model, [(torch.randn(n, 3), torch.randn(n, 5)) for n in (6, 9)]
