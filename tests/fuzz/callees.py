"""Functions that random programs call, so that aliases and writes cross a call."""

import torch


def either(condition, first, second):
    if condition:
        return first
    return second


def bumped(x):
    x.add_(1)
    return x


def grow(items, most):
    if len(items) < most:
        items.append(items[-1] * 2)


@torch.jit.ignore
def through_python(x):
    return x
