"""Every test here runs with each vector width, since each gives other schedules."""

import pytest
import torch
from vector_widths import WIDTHS, retuned, vectors_of


@pytest.fixture(autouse=True, params=WIDTHS, ids="{}-byte".format)
def vector_width(request):
    torch.manual_seed(0)
    with vectors_of(request.param), retuned(request.node.nodeid), torch.no_grad():
        yield
