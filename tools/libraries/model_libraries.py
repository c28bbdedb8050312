"""The first example from the documentation of libraries of models, at small sizes."""

import torch
from torch import Tensor, nn

from libraries.case import case
from libraries.other_fields import Calling, pictures
from libraries.torchscript_users import backbone, photos

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}


def sentences():
    return [
        (torch.randint(50, (2, n)), (torch.arange(n) < torch.tensor([[n], [4]])).long())
        for n in (6, 9)
    ]


@case()
def transformers_bert():
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(**SMALL))
    return Calling(model, lambda model, ids, mask: model(ids, mask).pooler_output), sentences()


@case()
def transformers_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(**SMALL))
    return Calling(
        model, lambda model, ids, mask: model(ids, attention_mask=mask).logits
    ), sentences()


@case(lacks=("ships",))
def diffusers_unet():
    from diffusers import UNet2DModel

    model = UNet2DModel(
        sample_size=8,
        layers_per_block=1,
        block_out_channels=(8, 8),
        norm_num_groups=2,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
    )
    return Calling(model, lambda model, x, t: model(x, t).sample), [
        (torch.randn(n, 3, 8, 8), torch.tensor(7)) for n in (2, 3)
    ]


@case()
def vit_classifier():
    from vit_pytorch import ViT

    model = ViT(image_size=16, patch_size=4, num_classes=5, dim=16, depth=1, heads=2, mlp_dim=32)
    return model, pictures((2, 16), (3, 16))


@case(way="trace")
def efficientnet_classifier():
    from efficientnet_pytorch import EfficientNet
    from efficientnet_pytorch.utils import get_model_params

    blocks, settings = get_model_params("efficientnet-b0", {"image_size": 32, "num_classes": 5})
    return EfficientNet(blocks[:2], settings), pictures((2, 32), (3, 32))


@case()
def tcn_forecast():
    from pytorch_tcn import TCN

    return TCN(4, [8, 8], kernel_size=3), [(torch.randn(2, 4, n),) for n in (20, 33)]


@case()
def ncps_liquid_network():
    from ncps.torch import CfC

    return CfC(4, 8), [(torch.randn(2, n, 4),) for n in (6, 9)]


class Spiking(nn.Module):
    def __init__(self):
        import snntorch

        super().__init__()
        self.linear, self.neuron = nn.Linear(4, 8), snntorch.Leaky(beta=0.9)

    def forward(self, x):
        potential, spikes = self.neuron.init_leaky(), []
        for step in range(x.size(0)):
            spike, potential = self.neuron(self.linear(x[step]), potential)
            spikes.append(spike)
        return torch.stack(spikes), potential


@case(lacks=("whole", "ships"))
def snntorch_spikes():
    return Spiking(), [(torch.rand(n, 2, 4),) for n in (6, 9)]


@case()
def kinematics_arm():
    import pytorch_kinematics as pk
    from pytorch_kinematics.frame import Frame, Joint, Link

    root = parent = Frame("base", Link("base"))
    for n, axis in enumerate([(0.0, 0.0, 1.0), (0.0, 1.0, 0.0)]):
        joint = Joint(f"joint{n}", pk.Transform3d(pos=[0.0, 0.1, 0.3]), "revolute", axis)
        parent.add_child(parent := Frame(f"link{n}", Link(f"link{n}"), joint))
    chain = pk.SerialChain(pk.Chain(root), "link1")

    def reach(angles: Tensor):
        return chain.forward_kinematics(angles).get_matrix()

    return reach, [(torch.randn(n, 2),) for n in (4, 9)]


@case()
def nnaudio_mel():
    from nnAudio.features import MelSpectrogram

    return MelSpectrogram(8000, n_fft=64, n_mels=8, hop_length=16), [
        (torch.randn(2, n),) for n in (256, 301)
    ]


@case()
def rtdl_tabular_transformer():
    from rtdl_revisiting_models import FTTransformer

    model = FTTransformer(
        n_cont_features=3,
        cat_cardinalities=[4, 7],
        d_out=1,
        **FTTransformer.get_default_kwargs(n_blocks=1),
    )
    return model, [(torch.randn(n, 3), torch.randint(4, (n, 2))) for n in (4, 9)]


@case()
def tabnet_classifier():
    from pytorch_tabnet.tab_network import TabNet

    model = TabNet(6, 2, n_steps=2, group_attention_matrix=torch.eye(6), cat_emb_dim=[])
    return model, [(torch.randn(n, 6),) for n in (4, 9)]


@case()
def conformer_block():
    from conformer import ConformerBlock

    return ConformerBlock(dim=16, dim_head=8, heads=2, conv_kernel_size=5), [
        (torch.randn(2, n, 16),) for n in (6, 9)
    ]


@case(lacks=("whole",))
def metric_triplet_loss():
    from pytorch_metric_learning.losses import TripletMarginLoss

    return TripletMarginLoss(), [(torch.randn(n, 8), torch.arange(n) % 3) for n in (6, 9)]


@case()
def egnn_layer():
    from egnn_pytorch import EGNN

    return EGNN(dim=8, num_nearest_neighbors=3), [
        (torch.randn(1, n, 8), torch.randn(1, n, 3)) for n in (6, 9)
    ]


@case()
def mamba_scan():
    from mambapy.mamba import Mamba, MambaConfig

    return Mamba(MambaConfig(d_model=8, n_layers=1)), [(torch.randn(n, 8, 8),) for n in (2, 3)]


@case()
def unmix_separator():
    from openunmix.model import OpenUnmix

    return OpenUnmix(nb_bins=17, hidden_size=8, nb_layers=1), [
        (torch.rand(1, 2, 17, n),) for n in (6, 9)
    ]


@case()
def quantize_codebook():
    from vector_quantize_pytorch import VectorQuantize

    return VectorQuantize(dim=8, codebook_size=16), [(torch.randn(1, n, 8),) for n in (6, 9)]


@case(lacks=("ships",))
def cde_interpolation():
    import torchcde

    def interpolate(x: Tensor, t: Tensor):
        return torchcde.CubicSpline(
            torchcde.hermite_cubic_coefficients_with_backward_differences(x)
        ).evaluate(t)

    return interpolate, [(torch.randn(2, n, 3), torch.rand(4) * 5) for n in (6, 9)]


@case()
def metrics_accuracy():
    from torchmetrics.functional import accuracy, r2_score

    def scores(logits: Tensor, labels: Tensor):
        return accuracy(logits, labels, task="multiclass", num_classes=4), r2_score(
            logits[:, 0], logits[:, 1]
        )

    return scores, [(torch.randn(n, 4), torch.randint(4, (n,))) for n in (6, 9)]


@case(lacks=("whole", "ships"))
def vision_v2_preprocess():
    from torchvision.transforms import v2

    model = v2.Compose(
        [
            v2.Resize(24),
            v2.CenterCrop(16),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.5] * 3, [0.2] * 3),
        ]
    )
    return model, [
        (torch.randint(256, (3, h, w), dtype=torch.uint8),) for h, w in ((30, 40), (48, 36))
    ]


@case(lacks=("fast",))
def vision_v2_resize():
    from torchvision.transforms import v2

    return v2.Resize([24]), [(torch.rand(3, h, w),) for h, w in ((30, 40), (48, 36))]


@case(way="trace")
def vision_faster_rcnn():
    from torchvision.models.detection import FasterRCNN, anchor_utils
    from torchvision.ops import MultiScaleRoIAlign

    model = FasterRCNN(
        backbone(32), num_classes=3, min_size=128, max_size=160,
        rpn_anchor_generator=anchor_utils.AnchorGenerator(((16, 32, 64),), ((0.5, 1.0, 2.0),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 7, 2),
        rpn_pre_nms_top_n_test=100, rpn_post_nms_top_n_test=20, box_detections_per_img=6,
    )  # fmt: skip
    return model, photos()
