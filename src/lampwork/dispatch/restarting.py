"""Interprets a call from its start, after native code with gradients has given it up."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from lampwork.dispatch.learning import Learner
from lampwork.dispatch.plain import Plain
from lampwork.hosts.torch.loaded import is_grad_enabled, is_torch_tensor
from lampwork.ir.containers import parts
from lampwork.ir.graph import Block, Node
from lampwork.runtime.fallback.container_dtypes import as_taken
from lampwork.runtime.fallback.host_calls import Made
from lampwork.runtime.fallback.interpreter import Environment
from lampwork.runtime.fallback.profile import Profile


class Restarter(Learner):
    """It does not make again the calls that native code has `made`."""

    def __init__(self, profile: Profile, faster: Plain, made: Sequence[Made]) -> None:
        super().__init__(profile, faster)
        self._made = deque(made)

    def run_block(self, block: Block, env: Environment) -> None:
        (Plain if self._made else Learner).run_block(self, block, env)

    def run_operator(self, node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        if self._made and self._made[0][0] is node:
            _, result = self._made.popleft()
            if isinstance(result, BaseException):
                raise result
            if not _lacks_history((args, kwargs), result):
                return as_taken(result)
        return super().run_operator(node, args, kwargs)


def _lacks_history(operands: object, result: object) -> bool:
    """Whether an operator that used to give integers has now given what a gradient passes."""
    is_tracked = any(is_torch_tensor(x) and x.requires_grad for x in parts(operands))
    tensors = filter(is_torch_tensor, parts(result))
    is_smooth = any(x.is_floating_point() or x.is_complex() for x in tensors)
    return is_tracked and is_smooth and is_grad_enabled()
