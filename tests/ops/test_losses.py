import pytest
import torch
import torch.nn.functional as F
from operator_cases import (
    assert_same,
    assert_same_error,
    cases,
    randn,
)

import lampwork as lw

SCORES, OTHERS = randn(2, 6, 5)
LABELS = torch.tensor([0, 4, -100, 2, 2, 1])


@pytest.mark.slow
@cases(
    (
        lambda a, b: (
            F.mse_loss(a, b),
            F.l1_loss(a, b, reduction="sum"),
            F.huber_loss(a, b, "none"),
            F.smooth_l1_loss(a, b),
        ),
        SCORES,
        OTHERS,
    ),
    (
        lambda x, p: (
            F.binary_cross_entropy(x.sigmoid(), p),
            F.binary_cross_entropy_with_logits(x, p, x[0], pos_weight=p[0]),
        ),
        SCORES,
        OTHERS.sigmoid(),
    ),
    (
        lambda x, p: (F.kl_div(x, p, reduction="sum"), F.poisson_nll_loss(x, p * 3, full=True)),
        SCORES,
        OTHERS.relu(),
    ),
    (
        lambda x, y, w: (
            F.nll_loss(x, y, w),
            F.cross_entropy(x, y),
            F.cross_entropy(x, y, w, label_smoothing=0.2),
        ),
        SCORES,
        LABELS,
        randn(5).abs(),
    ),
    (lambda x, p: F.cross_entropy(x, p, reduction="none"), SCORES, OTHERS.softmax(1)),
    (lambda x, y: F.multi_margin_loss(x, y), SCORES, LABELS.clamp(min=0)),
    (
        lambda a, b, y: (
            F.margin_ranking_loss(a, b, y),
            F.hinge_embedding_loss(a, y),
            F.soft_margin_loss(a, y),
        ),
        SCORES,
        OTHERS,
        randn(6, 5).sign(),
    ),
    (
        lambda a, b, y: (
            F.cosine_embedding_loss(a, b, y),
            F.triplet_margin_loss(a, b, -b, swap=True),
        ),
        SCORES,
        OTHERS,
        randn(6).sign(),
    ),
)
def test_values(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda x, y: F.cross_entropy(x, y + 1), SCORES, LABELS),
    (lambda x, y: F.cross_entropy(x, y), SCORES, LABELS[1:]),
    (lambda x, p: F.binary_cross_entropy(x, p), SCORES, OTHERS.sigmoid()),
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)


@pytest.mark.parametrize("loss", [torch.kl_div, torch.ops.aten.kl_div, torch._C._nn.mse_loss])
def test_a_reduction_left_unsaid_is_that_of_the_function_called(loss):
    def program(a, b):
        return loss(a, b)

    arguments = SCORES, OTHERS.abs()
    assert_same(program, arguments)
    torch.testing.assert_close(lw.trace(program, arguments)(*arguments), program(*arguments))


def test_a_loss_that_runs_on_torch_has_the_default_reduction_of_its_schema():
    def program(a, labels):
        return torch.ops.aten.multilabel_margin_loss(a, labels)

    arguments = SCORES, torch.zeros(6, 5, dtype=torch.int64)
    with torch.overrides.BaseTorchFunctionMode():
        torch.testing.assert_close(lw.script(program)(*arguments), program(*arguments))


def test_soft_margin_overflows_as_eager_does():
    def program(x):
        return F.soft_margin_loss(x, -x)

    x = torch.tensor([4.0, 0.5]).half()
    torch.testing.assert_close(lw.script(program)(x), program(x))


def test_multilabel_margin_loss():
    def program(x, labels):
        return F.multilabel_margin_loss(x, labels, reduction="none")

    labels = torch.tensor([[3, 0, -1, 1, 2], [-1, 0, 0, 0, 0], [4, 4, 1, 2, 0]])
    assert_same(program, [randn(3, 5), labels])
    assert_same_error(program, [randn(3, 5), labels + 1])
