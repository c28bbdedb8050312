import math

import pytest
import torch
from library_operators import boxes, nms
from operator_cases import assert_same, assert_same_error, randn

import lampwork as lw


def suppress(boxes, scores, threshold):
    return nms(boxes, scores, threshold)


def test_any_number_of_boxes_with_tied_scores():
    compiled = lw.script(suppress)
    for count, threshold in [(40, 0.3), (150, 0.1), (17, 0.0), (33, -1.0), (1, 0.5), (0, 0.5)]:
        arguments = boxes(count), randn(count).round(), threshold
        assert torch.equal(compiled(*arguments), suppress(*arguments))
    assert not lw.explain(compiled, *arguments).fallbacks


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_boxes_and_scores_that_are_not_ordinary(dtype):
    odd, scores = boxes(40, dtype).t().contiguous().t(), randn(40, dtype=dtype)
    odd[0, 1], odd[1, 2], odd[2, 0], odd[3:5], odd[5] = math.nan, math.inf, -math.inf, 7, odd[6]
    odd[7] = odd[7].flip(0)
    scores[8:10], scores[10], scores[:3] = math.nan, -math.inf, 5
    assert_same(suppress, (odd, scores, 0.2))


def test_an_overlap_at_the_threshold_is_compared_in_float64():
    pair, scores = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 3]]), torch.tensor([2.0, 1])
    compiled = lw.script(suppress)
    for threshold, kept in [(0.3, [0]), (torch.tensor(0.3).item(), [0, 1])]:
        assert suppress(pair, scores, threshold).tolist() == kept
        assert compiled(pair, scores, threshold).tolist() == kept


def test_a_loop_over_classes_whose_boxes_data_choose():
    def per_class(boxes, scores):
        found = []
        for label in range(scores.size(1)):
            likely = scores[:, label] > 0.5
            found.append(boxes[likely][nms(boxes[likely], scores[likely, label], 0.2)])
        return torch.cat(found)

    assert_same(per_class, (boxes(30), randn(30, 3) - torch.tensor([0, 9, 0])))


@pytest.mark.parametrize("shapes", [[(3, 5), (3,)], [(3, 4), (2,)], [(3, 4), (3, 1)]])
def test_bad_shapes(shapes):
    assert_same_error(suppress, (*map(torch.ones, shapes), 0.5))
