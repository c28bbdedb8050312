from collections import namedtuple

import torch

from lampwork.ir.containers import copied, map_leaves, map_parts, parts

Pair = namedtuple("Pair", "left right")


class Degree(tuple):
    def __new__(cls, text):
        return super().__new__(cls, (int(text[0]), text[1]))


def doubled(value):
    return value * 2 if type(value) is int else value


def test_parts_come_in_order_and_a_cycle_ends():
    shared = [1]
    value = [shared, {"k": slice(2, 3)}, shared]
    value.append(value)
    leaves = [part for part in parts(value) if not isinstance(part, list | dict | slice)]
    assert leaves == [1, "k", 2, 3, None, 1]


def test_tuples_keep_their_classes_whatever_their_constructors_take():
    value = [Pair(1, 2), Degree("1o"), torch.Size([3])]
    for result in (map_leaves(value, doubled), map_parts(value, doubled)):
        assert result == [(2, 4), (2, "o"), (6,)]
        assert list(map(type, result)) == [Pair, Degree, torch.Size]


def test_only_containers_that_change_are_copied():
    same, changed = ["a"], [1]
    result = map_parts((same, changed), doubled)
    assert result[0] is same
    assert (result[1], changed) == ([2], [1])


def test_a_copy_shares_as_the_original_does():
    shared = [1]
    first, second = copied((shared, {"k": shared}), {})
    assert first is second["k"]
    assert first is not shared
