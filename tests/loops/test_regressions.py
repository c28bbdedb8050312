import pytest
import torch
from compiled_calls import agree

import lampwork as lw


def test_a_symbolic_size_that_is_one_does_not_confuse_the_order_of_dims():
    def f(x):
        for _ in range(6):
            x[::2] *= 2
        return x

    shapes = [(2, 33, 3), (8, 4, 2), (8, 4, 5)]
    agree(
        f, *([torch.arange(a * b * c * 1.0).view(a, b, c).permute(2, 1, 0)] for a, b, c in shapes)
    )


def test_a_temporary_that_was_rewritten_is_still_seen_through_a_branch():
    def written_by_reference(x, choice):
        y = x * 2
        y[1:].add_(1)
        either = y if choice else x
        early = y * 3
        either[0].add_(10)
        return early + 1, y + 0

    def read_by_reference(x, choice):
        y = x * 2
        y[1:].add_(1)
        either = y if choice else x
        early = either * 3
        y[0].add_(10)
        return early + 1

    for f in (written_by_reference, read_by_reference):
        agree(f, *([torch.randn(6, 9), torch.tensor(choice)] for choice in (True, False)))


def test_a_temporary_that_was_rewritten_is_still_seen_through_a_list():
    def f(x, count):
        y = x * 2
        y.t().mul_(x.t())
        items = [y]
        for i in range(int(count)):
            items.append(x + i)
        early = y * 3
        items[0].add_(10)
        return early + y

    agree(f, [torch.randn(6, 9), torch.tensor(3)])


def test_a_chain_is_not_sliced_across_a_write_to_what_it_reads():
    def f(q, k, v):
        scores = q @ k
        values = v * v
        early = scores @ values
        values[3] = 100.0
        return early, scores.amax(1), scores @ values

    shapes = [(1200, 8), (8, 1200), (1200, 16)]
    agree(f, [torch.randint(-3, 4, shape).float() for shape in shapes])


def test_a_parameter_is_updated_in_place_in_a_call_on_numpy():
    class Growing(torch.nn.Linear):
        def forward(self, x):
            self.bias += x
            return x * 2

    module = Growing(2, 2).requires_grad_(False)
    before = module.bias.clone()
    lw.script(module)(torch.ones(2).numpy())
    assert torch.equal(module.bias, before + 1)


def test_an_operand_that_is_converted_lays_out_the_result_as_its_copy_would():
    def f(x, y):
        return (y.expand(8, 3, 2) + x.permute(2, 1, 0)).stride()

    agree(f, *([torch.ones(2, 3, 8), torch.ones(3, 2, dtype=t)] for t in (torch.half, torch.float)))


def test_a_symbolic_size_that_is_broadcast_has_no_say_in_the_layout():
    def f(x, y, n):
        return (x[:, :n] * y.t()).stride()

    agree(f, *([torch.ones(3, 4), torch.ones(3, 3), n] for n in (3, 1, -3)))


def test_overlaps_that_eager_refuses():
    def after_a_join(z, choice):
        z = z * 2 if choice else z
        z[1:] += z[:-1]

    def through_an_expansion(x):
        x.expand(4, 2)[:, 0] = x[1]

    agree(after_a_join, [torch.ones(6)[::2], torch.tensor(True)])
    agree(through_an_expansion, [torch.ones(2)])


def test_an_overlap_of_two_arguments_is_refused_after_one_has_passed_a_join():
    @lw.script
    def f(x, row):
        x.copy_(row * 2 if x.sum() < 0 else row)

    x = torch.ones(3, 4)
    with pytest.raises(RuntimeError, match="overlaps"):
        f(x, x[-1])


def test_a_spaced_tensor_is_refused_as_its_own_source_after_a_join_with_a_dense_one():
    def f(z, choice):
        z.index_add_(0, torch.arange(z.size(0)), z if choice else z * 2)

    agree(f, *([torch.ones(3, 4)[:, ::2], torch.tensor(c)] for c in (True, False)), native=None)


def test_an_attribute_that_python_assigns_in_a_call_on_numpy_is_a_tensor():
    class Remembering(torch.nn.Module):
        def forward(self, x):
            self.new = x * 2

    lw.script(module := Remembering())(torch.ones(2).numpy())
    assert torch.equal(module.new, torch.full([2], 2.0))


@pytest.mark.parametrize("name", ["bias", "kept", "level"])
def test_a_module_refuses_an_assignment_at_once(name):
    class Careless(torch.nn.Linear):
        def forward(self, x):
            self.kept = self.weight
            setattr(self, name, 3 if name == "level" else x * 2)
            x.add_(1)

    module = Careless(2, 2).requires_grad_(False)
    module.kept, module.level = None, torch.nn.Buffer(torch.ones(2))
    with pytest.raises(TypeError, match=name):
        lw.script(module)(x := torch.ones(2).numpy())
    assert module.kept is module.weight and x[0] == 1


def test_shapes_that_eager_refuses_or_treats_oddly():
    ones, none = torch.ones, torch.tensor(0)
    agree(lambda a, b: torch.linalg.vecdot(a, b), [ones(1), ones(3)], [ones(3), ones(3)])
    agree(lambda a, b: torch.cross(a, b, dim=1), [ones(()), ones(2, 3)], [ones(2, 3), ones(2, 3)])
    agree(lambda a: torch.cross(a, a), [ones(())], [ones(2)])
    agree(lambda a, w, b: torch.bilinear(a, a, w, b), [ones(3), ones(2, 3, 3), ones(())])
    agree(lambda x: x.take_along_dim(x.long() * 0, 0), [ones(())])
    agree(lambda x, end: x.diff(0, append=end), [ones(3, 3), ones(2, 1)], [ones(3, 3), ones(3, 1)])
    agree(lambda x, n: torch.pixel_unshuffle(x[: int(n)], 2), [ones(1, 1, 4, 4), none], native=None)
