"""A signal that stops native code leaves attributes and tensors as one step left them."""

import signal

import pytest
import torch
from compiled_calls import watching
from torch import nn

import lampwork as lw

pytestmark = pytest.mark.usefixtures("each_binding")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.steps = 0, 0
        self.total, self.marks = torch.zeros(2, dtype=torch.float64), torch.zeros(1).double()

    def forward(self, outer, inner):
        self.calls += 1
        for _ in range(outer):
            for _ in range(inner):
                self.steps += 1
                self.total = self.total + 1
                self.marks.add_(1)
        return self.total


@pytest.mark.posix
@pytest.mark.parametrize("counts", [(10**12, 7), (7, 10**12)])
def test_attribute_writes_survive(counts):
    compiled = lw.script(module := Counting())
    with watching() as variants:
        for some in (5, 6, 7):
            compiled(some, some + 1)
    assert not any(variant.refusal for variant in variants)
    before = module.steps

    def once_it_has_started(*_):
        if module.marks > before:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt("ours")

    handler = signal.signal(signal.SIGVTALRM, once_it_has_started)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)
    try:
        with pytest.raises(KeyboardInterrupt, match="ours"):
            compiled(*counts)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
    assert module.calls == 4 and module.steps > before
    assert module.steps == module.total[0] == module.marks
    assert compiled(5, 5)[0] == module.steps
