"""Operators of torchvision and torchaudio: the real ones if installed, or else slow stand-ins."""

import importlib
import importlib.util
import math

import torch
from torch.nn import functional as F


def _nms(boxes, scores, threshold):
    if boxes.dim() != 2 or boxes.size(1) != 4 or scores.shape != boxes.shape[:1]:
        raise RuntimeError("bad shapes")
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    low = torch.maximum(boxes[:, None, :2], boxes[:, :2])
    high = torch.minimum(boxes[:, None, 2:], boxes[:, 2:])
    shared = (high - low).clamp_min(0).prod(2)
    suppresses = (shared / (areas[:, None] + areas - shared)).double() > threshold
    kept = []
    for candidate in scores.argsort(descending=True, stable=True).tolist():
        if not suppresses[kept, candidate].any():
            kept.append(candidate)
    return torch.tensor(kept, dtype=torch.int64)


def _pooling_matrix(start, end, size, bins, ratio, aligned):
    """Each bin's weights for the pixels along one side."""
    step = (end - start if aligned else (end - start).clamp_min(1)) / bins
    grid = ratio if ratio > 0 else max(math.ceil(step), 0)
    within = (torch.arange(grid, dtype=step.dtype) + 0.5) * step / grid
    places = start + torch.arange(bins)[:, None] * step + within
    tents = 1 - (places.clamp(0, size - 1)[..., None] - torch.arange(size)).abs()
    is_inside = (places >= -1) & (places <= size)
    return (tents.clamp_min(0) * is_inside[..., None]).sum(1) / max(grid, 1)


def _roi_align(x, rois, scale, rows, columns, ratio, aligned):
    results = [x.new_zeros(0, x.size(1), rows, columns) + x.sum() * 0]
    for roi in rois.detach():
        left, top, right, bottom = roi[1:] * scale - 0.5 * aligned
        down = _pooling_matrix(top, bottom, x.size(2), rows, ratio, aligned)
        across = _pooling_matrix(left, right, x.size(3), columns, ratio, aligned)
        results.append((down @ x[int(roi[0])] @ across.T)[None])
    return torch.cat(results)


def _deform_conv2d(x, weight, offset, mask, bias, *options):
    stride, padding, dilation = options[0:2], options[2:4], options[4:6]
    groups, offset_groups, has_mask = options[6:]
    (batch, channels), kernel, steps = x.shape[:2], weight.shape[2:], offset.shape[2:]
    shifts = offset.view(batch, offset_groups, *kernel, 2, *steps).unbind(4)
    tents = []
    for side, shift in enumerate(shifts):
        taps, starts = torch.arange(kernel[side]), torch.arange(steps[side])
        grid = taps[:, None] * dilation[side] + starts * stride[side] - padding[side]
        place = (shift + (grid[:, None, :, None] if side == 0 else grid[:, None, :]))[..., None]
        low, pixels = place.floor(), torch.arange(x.size(2 + side))
        tents.append((pixels == low) * (1 - (place - low)) + (pixels == low + 1) * (place - low))
    grouped = x.unflatten(1, (offset_groups, channels // offset_groups))
    samples = torch.einsum("ngijpqy,ngijpqx,ngcyx->ngcijpq", *tents, grouped)
    if has_mask:
        samples = samples * mask.view(batch, offset_groups, 1, *kernel, *steps)
    columns = samples.reshape(batch, channels * kernel.numel(), *steps)
    return F.conv2d(columns, weight.flatten(1)[..., None, None], bias, groups=groups)


def _lfilter_core_loop(signal, feedback, output):
    order = feedback.size(1)
    if output.size(2) != signal.size(2) + order - 1:
        raise RuntimeError("bad shapes")
    for time in range(signal.size(2)):
        window = output[:, :, time : time + order]
        window[:, :, -1] = signal[:, :, time] - (window * feedback).sum(2)
    return output


_STAND_INS = {
    "torchvision": {
        "nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor": _nms,
        "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height,"
        " SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor": _roi_align,
        "deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias,"
        " SymInt stride_h, SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h,"
        " SymInt dilation_w, SymInt groups, SymInt offset_groups, bool use_mask)"
        " -> Tensor": _deform_conv2d,
    },
    "torchaudio": {
        "_lfilter_core_loop(Tensor input_signal_windows, Tensor a_coeff_flipped,"
        " Tensor(a!) padded_output_waveform) -> Tensor(a!)": _lfilter_core_loop,
    },
}
_libraries = []  # An operator lasts only as long as its library.
for _name, _operators in _STAND_INS.items():
    if importlib.util.find_spec(_name):
        importlib.import_module(_name)
        continue
    _libraries.append(_library := torch.library.Library(_name, "FRAGMENT"))
    for _signature, _function in _operators.items():
        _library.impl(_library.define(_signature), _function, "CompositeImplicitAutograd")

nms = torch.ops.torchvision.nms
roi_align = torch.ops.torchvision.roi_align
deform_conv2d = torch.ops.torchvision.deform_conv2d
lfilter_core_loop = torch.ops.torchaudio._lfilter_core_loop


def boxes(count, dtype=torch.float32):
    """They lie on and round an image of 40 by 40."""
    corners = torch.rand(count, 4, generator=torch.Generator().manual_seed(count), dtype=dtype)
    starts = corners[:, :2] * 50 - 10
    return torch.cat([starts, starts + corners[:, 2:] * 30], 1)


def regions(count, images, dtype=torch.float32):
    return torch.cat([torch.arange(count)[:, None] % images, boxes(count, dtype)], 1)
