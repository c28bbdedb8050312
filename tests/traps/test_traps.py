"""Each trap gives what eager gives, and does so natively unless it needs torch."""

import pytest
from conformance.verdicts import Kind
from conformance.ways import WAYS
from traps.comparison import check_trap
from traps.kit import TRAPS, eager

# Random numbers and gradients are torch's own.
NEEDS_TORCH = {
    "random_draws_are_neither_merged_nor_redrawn",
    "train_and_eval_switch_after_compiling",
    "gradients_flow_through_in_place_ops_on_views",
    "backward_notices_a_saved_input_was_overwritten",
}


@pytest.mark.parametrize("name", TRAPS)
def test_trap(name):
    direction, run = next(iter(TRAPS[name].runs.items()))
    assert list(run(eager)), "it observes nothing"
    verdict = check_trap(name, direction, WAYS["script"])
    assert verdict.kind is Kind.NATIVE or name in NEEDS_TORCH, verdict.reason
