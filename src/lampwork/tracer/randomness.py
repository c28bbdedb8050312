"""Gives a trace its random numbers without taking any from torch's generator.

It draws from a copy, so the call that follows a trace gets the same numbers and takes the same
path. Putting torch's generator back afterwards would make other threads' numbers repeat.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch

from lampwork.hosts.torch import tracing as host
from lampwork.hosts.torch.schemas import packet, schemas


class Randomness(host.DispatchMode):
    def __init__(self, state: torch.Tensor) -> None:
        super().__init__()
        self._generator = torch.Generator().set_state(state)

    def state(self) -> torch.Tensor:
        return self._generator.get_state()

    def private(self) -> AbstractContextManager[object]:
        """Inside, this thread draws from the copy."""
        # Swapping is exact if nobody else can draw, and lets a compiled callee run natively.
        return self._swapped() if threading.active_count() == 1 else self._redirected()

    @contextmanager
    def _swapped(self) -> Iterator[None]:
        shared = torch.get_rng_state()
        torch.set_rng_state(self.state())
        try:
            yield
        finally:
            self._generator.set_state(torch.get_rng_state())
            torch.set_rng_state(shared)

    @contextmanager
    def _redirected(self) -> Iterator[None]:
        with host.with_only_dispatch_mode(self):
            yield

    def __torch_dispatch__(
        self,
        operator: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kind, kwargs = host.name_of_overload(operator), dict(kwargs or {})
        places = [kwargs.get("device"), *(x.device for x in args if isinstance(x, torch.Tensor))]
        is_on_cpu = all(place in (None, torch.device("cpu")) for place in places)
        is_ours = may_draw(kind) and is_on_cpu and kwargs.get("generator") is None
        if is_ours and _takes_generator(kind):
            return packet(kind)(*args, **kwargs | {"generator": self._generator})
        with self._swapped() if is_ours else nullcontext():
            return operator(*args, **kwargs)


def take_back_draws(before: torch.Tensor, draw_again: Callable[[], object]) -> None:
    """Put torch's generator back, unless another thread has drawn from it too.

    That thread would get its numbers twice, and no order of the two threads' numbers is promised.
    """
    if threading.active_count() > 1:
        with (alone := Randomness(before)).private():
            draw_again()
        if not torch.equal(alone.state(), torch.get_rng_state()):
            return
    torch.set_rng_state(before)


@cache
def may_draw(kind: str) -> bool:
    return host.has_tag(kind, torch.Tag.nondeterministic_seeded)


@cache
def _takes_generator(kind: str) -> bool:
    parameters = (parameter for schema in schemas(kind) for parameter in schema.parameters)
    return any(each.name == "generator" and each.keyword_only for each in parameters)
