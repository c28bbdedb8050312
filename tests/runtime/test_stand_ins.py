"""An operator that falls back on torch treats any NumPy array as the caller's own memory."""

import numpy as np
import pytest
import torch

import lampwork as lw

ARRAYS = {
    "reversed": lambda: np.ones(4, "f")[::-1],
    "byte-swapped": lambda: np.ones(4, ">f4"),
    "unaligned": lambda: np.zeros(17, np.uint8)[1:].view("f"),
    "field": lambda: np.ones(4, "f4,u1")["f0"],
}


def write(x):
    x += 1
    torch.special.airy_ai(x, out=x)
    torch.special.airy_ai(x[:2], out=x[2:])


@pytest.mark.parametrize("kind", ARRAYS)
def test_writes_reach_the_array(kind):
    x = ARRAYS[kind]()
    want = torch.tensor(x.tolist())
    write(want)
    lw.script(write)(x)
    assert x.tolist() == want.tolist()


def test_a_list_keeps_its_arrays():
    def f(items):
        write(items[0])
        items.append(items[0])

    items, want = [x := ARRAYS["reversed"]()], torch.ones(4)
    write(want)
    lw.script(f)(items)
    assert [item is x for item in items] == [True, True] and x.tolist() == want.tolist()


def test_a_write_that_cannot_be_honoured_is_refused():
    def f(x, y):
        torch.special.airy_ai(y, out=x)

    compiled, x = lw.script(f), np.ones(4, "f")
    for args in ((x, x[::-1]), (x[::-1], x)):
        with pytest.raises(ValueError, match="overlaps"):
            compiled(*args)
    x.flags.writeable = False
    compiled(np.ones(4, "f"), x)
    with pytest.raises(ValueError, match="read-only"):
        compiled(x, np.zeros(4, "f"))
