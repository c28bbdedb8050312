"""Programs from many fields, at odd sizes: python compare.py --suite breadth"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workload import Inputs, Workload, randn


def biquad_lowpass(audio: Tensor) -> Tensor:
    cutoff, rate = 1200.0, 16000.0
    w0 = 2 * math.pi * cutoff / rate
    alpha = math.sin(w0) / (2 * 0.707)
    a0 = 1 + alpha
    a1, a2 = -2 * math.cos(w0) / a0, (1 - alpha) / a0
    b1 = (1 - math.cos(w0)) / a0
    b0, b2 = b1 / 2, b1 / 2
    z1 = torch.zeros(audio.size(0))
    z2 = torch.zeros(audio.size(0))
    out = torch.empty_like(audio)
    for n in range(audio.size(1)):
        x = audio[:, n]
        y = b0 * x + z1
        z1 = b1 * x - a1 * y + z2
        z2 = b2 * x - a2 * y
        out[:, n] = y
    return out


class LogMel(nn.Module):
    def __init__(self, bands: int = 40, rate: int = 16000) -> None:
        super().__init__()
        mels = torch.linspace(0, 2595 * math.log10(1 + rate / 2 / 700), bands + 2)
        edges = 700 * (10 ** (mels / 2595) - 1)
        hertz = torch.linspace(0, rate / 2, 257)[:, None]
        rising = (hertz - edges[:-2]) / (edges[1:-1] - edges[:-2])
        falling = (edges[2:] - hertz) / (edges[2:] - edges[1:-1])
        self.register_buffer("filters", torch.minimum(rising, falling).clamp(min=0))
        self.register_buffer("window", torch.hamming_window(400))

    def forward(self, audio: Tensor) -> Tensor:
        emphasised = torch.cat([audio[:1], audio[1:] - 0.97 * audio[:-1]])
        frames = emphasised.unfold(0, 400, 160) * self.window
        power = torch.fft.rfft(frames, n=512).abs().pow(2)
        features = torch.log(power @ self.filters + 1e-3)
        return features - features.mean(dim=0, keepdim=True)


def resample(audio: Tensor) -> Tensor:
    source_rate, target_rate = 44100, 16000
    length = audio.size(1) * target_rate // source_rate
    position = torch.arange(length) * source_rate
    left = torch.div(position, target_rate, rounding_mode="floor")
    taps = torch.arange(-8, 9)
    offset = taps - (position % target_rate)[:, None] / target_rate
    weights = torch.sinc(offset * target_rate / source_rate) * torch.cos(offset * math.pi / 18) ** 2
    index = (left[:, None] + taps).clamp(0, audio.size(1) - 1)
    return (audio[:, index] * weights).sum(-1) / weights.sum(-1)


def ctc_forward(logits: Tensor, targets: Tensor) -> Tensor:
    log_probs = logits.log_softmax(-1)
    labels = targets.new_zeros(targets.size(0), 2 * targets.size(1) + 1)
    labels[:, 1::2] = targets
    can_skip = (labels != 0) & (labels != F.pad(labels, [2, 0])[:, :-2])
    impossible = -1e30
    alpha = torch.full(labels.shape, impossible)
    alpha[:, :2] = log_probs[0].gather(1, labels[:, :2])
    for t in range(1, log_probs.size(0)):
        padded = F.pad(alpha, [2, 0], value=impossible)
        skip = padded[:, :-2].masked_fill(~can_skip, impossible)
        alpha = torch.logsumexp(torch.stack([alpha, padded[:, 1:-1], skip]), dim=0)
        alpha = alpha + log_probs[t].gather(1, labels)
    return -torch.logaddexp(alpha[:, -1], alpha[:, -2])


def beam_search(emissions: Tensor, bigrams: Tensor) -> Tensor:
    width = 5
    vocabulary = emissions.size(1)
    language = bigrams.log_softmax(-1)
    scores, first = emissions[0].log_softmax(-1).topk(width)
    beams = first.unsqueeze(1)
    for t in range(1, emissions.size(0)):
        total = scores[:, None] + emissions[t].log_softmax(-1) + 0.6 * language[beams[:, -1]]
        scores, flat = total.view(-1).topk(width)
        parent = torch.div(flat, vocabulary, rounding_mode="floor")
        beams = torch.cat([beams[parent], (flat % vocabulary).unsqueeze(1)], dim=1)
    return beams[0]


def time_warp(query: Tensor, reference: Tensor) -> Tensor:
    cost = torch.cdist(query, reference)
    rows, columns = cost.shape
    total = torch.full((rows + 1, columns + 1), float("inf"))
    total[0, 0] = 0.0
    for i in range(rows):
        for j in range(columns):
            best = torch.min(total[i, j], torch.min(total[i, j + 1], total[i + 1, j]))
            total[i + 1, j + 1] = cost[i, j] + best
    return total[1:, 1:]


def kalman_track(measurements: Tensor) -> Tensor:
    dt = 0.1
    motion = torch.eye(6)
    motion[:3, 3:] = dt * torch.eye(3)
    observe = torch.eye(3, 6)
    process_noise = 0.01 * torch.eye(6)
    sensor_noise = 0.5 * torch.eye(3)
    state = torch.zeros(6)
    covariance = torch.eye(6)
    track: list[Tensor] = []
    for z in measurements.unbind(0):
        state = motion @ state
        covariance = motion @ covariance @ motion.t() + process_noise
        innovation = observe @ covariance @ observe.t() + sensor_noise
        gain = covariance @ observe.t() @ torch.linalg.inv(innovation)
        state = state + gain @ (z - observe @ state)
        covariance = (torch.eye(6) - gain @ observe) @ covariance
        track.append(state)
    return torch.stack(track)


def quaternion_product(a: Tensor, b: Tensor) -> Tensor:
    aw, ax, ay, az = a.unbind(-1)
    bw, bx, by, bz = b.unbind(-1)
    w = aw * bw - ax * bx - ay * by - az * bz
    x = aw * bx + ax * bw + ay * bz - az * by
    y = aw * by - ax * bz + ay * bw + az * bx
    z = aw * bz + ax * by - ay * bx + az * bw
    return torch.stack([w, x, y, z], dim=-1)


def quaternion_rotate(q: Tensor, v: Tensor) -> Tensor:
    t = 2 * torch.cross(q[:, 1:], v, dim=-1)
    return v + q[:, :1] * t + torch.cross(q[:, 1:], t, dim=-1)


def forward_kinematics(angles: Tensor, axes: Tensor, links: Tensor) -> Tensor:
    robots = angles.size(0)
    axes = F.normalize(axes, dim=-1)
    rotation = torch.tensor([1.0, 0.0, 0.0, 0.0]).repeat(robots, 1)
    position = torch.zeros(robots, 3)
    poses: list[Tensor] = []
    for joint in range(angles.size(1)):
        half = angles[:, joint : joint + 1] / 2
        turn = torch.cat([half.cos(), half.sin() * axes[joint]], dim=-1)
        rotation = quaternion_product(rotation, turn)
        position = position + quaternion_rotate(rotation, links[joint].expand(robots, 3))
        poses.append(torch.cat([position, rotation], dim=-1))
    return torch.stack(poses, dim=1)


def farthest_points(points: Tensor) -> Tensor:
    count = 61
    chosen = torch.zeros(count, dtype=torch.long)
    nearest = torch.full((points.size(0),), 1e10)
    for i in range(1, count):
        distance = ((points - points[chosen[i - 1]]) ** 2).sum(-1)
        nearest = torch.minimum(nearest, distance)
        chosen[i] = nearest.argmax()
    return points[chosen]


def chamfer(a: Tensor, b: Tensor) -> Tensor:
    distance = (a.unsqueeze(2) - b.unsqueeze(1)).pow(2).sum(-1)
    return distance.min(dim=2).values.mean(1) + distance.min(dim=1).values.mean(1)


def advantages(rewards: Tensor, values: Tensor, dones: Tensor) -> Tensor:
    gamma, decay = 0.99, 0.95
    out = torch.zeros_like(rewards)
    running = torch.zeros_like(rewards[0])
    for t in range(rewards.size(0) - 1, -1, -1):
        alive = 1.0 - dones[t].float()
        delta = rewards[t] + gamma * values[t + 1] * alive - values[t]
        running = delta + gamma * decay * alive * running
        out[t] = running
    return (out - out.mean()) / (out.std() + 1e-8)


def wave_steps(field: Tensor, speed: Tensor) -> Tensor:
    steps = 7
    courant = (0.5 * speed[1:-1, 1:-1]) ** 2
    u, previous = field, field
    for _ in range(steps):
        centre = u[1:-1, 1:-1]
        laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * centre
        following = torch.zeros_like(u)
        following[1:-1, 1:-1] = 2 * centre - previous[1:-1, 1:-1] + courant * laplacian
        previous, u = u, following
    return u


def graph_attention(nodes: Tensor, edges: Tensor, attention: Tensor) -> Tensor:
    source, target = edges[0], edges[1]
    count = nodes.size(0)
    score = F.leaky_relu((nodes @ attention[0])[source] + (nodes @ attention[1])[target], 0.2)
    peak = torch.full((count,), float("-inf")).scatter_reduce(0, target, score, "amax")
    weight = (score - peak[target]).exp()
    weight = weight / torch.zeros(count).scatter_add(0, target, weight)[target]
    return F.elu(torch.zeros_like(nodes).index_add_(0, target, nodes[source] * weight[:, None]))


def focal_dice(logits: Tensor, masks: Tensor) -> Tensor:
    p = logits.sigmoid()
    entropy = F.binary_cross_entropy_with_logits(logits, masks, reduction="none")
    right = p * masks + (1 - p) * (1 - masks)
    focal = (0.25 * masks + 0.75 * (1 - masks)) * (1 - right) ** 2 * entropy
    overlap = (p * masks).sum([2, 3])
    dice = 1 - (2 * overlap + 1) / (p.sum([2, 3]) + masks.sum([2, 3]) + 1)
    return 20 * focal.mean([2, 3]) + dice


def label_smoothing(logits: Tensor, targets: Tensor) -> Tensor:
    smoothing = 0.1
    log_probs = F.log_softmax(logits, dim=-1)
    picked = log_probs.gather(-1, targets.unsqueeze(-1)).squeeze(-1)
    loss = -(1 - smoothing) * picked - smoothing * log_probs.mean(-1)
    real = targets != 0
    return (loss * real).sum(1) / real.sum(1)


def preprocess(image: Tensor) -> Tensor:
    x = image.permute(2, 0, 1).flip(0).unsqueeze(0).float() / 255
    x = F.interpolate(x, size=[342, 455], mode="bilinear", align_corners=False)
    top, left = (x.size(2) - 299) // 2, (x.size(3) - 299) // 2
    x = x[:, :, top : top + 299, left : left + 299]
    mean = torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1)
    deviation = torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1)
    return ((x - mean) / deviation).contiguous()


def edge_strength(images: Tensor) -> Tensor:
    sigma = 1.4
    grey = 0.299 * images[:, 0:1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:3]
    bell = torch.exp(-(torch.arange(-3.0, 4.0) ** 2) / (2 * sigma**2))
    bell = bell / bell.sum()
    padded = F.pad(grey, [4, 4, 4, 4], mode="reflect")
    blurred = F.conv2d(F.conv2d(padded, bell.view(1, 1, 1, 7)), bell.view(1, 1, 7, 1))
    across = blurred[:, :, 1:-1, 2:] - blurred[:, :, 1:-1, :-2]
    down = blurred[:, :, 2:, 1:-1] - blurred[:, :, :-2, 1:-1]
    return torch.sqrt(across**2 + down**2 + 1e-6)


class SeparableBlock(nn.Module):
    def __init__(self, channels: int = 24, hidden: int = 72) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(channels, hidden, 1, bias=False), nn.BatchNorm2d(hidden), nn.ReLU6(),
            nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden, bias=False),
            nn.BatchNorm2d(hidden), nn.ReLU6(),
            nn.Conv2d(hidden, channels, 1, bias=False), nn.BatchNorm2d(channels),
        )  # fmt: skip

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


class TemporalBlock(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.history = 2 * dilation
        self.convolution = nn.Conv1d(channels, 2 * channels, 3, dilation=dilation)
        self.mix = nn.Conv1d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        signal, gate = self.convolution(F.pad(x, [self.history, 0])).chunk(2, dim=1)
        return x + self.mix(torch.tanh(signal) * torch.sigmoid(gate))


def temporal_network() -> nn.Module:
    return nn.Sequential(*[TemporalBlock(28, 2**level) for level in range(4)])


class KeywordGRU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.recurrent = nn.GRU(13, 56, num_layers=2, batch_first=True)
        self.classify = nn.Linear(56, 11)

    def forward(self, features: Tensor) -> Tensor:
        states, _ = self.recurrent(features)
        return self.classify(states[:, -1]).softmax(-1)


def transcripts() -> Inputs:
    return torch.randn(73, 3, 29), torch.randint(1, 29, (3, 17))


def rollout() -> Inputs:
    return torch.randn(125, 7), torch.randn(126, 7), torch.rand(125, 7) < 0.03


def graph() -> Inputs:
    return torch.randn(9173, 35), torch.randint(9173, (2, 52_711)), 0.3 * torch.randn(2, 35)


def segmentation() -> Inputs:
    return torch.randn(3, 5, 193, 257), (torch.rand(3, 5, 193, 257) < 0.2).float()


def padded_sentences() -> Inputs:
    padding = torch.arange(43) >= torch.randint(20, 44, (7, 1))
    return torch.randn(7, 43, 5003), torch.randint(1, 5003, (7, 43)).masked_fill(padding, 0)


def photograph() -> Inputs:
    return (torch.randint(256, (601, 799, 3), dtype=torch.uint8),)


WORKLOADS = [
    Workload("biquad_lowpass", "latency", lambda: biquad_lowpass, randn((2, 221))),
    Workload("log_mel", "latency", LogMel, randn((7919,))),
    Workload("ctc_forward", "latency", lambda: ctc_forward, transcripts),
    Workload("beam_search", "latency", lambda: beam_search, randn((37, 131), (131, 131))),
    Workload("time_warp", "latency", lambda: time_warp, randn((19, 13), (27, 13))),
    Workload("kalman_track", "latency", lambda: kalman_track, randn((59, 3))),
    Workload("forward_kinematics", "latency", lambda: forward_kinematics,
             randn((19, 7), (7, 3), (7, 3))),
    Workload("farthest_points", "latency", lambda: farthest_points, randn((1531, 3))),
    Workload("advantages", "latency", lambda: advantages, rollout),
    Workload("keyword_gru", "latency", KeywordGRU, randn((1, 49, 13))),
    Workload("resample", "fusion", lambda: resample, randn((2, 66_151))),
    Workload("chamfer", "fusion", lambda: chamfer, randn((2, 613, 3), (2, 751, 3))),
    Workload("wave_steps", "fusion", lambda: wave_steps,
             lambda: (torch.randn(401, 603), torch.rand(401, 603))),
    Workload("graph_attention", "fusion", lambda: graph_attention, graph),
    Workload("focal_dice", "fusion", lambda: focal_dice, segmentation),
    Workload("label_smoothing", "fusion", lambda: label_smoothing, padded_sentences),
    Workload("preprocess", "fusion", lambda: preprocess, photograph),
    Workload("edge_strength", "fusion", lambda: edge_strength,
             lambda: (torch.rand(2, 3, 333, 500),)),
    Workload("separable_block", "fusion", SeparableBlock, randn((2, 24, 75, 75))),
    Workload("temporal_network", "fusion", temporal_network, randn((3, 28, 1501))),
]  # fmt: skip
