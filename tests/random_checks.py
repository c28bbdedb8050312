"""Compares a program's draws, and the state that it leaves the generator in, with eager's."""

import torch

import lampwork as lw

# Older releases have other formulas for `uniform_`, and for `normal_` in a half type.
_EXCUSES = (
    {"native code cannot draw what this torch draws"} if torch.__version__ < "2.13" else set()
)


def drawn(program, args, seed=3):
    """Its results for copies of the arguments, and then the generator's state."""
    torch.manual_seed(seed)
    copies = [copied(x) for x in args]
    return program(*copies), copies, torch.get_rng_state()


def copied(x):
    if not isinstance(x, torch.Tensor):
        return x
    copy = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x.detach())
    return copy.requires_grad_(x.requires_grad)


def assert_draws_as_eager(program, *calls, is_native=True):
    compiled = lw.script(program)
    for seed, args in enumerate(calls):
        *expected, state = drawn(program, args, seed)
        *found, found_state = drawn(compiled, args, seed)
        torch.testing.assert_close(found, expected, check_stride=True)
        assert torch.equal(found_state, state)
    if is_native:
        reasons = {fallback.reason for fallback in lw.explain(compiled, *calls[-1]).fallbacks}
        assert reasons <= _EXCUSES, reasons
    return compiled
