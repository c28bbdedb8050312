"""Rewrites for `jax.jit`: `lax` loops, fixed shapes, and references for what changes in place."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Handing each call to another thread costs more than the small workloads take.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def on_device(array, is_changed):
    return jax.new_ref(jnp.asarray(array)) if is_changed else jnp.asarray(array)


def compile_rewrite(name, parameters):
    """The parameters are constants of the program, as in a frozen module."""
    compiled = jax.jit(partial(globals()[name], *map(jnp.asarray, parameters)))
    if name == "greedy_nms":
        return lambda *args: (kept := np.asarray(compiled(*args)))[kept >= 0].astype(np.int64)
    if name == "viterbi":
        return lambda *args: np.asarray(compiled(*args), np.int64)
    return lambda *args: compiled(*args).block_until_ready()


def policy_mlp(w1, b1, w2, b2, w3, b3, w4, b4, x):
    for weight, bias in ((w1, b1), (w2, b2), (w3, b3)):
        x = jax.nn.elu(x @ weight.T + bias)
    return x @ w4.T + b4


def norm_lstm(input_weight, input_bias, state_weight, state_bias, gain, shift, xs):
    def step(state, from_input):
        h, c = state
        z = from_input + h @ state_weight.T + state_bias
        z = (z - z.mean(-1, keepdims=True)) * lax.rsqrt(z.var(-1, keepdims=True) + 1e-5)
        i, f, g, o = jnp.split(z * gain + shift, 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((xs.shape[1], state_weight.shape[1]))
    return lax.scan(step, (zeros, zeros), xs @ input_weight.T + input_bias)[1]


def box_iou(a, b):
    width = jnp.minimum(a[:, None, 2], b[:, 2]) - jnp.maximum(a[:, None, 0], b[:, 0])
    height = jnp.minimum(a[:, None, 3], b[:, 3]) - jnp.maximum(a[:, None, 1], b[:, 1])
    shared = jnp.maximum(width, 0) * jnp.maximum(height, 0)
    area_a = (a[:, 2] - a[:, 0]) * (a[:, 3] - a[:, 1])
    area_b = (b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1])
    return shared / (area_a[:, None] + area_b - shared)


def greedy_nms(candidates, scores):
    """The indices padded with -1, since a result's size cannot depend on data."""

    def keep_best(state):
        kept, count, left = state
        best = jnp.argmax(left)
        overlap = box_iou(candidates[best][None], candidates)[0]
        return kept.at[count].set(best), count + 1, jnp.where(overlap <= 0.3, left, -jnp.inf)

    start = (jnp.full(len(scores), -1), 0, scores)
    return lax.while_loop(lambda state: state[2].max() > -jnp.inf, keep_best, start)[0]


def viterbi(emissions, transitions):
    def forward(score, emission):
        totals = score[:, None] + transitions
        return totals.max(0) + emission, totals.argmax(0)

    score, back = lax.scan(forward, emissions[0], emissions[1:])
    first, rest = lax.scan(lambda tag, row: (row[tag], tag), score.argmax(), back, reverse=True)
    return jnp.concatenate([first[None], rest])


def runge_kutta(state):
    def slope(state):
        return jnp.stack([state[1], -jnp.sin(state[0]) - 0.3 * state[1]])

    def step(_, state, dt=0.02):
        k1 = slope(state)
        k2 = slope(state + 0.5 * dt * k1)
        k3 = slope(state + 0.5 * dt * k2)
        k4 = slope(state + dt * k3)
        return state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    return lax.fori_loop(0, 50, step, state)


def sinkhorn(cost):
    kernel = jnp.exp(-jnp.abs(cost) / 0.05)

    def step(state):
        count, _, _, v = state
        u = 1.0 / (kernel @ v)
        v = 1.0 / (u @ kernel)
        return count + 1, jnp.abs(u * (kernel @ v) - 1).max() < 1e-4, u, v

    start = (0, False, jnp.ones(cost.shape[0]), jnp.ones(cost.shape[1]))
    _, _, u, v = lax.while_loop(lambda state: (state[0] < 500) & ~state[1], step, start)
    return u[:, None] * kernel * v


def cat_log(x, y):
    return jnp.log(jnp.abs(jnp.concatenate([x, y])) + 1.0) * 0.5


def bias_gelu(x, bias):
    return jax.nn.gelu(x + bias, approximate=True)


def add_rms_norm(x, residual, weight):
    y = x + residual
    return weight * (y * lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6))


def causal_softmax(scores):
    position = jnp.arange(scores.shape[-1])
    return jax.nn.softmax(jnp.where(position > position[:, None], -jnp.inf, scores * 0.125))


def rotary(q, cos, sin):
    half = q.shape[-1] // 2
    return q * cos + jnp.concatenate([-q[..., half:], q[..., :half]], axis=-1) * sin


def pair_forces(positions):
    deltas = [column[:, None] - column for column in positions.T]
    inverse2 = 1.0 / (sum(delta * delta for delta in deltas) + 1.0)
    inverse6 = inverse2 * inverse2 * inverse2
    strength = 24.0 * inverse2 * inverse6 * (2.0 * inverse6 - 1.0)
    return jnp.stack([(strength * delta).sum(1) for delta in deltas], axis=1)


def adam_step(weight, grad, mean, variance):
    g = grad[...]
    mean[...] = m = 0.9 * mean[...] + 0.1 * g
    variance[...] = v = 0.999 * jnp.abs(variance[...]) + 0.001 * g * g
    weight[...] = w = weight[...] - 1e-3 * m / (jnp.sqrt(v) + 1e-8)
    return w


def decode_boxes(anchors, deltas):
    size = anchors[:, 2:] - anchors[:, :2]
    centre = anchors[:, :2] + 0.5 * size + deltas[:, :2] * size
    size = size * jax.nn.softplus(deltas[:, 2:])
    return jnp.concatenate([centre - 0.5 * size, centre + 0.5 * size], axis=1).clip(0.0, 256.0)
