"""What a model file holds for the parts of `torch.distributions` that look into classes.

A file's class has a getter and a setter for each `lazy_property`, and a constant that marks it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.distributions import constraints

# Before a lazy property's name, these name its mark and the attribute that holds its value.
LAZY, COMPUTED = "_lampwork_lazy_", "_lampwork_computed_"
_NO_DIMS = torch.Size()


def lazily(owner: Any, attribute: Any, compute: Any) -> Any:
    if not hasattr(owner, attribute):
        with torch.enable_grad():
            value = compute(owner)
        setattr(owner, attribute, value)
    return getattr(owner, attribute)


def start_distribution(
    self: Any, batch_shape: Any = _NO_DIMS, event_shape: Any = _NO_DIMS, validate_args: Any = None
) -> None:
    """`Distribution.__init__`, which checks each parameter that it need not compute."""
    self._batch_shape, self._event_shape = batch_shape, event_shape
    if validate_args is not None:
        self._validate_args = validate_args
    if self._validate_args:
        for name, constraint in self.arg_constraints.items():
            is_given = hasattr(self, COMPUTED + name) or not hasattr(self, LAZY + name)
            is_checked = is_given and not constraints.is_dependent(constraint)
            if is_checked and not constraint.check(getattr(self, name)).all():
                raise ValueError(f"the distribution's parameter `{name}` has invalid values")
