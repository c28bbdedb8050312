"""Rewrites for Numba: plain loops with fast maths, shared among threads in the `fusion` kind.

Constants are float32, since a Python float would make the arithmetic round it float64.
"""

from math import exp, log, log1p, sin, sqrt, tanh

import numpy as np
from numba import float32 as f32
from numba import njit, prange

serial = njit(fastmath=True, error_model="numpy")
parallel = njit(fastmath=True, error_model="numpy", parallel=True)
ZERO, HALF, ONE, TWO = (np.float32(x) for x in (0, 0.5, 1, 2))


@serial
def linear(weight, bias, x):
    y = np.empty(len(weight), f32)
    for i in range(len(weight)):
        total = bias[i]
        for j in range(len(x)):
            total += weight[i, j] * x[j]
        y[i] = total
    return y


@serial
def elu(x):
    for i in range(len(x)):
        x[i] = x[i] if x[i] > 0 else exp(x[i]) - ONE
    return x


@serial
def sigmoid(x):
    return ONE / (ONE + exp(-x))


@serial
def policy_mlp(w1, b1, w2, b2, w3, b3, w4, b4, xs):
    out = np.empty((len(xs), len(w4)), f32)
    for n in range(len(xs)):
        out[n] = linear(
            w4, b4, elu(linear(w3, b3, elu(linear(w2, b2, elu(linear(w1, b1, xs[n]))))))
        )
    return out


@serial
def norm_lstm(input_weight, input_bias, state_weight, state_bias, gain, shift, xs):
    steps, batch, size = xs.shape[0], xs.shape[1], state_weight.shape[1]
    out = np.empty((steps, batch, size), f32)
    for n in range(batch):
        h, c = np.zeros(size, f32), np.zeros(size, f32)
        for t in range(steps):
            z = linear(state_weight, linear(input_weight, input_bias + state_bias, xs[t, n]), h)
            z = (z - f32(z.mean())) * f32(1 / sqrt(z.var() + 1e-5)) * gain + shift
            for j in range(size):
                c[j] = sigmoid(z[size + j]) * c[j] + sigmoid(z[j]) * tanh(z[2 * size + j])
                out[t, n, j] = h[j] = sigmoid(z[3 * size + j]) * tanh(c[j])
    return out


@serial
def overlaps(box, corners, count, out):
    """The IoU of `box` with the first `count` boxes, which are the columns of `corners`."""
    x0, y0, x1, y1 = box[0], box[1], box[2], box[3]
    for j in range(count):
        width = max(min(x1, corners[2, j]) - max(x0, corners[0, j]), ZERO)
        height = max(min(y1, corners[3, j]) - max(y0, corners[1, j]), ZERO)
        area = (corners[2, j] - corners[0, j]) * (corners[3, j] - corners[1, j])
        out[j] = width * height / ((x1 - x0) * (y1 - y0) + area - width * height)


@parallel
def box_iou(a, b):
    corners = np.ascontiguousarray(b.T)
    out = np.empty((len(a), len(b)), f32)
    for i in prange(len(a)):
        overlaps(a[i], corners, len(b), out[i])
    return out


@serial
def greedy_nms(candidates, scores):
    order = np.argsort(-scores)
    corners = np.ascontiguousarray(candidates[order].T)
    kept, overlap = np.empty_like(order), np.empty_like(scores)
    count, left = 0, len(order)
    while left > 0:
        kept[count] = order[0]
        count += 1
        overlaps(candidates[order[0]], corners, left, overlap)
        survivors = 0
        for j in range(1, left):
            order[survivors] = order[j]
            for k in range(4):
                corners[k, survivors] = corners[k, j]
            survivors += overlap[j] <= f32(0.3)
        left = survivors
    return kept[:count]


@serial
def viterbi(emissions, transitions):
    steps, tags = emissions.shape
    back = np.zeros((steps, tags), np.int32)
    score, best = emissions[0].copy(), np.empty(tags, f32)
    for t in range(1, steps):
        for j in range(tags):
            best[j] = score[0] + transitions[0, j]
        for i in range(1, tags):
            for j in range(tags):
                total = score[i] + transitions[i, j]
                back[t, j] = i if total > best[j] else back[t, j]
                best[j] = max(total, best[j])
        for j in range(tags):
            score[j] = best[j] + emissions[t, j]
    path = np.empty(steps, np.int64)
    tag = score.argmax()
    for t in range(steps - 1, -1, -1):
        path[t] = tag
        tag = back[t, tag]
    return path


@serial
def runge_kutta(state):
    dt, drag = f32(0.02), f32(0.3)
    out = state.copy()
    for _ in range(50):
        for i in range(out.shape[1]):
            x, v1 = out[0, i], out[1, i]
            a1 = -sin(x) - drag * v1
            v2 = v1 + HALF * dt * a1
            a2 = -sin(x + HALF * dt * v1) - drag * v2
            v3 = v1 + HALF * dt * a2
            a3 = -sin(x + HALF * dt * v2) - drag * v3
            v4 = v1 + dt * a3
            a4 = -sin(x + dt * v3) - drag * v4
            out[0, i] = x + dt / f32(6) * (v1 + TWO * v2 + TWO * v3 + v4)
            out[1, i] = v1 + dt / f32(6) * (a1 + TWO * a2 + TWO * a3 + a4)
    return out


@serial
def sinkhorn(cost):
    kernel = np.exp(-np.abs(cost) / f32(0.05))
    transposed = np.ascontiguousarray(kernel.T)
    rows, columns = np.zeros(cost.shape[0], f32), np.zeros(cost.shape[1], f32)
    u, v = rows + ONE, columns + ONE
    sums = linear(kernel, rows, v)
    for _ in range(500):
        u = ONE / sums
        v = ONE / linear(transposed, columns, u)
        sums = linear(kernel, rows, v)
        if np.abs(u * sums - ONE).max() < 1e-4:
            break
    return u.reshape(-1, 1) * kernel * v


@parallel
def cat_log(x, y):
    out = np.empty(len(x) + len(y), f32)
    for i in prange(len(x)):
        out[i] = log(abs(x[i]) + ONE) * HALF
    rest = out[len(x) :]
    for i in prange(len(y)):
        rest[i] = log(abs(y[i]) + ONE) * HALF
    return out


@parallel
def bias_gelu(x, bias):
    out = np.empty_like(x)
    for i in prange(len(x)):
        for j in range(len(bias)):
            y = x[i, j] + bias[j]
            out[i, j] = y * sigmoid(f32(2 * 0.79788456) * (y + f32(0.044715) * y * y * y))
    return out


@parallel
def add_rms_norm(x, residual, weight):
    out = np.empty_like(x)
    for i in prange(len(x)):
        total = ZERO
        for j in range(len(weight)):
            y = x[i, j] + residual[i, j]
            total += y * y
        scale = ONE / sqrt(total / f32(len(weight)) + f32(1e-6))
        for j in range(len(weight)):
            out[i, j] = weight[j] * ((x[i, j] + residual[i, j]) * scale)
    return out


@parallel
def causal_softmax(scores):
    out = np.empty_like(scores)
    for head in prange(len(scores)):
        for i in range(scores.shape[1]):
            row, result = scores[head, i], out[head, i]
            largest, total = row[0], ZERO
            for j in range(i + 1):
                largest = max(largest, row[j])
            for j in range(i + 1):
                result[j] = exp((row[j] - largest) * f32(0.125))
                total += result[j]
            for j in range(len(row)):
                result[j] = result[j] / total if j <= i else ZERO
    return out


@parallel
def rotary(q, cos, sin):
    out = np.empty_like(q)
    half = q.shape[2] // 2
    for head in prange(len(q)):
        for t in range(q.shape[1]):
            for j in range(half):
                low, high = q[head, t, j], q[head, t, half + j]
                out[head, t, j] = low * cos[t, j] - high * sin[t, j]
                out[head, t, half + j] = high * cos[t, half + j] + low * sin[t, half + j]
    return out


@parallel
def pair_forces(positions):
    xs, ys, zs = positions[:, 0].copy(), positions[:, 1].copy(), positions[:, 2].copy()
    out = np.empty_like(positions)
    for i in prange(len(xs)):
        fx, fy, fz = ZERO, ZERO, ZERO
        for j in range(len(xs)):
            dx, dy, dz = xs[i] - xs[j], ys[i] - ys[j], zs[i] - zs[j]
            inverse2 = ONE / (dx * dx + dy * dy + dz * dz + ONE)
            inverse6 = inverse2 * inverse2 * inverse2
            strength = f32(24) * inverse2 * inverse6 * (TWO * inverse6 - ONE)
            fx, fy, fz = fx + strength * dx, fy + strength * dy, fz + strength * dz
        out[i, 0], out[i, 1], out[i, 2] = fx, fy, fz
    return out


@parallel
def adam_step(weight, grad, mean, variance):
    for i in prange(len(weight)):
        g = grad[i]
        mean[i] = m = f32(0.9) * mean[i] + f32(0.1) * g
        variance[i] = v = f32(0.999) * abs(variance[i]) + f32(0.001) * g * g
        weight[i] -= f32(1e-3) * m / (sqrt(v) + f32(1e-8))
    return weight


@parallel
def decode_boxes(anchors, deltas):
    out = np.empty_like(anchors)
    for i in prange(len(anchors)):
        for k in range(2):
            size = anchors[i, 2 + k] - anchors[i, k]
            centre = anchors[i, k] + HALF * size + deltas[i, k] * size
            grow = deltas[i, 2 + k]
            size *= grow if grow > 20 else log1p(exp(grow))
            out[i, k] = min(max(centre - HALF * size, ZERO), f32(256))
            out[i, 2 + k] = min(max(centre + HALF * size, ZERO), f32(256))
    return out
