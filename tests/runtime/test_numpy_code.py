"""In a call on torch's tensors, the program's own NumPy arrays are NumPy's."""

import numpy as np
import pytest
import torch

import lampwork as lw

TABLE, X = np.array([[1, 2, 4], [0, 7, 3]], dtype=np.float32), torch.ones(3)


def methods(x):
    return x * TABLE.std(), TABLE[0].repeat(2), TABLE.max(0), TABLE.transpose(0, 1), TABLE.size


def rows(x):
    first, _ = TABLE
    for row in TABLE:
        x = x + float(row.var())
    return x, first, TABLE, isinstance(TABLE, torch.Tensor), TABLE.dtype, TABLE.shape


def round_trip(x):
    values = x.numpy() * np.arange(3)
    values[0] = 5
    return torch.from_numpy(values / 3) + x, values.argsort(), values.var()


@pytest.mark.parametrize("program", [methods, rows, round_trip])
def test_numpys_meaning(program):
    compiled = lw.script(program)
    for _ in range(4):
        assert repr(compiled(X)) == repr(program(X))


def test_an_operand_of_a_tensor_is_read_natively():
    table = TABLE.copy()
    compiled = lw.script(lambda x: x * table + torch.as_tensor(table).std())
    for _ in range(2):
        table += 1
        tensor = torch.from_numpy(table)
        torch.testing.assert_close(compiled(X), X * tensor + tensor.std())
    assert lw.explain(compiled, X).fallbacks == []
