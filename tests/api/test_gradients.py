"""`torch.autograd.grad` inside a program, `lw.grad` and `lw.value_and_grad`."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from gradient_checks import check_gradients, leaves
from torch import Tensor, nn

import lampwork as lw


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen, self.narrow = nn.Linear(1, 6), nn.Linear(6, 1)

    @torch.jit.export
    def energy(self, positions: Tensor, pairs: Tensor) -> Tensor:
        distances = torch.linalg.vector_norm(positions[pairs[0]] - positions[pairs[1]], 2, 1, True)
        return (
            torch.zeros_like(positions[:, :1])
            .index_add(0, pairs[0], self.narrow(self.widen(distances).tanh()))
            .square()
            .sum()
        )

    def forward(self, positions: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        positions.requires_grad_(True)
        energy = self.energy(positions, pairs)
        slope = torch.autograd.grad(
            [energy], [positions], retain_graph=True, create_graph=self.training
        )[0]
        assert slope is not None
        return energy, -slope


def atoms(count=5):
    first = torch.arange(2 * count) % count
    return [
        torch.randn(count, 3, dtype=torch.float64),
        torch.stack([first, (first + 1 + first % 2) % count]),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_forces_and_training_on_them(training):
    check_gradients(Potential().double().train(training), atoms(), atoms(7))


def test_forces_from_numpy():
    model, args = Potential().double().eval(), atoms()
    compiled, arrays = lw.script(model), [x.numpy().copy() for x in args]
    for ours, theirs in zip(compiled(*arrays), model(*args), strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=1e-12)
    assert not lw.explain(compiled, *arrays).fallbacks


WITHOUT_TORCH = """
import sys
import numpy as np, lampwork as lw
data = np.load(sys.argv[1])
for path in sys.argv[2:]:
    model = lw.load(path)
    forces = model(data["positions"], data["pairs"])[1]
    np.testing.assert_allclose(forces, data["forces"], atol=1e-12)
    slope = lw.grad(model.energy)(data["positions"], data["pairs"])
    np.testing.assert_allclose(-slope, data["forces"], atol=1e-12)
assert "torch" not in sys.modules
"""


@pytest.mark.slow
def test_forces_from_files_without_torch(tmp_path):
    model, (positions, pairs) = Potential().double().eval(), atoms()
    paths = [tmp_path / name for name in ("data.npz", "model.pt", "model.lamp")]
    forces = model(positions.clone(), pairs)[1]
    np.savez(paths[0], positions=positions.numpy(), pairs=pairs.numpy(), forces=forces.numpy())
    torch.jit.script(model).save(paths[1])
    lw.save(lw.script(model), paths[2])
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *paths], check=True)


@pytest.mark.slow
def test_a_loaded_archive_trains_on_forces(tmp_path):
    model = Potential().double()
    torch.jit.script(model).save(tmp_path / "model.pt")
    loaded, args = lw.load(tmp_path / "model.pt"), atoms()
    for function in (model, loaded):
        function(*copy.deepcopy(args))[1].square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()][:3] for m in (loaded, model)))


def unused(x, y):
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
    slopes = torch.autograd.grad(x.sin().sum(), (x, y), allow_unused=True)
    return slopes[0], y.detach() if slopes[1] is None else slopes[1]


def seeded(x, y):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad([x.exp(), x * y], x, [y, torch.ones_like(x)])
    return slope


def twice(x, y):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad((x * y).softmax(0).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope[0], x)[0]


def switched_off(x, y):
    x = (x + y).requires_grad_()
    (slope,) = torch.autograd.grad(x.sin().sum(), x)
    x.requires_grad_(False)
    return slope * x


def flat(x, y):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(x.floor().sum() + x.sign().sum(), x, create_graph=True)[0]


def descend(x, y):
    for _ in range(20):
        x = x.detach().requires_grad_()
        x = x - 0.1 * torch.autograd.grad((x - y).cos().sum(), x)[0]
    return x.detach()


def through_loop(x, y):
    start = x = x.detach().requires_grad_()
    while x.abs().sum() > 0.1:
        x = (x * y).tanh() * 0.3
    return torch.autograd.grad(x.sum(), start)[0]


def in_branch(x, y):
    x = x.detach().requires_grad_()
    energy = (x * y).sin().sum()
    return torch.autograd.grad(energy, x)[0] if y.abs().sum() > 0 else y * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "program", [unused, seeded, twice, switched_off, flat, descend, through_loop, in_branch]
)
def test_grad_inside_a_function(program):
    check_gradients(program, [x.detach() for x in leaves((4,), (4,))])


def by_a_loops_result(x, steps: int):
    h, total = x * 2, x.sum() * 0
    for _ in range(steps):
        h = h.sin()
        total = total + (h * h).sum()
    return torch.autograd.grad([total + h.sum()], [h])[0]


def by_what_a_loop_carries(x, steps: int):
    h = x
    for _ in range(steps):
        h = h - 0.1 * torch.autograd.grad([(h * x).sin().sum()], [h], create_graph=True)[0]
    return h.detach()


@pytest.mark.parametrize("program", [by_a_loops_result, by_what_a_loop_carries])
def test_grad_by_a_tensor_that_has_another_name_in_a_loop(program):
    compiled, (x,) = lw.script(program), leaves((3,))
    for steps in (6, 7):
        torch.testing.assert_close(compiled(x, steps), program(x, steps))


def test_eagers_errors():
    def by_unused(x, y):
        return torch.autograd.grad(x.sum(), y)

    def by_constant(x):
        return torch.autograd.grad(x.sum(), x)

    with pytest.raises(RuntimeError, match="allow_unused"):
        lw.script(by_unused)(*leaves((2,), (2,)))
    with pytest.raises(RuntimeError, match="does not require grad"):
        lw.script(by_constant)(torch.ones(2))


def test_a_history_between_the_callers_tensors_is_followed():
    def program(x, y):
        return torch.autograd.grad((x * y).sum(), x, retain_graph=True)[0]

    compiled, (x, y) = lw.script(program), leaves((3,), (3,))
    for other in (y, x.sin()):
        torch.testing.assert_close(compiled(x, other), program(x, other))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_one_tensor_passed_twice_gets_both_gradients(requires_grad, order):
    def program(x, y):
        x.requires_grad_()
        return torch.autograd.grad((x.sin() * y).sum(), x, create_graph=True)[0]

    compiled = lw.script(program)
    for is_same in order:
        x, y = (torch.randn(3, requires_grad=requires_grad) for _ in range(2))
        args = (x, x if is_same else y)
        twins = copy.deepcopy(args)
        torch.testing.assert_close(compiled(*args), program(*twins))


def test_numpy_falls_back_to_torch_with_grad_mode_on():
    def program(x):
        x.requires_grad_()
        return torch.autograd.grad(x.lgamma().sum(), x)[0]

    x = np.array([1.5, 2.5])
    np.testing.assert_allclose(lw.script(program)(x), torch.tensor(x).digamma().numpy())


def energy(x, y, scale=1.0):
    return (x * y).sin().sum() * scale


def test_grad_and_value_and_grad():
    x, y = (t.detach() for t in leaves((3,), (3,)))
    torch.testing.assert_close(lw.grad(energy)(x, y, scale=2.0), 2 * y * (x * y).cos())
    function = lw.value_and_grad(lw.script(energy), argnums=(1, 0))
    with torch.no_grad():
        value, slopes = function(x, y)
    torch.testing.assert_close((slopes, value), torch.func.grad_and_value(energy, (1, 0))(x, y))
    assert not x.requires_grad and not lw.explain(function, x, y).fallbacks
    np.testing.assert_allclose(lw.grad(energy, -1)(x.numpy(), y.numpy()), slopes[0].numpy())


def test_grad_of_grad_and_of_an_unused_argument():
    def cube(x, y):
        return x**3

    x = np.array(2.0)
    assert lw.grad(lw.grad(cube))(x, x) == 12
    assert lw.grad(cube, (0, 1))(x, x) == (12, 0)


def test_grad_is_differentiable_by_the_parameters():
    module, (x,) = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double(), leaves((3,))
    slopes = lw.grad(module)(x.detach()), torch.autograd.grad(module(x), x, create_graph=True)[0]
    torch.testing.assert_close(
        *(torch.autograd.grad(s.square().sum(), module[0].weight) for s in slopes)
    )


@pytest.mark.parametrize(
    ("argnums", "error"), [(2, TypeError), ("x", TypeError), ((0, 0), ValueError)]
)
def test_bad_argnums(argnums, error):
    with pytest.raises(error, match="argnums"):
        lw.grad(energy, argnums)(torch.ones(2), torch.ones(2))


def test_a_result_that_is_not_one_number_raises():
    with pytest.raises(RuntimeError, match="scalar outputs"):
        lw.grad(nn.Tanh())(torch.ones(2))


def doubled(gradient):
    return gradient * 2


@torch.jit.ignore
def in_python(x):
    return x * 1


def by_an_intermediate(x):
    hidden = in_python(x) * x
    energy = in_python(hidden.sin()).sum() + hidden.sum()
    return torch.autograd.grad(energy, hidden, create_graph=True)[0]


def hooked_after_use(x):
    hidden = x * x
    wave = hidden.sin()
    hidden.register_hook(doubled)
    return wave + hidden


@pytest.mark.parametrize("program", [by_an_intermediate, hooked_after_use])
def test_a_tensor_between_native_stretches_sees_all_of_its_gradient(program):
    check_gradients(program, leaves((3,)), native=False)


def test_one_result_may_be_differentiated_by_another():
    def program(x):
        hidden = x * x
        return hidden, hidden.sin().sum()

    hidden, total = lw.script(program)(torch.randn(5, requires_grad=True))
    torch.testing.assert_close(torch.autograd.grad(total, hidden)[0], hidden.cos())


@torch.jit.ignore
def close_pairs(positions):
    return (torch.cdist(positions, positions) < 2).fill_diagonal_(False).nonzero().T


def test_forces_are_native_after_a_neighbour_list_in_python():
    def forces(positions, stiffness):
        positions = positions.detach().requires_grad_()
        i, j = close_pairs(positions)
        energy = (stiffness * (positions[i] - positions[j]).norm(dim=1).sin()).sum()
        return energy, torch.autograd.grad([energy], [positions], create_graph=True)[0]

    def observe(function):
        energy, slope = function(positions, stiffness)
        return slope, torch.autograd.grad(energy + slope.square().sum(), stiffness)

    positions, stiffness = torch.randn(6, 3).double(), torch.ones(()).double().requires_grad_()
    compiled = lw.script(forces)
    torch.testing.assert_close(observe(compiled), observe(forces))
    assert "aten::grad" not in str(lw.explain(compiled, positions, stiffness).fallbacks)
