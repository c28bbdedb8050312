from lampwork.ir.expr import Var
from lampwork.ops.layout import dense_strides, is_dense, stride_order
from lampwork.ops.scalars import MAX_SIZE, Sym


def test_a_size_that_happens_to_be_one_keeps_its_place():
    shape = [Sym(Var("size", hint=hint, bounds=(0, MAX_SIZE))) for hint in (1, 1, 5)]
    for order in ((0, 1, 2), (2, 1, 0), (1, 0, 2), (2, 0, 1)):
        strides = dense_strides(shape, order)
        assert stride_order(strides) == order and is_dense(shape, strides)
