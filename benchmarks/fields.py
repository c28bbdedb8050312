"""Programs of the main suite's three kinds, from other fields: python compare.py --suite fields"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workload import Inputs, Workload, randn


def cart_pole_return(state: Tensor, gains: Tensor) -> Tensor:
    x, speed, angle, spin = state.unbind(1)
    reward = torch.zeros_like(x)
    for _ in range(80):
        push = 10 * torch.tanh(torch.stack([x, speed, angle, spin], 1) @ gains)
        sine, cosine = angle.sin(), angle.cos()
        shared = (push + 0.05 * spin * spin * sine) / 1.1
        turn = (9.8 * sine - cosine * shared) / (0.5 * (4 / 3 - 0.1 * cosine * cosine / 1.1))
        x, speed = x + 0.005 * speed, speed + 0.005 * (shared - 0.05 * turn * cosine / 1.1)
        angle, spin = angle + 0.005 * spin, spin + 0.005 * turn
        reward = reward + cosine - 0.1 * x * x
    return reward


def conjugate_gradients(factor: Tensor, target: Tensor) -> Tensor:
    matrix = factor @ factor.t() / factor.size(1) + torch.eye(factor.size(0))
    x = torch.zeros_like(target)
    residual, direction = target, target
    size = residual.dot(residual)
    for _ in range(100):
        image = matrix @ direction
        step = size / direction.dot(image)
        x = x + step * direction
        residual = residual - step * image
        smaller = residual.dot(residual)
        if bool(smaller < 1e-10):
            break
        direction = residual + smaller / size * direction
        size = smaller
    return x


def soft_k_means(points: Tensor) -> Tensor:
    centres = points[:6]
    for _ in range(12):
        distances = (points[:, None] - centres).pow(2).sum(-1)
        shares = torch.softmax(-0.5 * distances, dim=1)
        centres = shares.t() @ points / shares.sum(0)[:, None]
    return centres


def leaky_neurons(currents: Tensor, synapses: Tensor) -> Tensor:
    potential = torch.zeros(currents.size(1))
    spikes = torch.zeros(currents.size(1))
    rates = torch.zeros(currents.size(1))
    for t in range(currents.size(0)):
        potential = 0.9 * potential * (1 - spikes) + currents[t] + 0.02 * (spikes @ synapses)
        spikes = torch.sigmoid(3 * (potential - 1))
        rates += spikes
    return rates / currents.size(0)


def smoothed_states(evidence: Tensor, transitions: Tensor) -> Tensor:
    moves = transitions.log_softmax(1)
    steps = evidence.size(0)
    forward = [evidence[0]]
    for t in range(1, steps):
        forward.append(torch.logsumexp(forward[-1][:, None] + moves, 0) + evidence[t])
    backward = torch.zeros_like(evidence)
    for t in range(steps - 2, -1, -1):
        backward[t] = torch.logsumexp(moves + evidence[t + 1] + backward[t + 1], 1)
    return (torch.stack(forward) + backward).softmax(1)


def american_put(spot: Tensor) -> Tensor:
    steps = 120
    up = math.exp(0.2 * math.sqrt(1 / steps))
    growth = math.exp(0.03 / steps)
    chance = (growth - 1 / up) / (up - 1 / up)
    prices = (100 + 10 * spot[:, None]) * up ** (2 * torch.arange(steps + 1) - steps)
    value = (100 - prices).clamp(min=0)
    for _ in range(steps):
        prices = prices[:, :-1] * up
        held = (chance * value[:, 1:] + (1 - chance) * value[:, :-1]) / growth
        value = torch.maximum(held, 100 - prices)
    return value[:, 0]


def page_rank(sources: Tensor, targets: Tensor) -> Tensor:
    pages = 500
    degree = torch.zeros(pages).index_add(0, sources, torch.ones(sources.size(0))).clamp(min=1)
    rank = torch.full([pages], 1 / pages)
    for _ in range(20):
        passed = torch.zeros(pages).index_add(0, targets, (rank / degree)[sources])
        rank = 0.15 / pages + 0.85 * passed
    return rank


def black_scholes(spot: Tensor, strike: Tensor, years: Tensor) -> Tensor:
    spread = 0.25 * years.sqrt()
    high = (torch.log(spot / strike) + (0.03 + 0.5 * 0.25**2) * years) / spread
    in_the_money = 0.5 + 0.5 * torch.erf(high / math.sqrt(2))
    exercised = 0.5 + 0.5 * torch.erf((high - spread) / math.sqrt(2))
    return spot * in_the_money - strike * torch.exp(-0.03 * years) * exercised


def haversine(here: Tensor, there: Tensor) -> Tensor:
    north = torch.sin((here[:, None, 0] - there[:, 0]) / 2)
    east = torch.sin((here[:, None, 1] - there[:, 1]) / 2)
    chord = north * north + here[:, None, 0].cos() * there[:, 0].cos() * east * east
    return 2 * 6371.0 * torch.asin(chord.sqrt())


def mixture_likelihood(x: Tensor, means: Tensor, log_scales: Tensor, logits: Tensor) -> Tensor:
    standard = (x[:, None] - means) * torch.exp(-0.3 * log_scales)
    density = (-0.5 * standard * standard - 0.3 * log_scales - 0.9189385).sum(-1)
    return torch.logsumexp(density + logits.log_softmax(0), dim=1)


def render_rays(density: Tensor, colour: Tensor, depth: Tensor) -> Tensor:
    opacity = 1 - torch.exp(-F.softplus(density) * depth.abs() * 0.1)
    clear = torch.cat([torch.ones_like(opacity[:, :1]), 1 - opacity[:, :-1] + 1e-10], 1)
    weights = opacity * clear.cumprod(1)
    return (weights[..., None] * colour.sigmoid()).sum(1)


def rgb_to_lab(image: Tensor) -> Tensor:
    linear = torch.where(image > 0.04045, ((image + 0.055) / 1.055) ** 2.4, image / 12.92)
    r, g, b = linear.unbind(1)
    xyz = torch.stack(
        [
            (0.4124 * r + 0.3576 * g + 0.1805 * b) / 0.95047,
            0.2126 * r + 0.7152 * g + 0.0722 * b,
            (0.0193 * r + 0.1192 * g + 0.9505 * b) / 1.08883,
        ],
        1,
    )
    curved = torch.where(xyz > 0.008856, xyz.clamp(min=0.008856) ** (1 / 3), 7.787 * xyz + 4 / 29)
    x, y, z = curved.unbind(1)
    return torch.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], 1)


def laplacian(field: Tensor) -> Tensor:
    return field.roll(1, 0) + field.roll(-1, 0) + field.roll(1, 1) + field.roll(-1, 1) - 4 * field


def reaction_diffusion(u: Tensor, v: Tensor) -> Tensor:
    for _ in range(4):
        reacted = u * v * v
        u = u + 0.16 * laplacian(u) - reacted + 0.035 * (1 - u)
        v = v + 0.08 * laplacian(v) + reacted - 0.095 * v
    return u - v


def skip_connection_norm(x: Tensor, skip: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    normal = F.group_norm(torch.cat([x, skip], 1), 32)
    return F.silu(normal * (1 + scale[..., None, None]) + shift[..., None, None])


def distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    target = torch.log_softmax(teacher / 2, -1)
    return 4 * (target.exp() * (target - torch.log_softmax(student / 2, -1))).sum(-1)


def rotate_points(turns: Tensor, points: Tensor) -> Tensor:
    unit = F.normalize(turns, dim=-1)
    real, axis = unit[:, :1], unit[:, 1:]
    twice = 2 * torch.cross(axis, points, dim=-1)
    return points + real * twice + torch.cross(axis, twice, dim=-1)


def convolved_twice(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(),
    )  # fmt: skip


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.top, self.middle = convolved_twice(1, 24), convolved_twice(24, 48)
        self.bottom = convolved_twice(48, 96)
        self.to_middle, self.to_top = convolved_twice(144, 48), convolved_twice(72, 24)
        self.classes = nn.Conv2d(24, 3, 1)

    def forward(self, scan: Tensor) -> Tensor:
        top = self.top(scan)
        middle = self.middle(F.max_pool2d(top, 2))
        x = self.bottom(F.max_pool2d(middle, 2))
        x = self.to_middle(torch.cat([F.interpolate(x, scale_factor=2.0), middle], 1))
        x = self.to_top(torch.cat([F.interpolate(x, scale_factor=2.0), top], 1))
        return self.classes(x).softmax(1)


def two_layers(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class MixerBlock(nn.Module):
    def __init__(self, steps: int = 96, channels: int = 160) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.over_time, self.over_channels = two_layers(steps, 192), two_layers(channels, 480)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.over_time(self.first(x).transpose(1, 2)).transpose(1, 2)
        return x + self.over_channels(self.second(x))


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(50_000, 32)
        self.below = nn.Sequential(nn.Linear(13, 128), nn.ReLU(), nn.Linear(128, 32), nn.ReLU())
        self.above = nn.Sequential(nn.Linear(242, 256), nn.ReLU(), nn.Linear(256, 1))
        self.register_buffer("pairs", torch.triu_indices(21, 21, 1))

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        dense = self.below(numbers)
        features = torch.cat([dense[:, None], self.table(categories)], 1)
        crossed = (features @ features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.above(torch.cat([dense, crossed], 1)).sigmoid()


class LongEncoder(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.split, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = two_layers(width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.split(self.first(x)).unflatten(-1, (3, 4, -1)).unbind(2)
        heard = F.scaled_dot_product_attention(*(h.transpose(1, 2) for h in (query, key, value)))
        x = x + self.merge(heard.transpose(1, 2).flatten(2))
        return x + self.feed(self.second(x))


def rand(*shapes: tuple[int, ...], least: float = 0) -> Inputs:
    return tuple(least + torch.rand(shape) for shape in shapes)


WORKLOADS = [
    Workload("cart_pole_return", "latency", lambda: cart_pole_return,
             lambda: (0.1 * torch.randn(24, 4), 0.3 * torch.randn(4))),
    Workload("conjugate_gradients", "latency", lambda: conjugate_gradients, randn((90, 40), (90,))),
    Workload("soft_k_means", "latency", lambda: soft_k_means, randn((400, 5))),
    Workload("leaky_neurons", "latency", lambda: leaky_neurons, randn((150, 100), (100, 100))),
    Workload("smoothed_states", "latency", lambda: smoothed_states, randn((70, 12), (12, 12))),
    Workload("american_put", "latency", lambda: american_put, randn((9,))),
    Workload("page_rank", "latency", lambda: page_rank,
             lambda: (torch.randint(500, (3000,)), torch.randint(500, (3000,)))),
    Workload("black_scholes", "fusion", lambda: black_scholes,
             lambda: rand(*[(450_000,)] * 3, least=0.5)),
    Workload("haversine", "fusion", lambda: haversine, lambda: rand((700, 2), (900, 2))),
    Workload("mixture_likelihood", "fusion", lambda: mixture_likelihood,
             randn((9000, 13), (24, 13), (24, 13), (24,))),
    Workload("render_rays", "fusion", lambda: render_rays,
             randn((3000, 96), (3000, 96, 3), (3000, 96))),
    Workload("rgb_to_lab", "fusion", lambda: rgb_to_lab, lambda: rand((2, 3, 270, 480))),
    Workload("reaction_diffusion", "fusion", lambda: reaction_diffusion,
             lambda: rand((500, 500), (500, 500), least=-0.25)),
    Workload("skip_connection_norm", "fusion", lambda: skip_connection_norm,
             randn((2, 128, 40, 40), (2, 64, 40, 40), (2, 192), (2, 192))),
    Workload("distillation_loss", "fusion", lambda: distillation_loss,
             randn((600, 1000), (600, 1000))),
    Workload("rotate_points", "fusion", lambda: rotate_points, randn((150_000, 4), (150_000, 3))),
    Workload("u_net", "dense", UNet, randn((1, 1, 96, 96)), "trace"),
    Workload("mixer", "dense", lambda: nn.Sequential(*(MixerBlock() for _ in range(4))),
             randn((2, 96, 160)), "trace"),
    Workload("recommender", "dense", Recommender,
             lambda: (torch.randn(200, 13), torch.randint(50_000, (200, 20))), "trace"),
    Workload("long_encoder", "dense", LongEncoder, randn((1, 1500, 256)), "trace"),
]  # fmt: skip
