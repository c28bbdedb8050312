import ctypes
import gc
import signal
import sys
import threading
import weakref
from contextlib import suppress

import numpy as np
import pytest
import torch
from native_programs import INT, Program, add_vectors, scalar, tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch_bindings import reconnected

from lampwork.codegen.abi import ALIGNMENT, Context, Descriptor, Status, Tag
from lampwork.codegen.builder import I32, I64, NULL, PTR, VOID, WORD, constant
from lampwork.codegen.support.interface import ELEMENT_DTYPES
from lampwork.ir.dtypes import DType
from lampwork.ir.expr.buffers import Role
from lampwork.runtime.native.binding import Host, ScalarParameter, TensorParameter

FLOAT = DType.FLOAT32


@pytest.fixture(params=["numpy", "fast", "public"])
def host(request):
    if request.param == "numpy":
        yield Host.NUMPY
    else:
        with reconnected(request.param):
            yield Host.TORCH


def make(host, values):
    array = np.array(values, np.float32)
    return array if host is Host.NUMPY else torch.from_numpy(array)


def address(x):
    return x.ctypes.data if isinstance(x, np.ndarray) else x.data_ptr()


def base(x):
    return x.base if isinstance(x, np.ndarray) else x._base


def identity(parameter, host=None):
    f = Program(parameter)
    f.finish(*[tensor(f.arguments[0], parameter.dtype)] * 2)
    return f.bound(parameter.host if host is None else host)


def tail(parameter, role=Role.VIEW, host=None, dtype=FLOAT):
    f = Program(parameter)
    storage, data, _, length, stride = f.arguments[0]
    second = f.offset(data, stride, "float")
    f.finish(tensor([storage, second, role, f.sub(length, 1), stride], dtype))
    return f.bound(parameter.host if host is None else host)


def empty(host):
    f = Program(INT, INT)
    layout = [*f.arguments, 1, f.arguments[0]]
    f.finish(tensor([*f.allocate_result(FLOAT, layout), Role.OWNER, *layout]))
    return f.bound(host)


@pytest.mark.parametrize("long_running", [False, True])
def test_add(host, long_running):
    add = add_vectors(TensorParameter(host, FLOAT, 1)).bound(host, long_running)
    x = make(host, range(8))
    code, total = add(x[::2], x[4:])
    assert (code, type(total), total.tolist()) == (0, type(x), [4, 7, 10, 13])
    assert add(x[:0], x[:0])[1].shape == (0,)
    assert add(x, x[1:]) is None
    with pytest.raises(TypeError, match="takes 2 arguments"):
        add(x)


def test_negative_strides():
    x = make(Host.NUMPY, range(3))
    assert (
        add_vectors(TensorParameter(Host.NUMPY, FLOAT, 1)).bound()(x, x[::-1])[1].tolist()
        == [2] * 3
    )
    assert tail(TensorParameter(Host.NUMPY, FLOAT, 1))(x[::-1])[1].tolist() == [1, 0]


def test_scalars_and_constants():
    dtypes = (DType.INDEX, DType.FLOAT64, DType.BOOL)
    f = Program(*map(ScalarParameter, dtypes))
    stored = f.load(I64, f.load_word(PTR, f.constants, 1))
    f.finish(*map(scalar, f.arguments, dtypes), scalar(stored), code=3)
    echo = f.bound(constants=[np.array([1]), np.array([42])])
    gc.collect()
    assert repr(echo(-1, -1.0, True)) == "(3, -1, -1.0, True, 42)"
    assert repr(echo(-(2**63), 0.5, False)) == f"(3, {-(2**63)}, 0.5, False, 42)"
    assert echo(2**63, 0.5, False) is None


@pytest.mark.parametrize("dtype", ELEMENT_DTYPES, ids=str)
def test_only_the_right_dtype_fits(host, dtype):
    echo = identity(TensorParameter(host, dtype, 1))
    for other in ELEMENT_DTYPES:
        if host is Host.NUMPY:
            x = np.zeros(2, other.numpy)
        else:
            x = torch.zeros(2, dtype=getattr(torch, other.name.lower()))
        result = echo(x)
        assert result[1] is result[2] is x if other is dtype else result is None


def test_arrays_that_do_not_fit():
    echo = identity(TensorParameter(Host.NUMPY, FLOAT, 1, written=True))
    frozen = np.broadcast_to(np.float32(1), 3)
    misaligned = np.zeros(9, np.uint8)[1:].view(np.float32)
    packed = np.zeros(3, "f4,u1")["f0"]
    swapped = np.zeros(3, np.dtype("f4").newbyteorder())
    for x in (frozen, misaligned, packed, swapped, np.zeros((1, 1), "f4"), torch.ones(1), None):
        assert echo(x) is None
    assert not tail(TensorParameter(Host.NUMPY, FLOAT, 1))(frozen)[1].flags.writeable
    assert identity(TensorParameter(Host.NUMPY, DType.INT64, 1))(np.zeros(1, np.longlong))


def test_tensors_that_do_not_fit(each_binding):
    echo = identity(TensorParameter(Host.TORCH, FLOAT, 1))
    with FakeTensorMode():
        fake = torch.ones(2)
    emptied = torch.ones(4)[1:]
    emptied.untyped_storage().resize_(0)
    misfits = [
        torch.ones(2, 2),
        torch.ones(2, device="meta"),
        torch.ones(2).to_sparse(),
        torch.ones(2).to_mkldnn(),
        torch._efficientzerotensor(2),
        fake,
        emptied,
    ]
    results = [echo(x) for x in misfits]

    def record(x):
        results.extend([echo(x), echo(x[1:])])
        return x.sum()

    torch.vmap(record)(torch.ones(2, 3))
    torch.func.grad(record)(torch.ones(3))
    torch.func.functionalize(record)(torch.ones(3))
    assert [result is None for result in results] == [True] * (len(misfits) + 6)


def test_strides_arrive_as_they_are():
    f = Program(TensorParameter(Host.TORCH, FLOAT, 3))
    f.finish(*map(scalar, f.arguments[0][Descriptor.SIZES :]))
    x = torch.zeros(9).as_strided((1, 2, 3), (7, 0, 2))
    assert f.bound()(x)[1:] == (*x.shape, *x.stride())


@pytest.mark.parametrize("rows", [3, 300_000])
def test_results_are_ordinary_tensors(host, rows):
    new = empty(host)
    for _ in range(3):
        x = new(rows, 2)[1]
        assert (x.shape, base(x), address(x) % ALIGNMENT) == ((rows, 2), None, 0)
        x[...] = 5
        if host is Host.NUMPY:
            assert x.flags.owndata and x.flags.f_contiguous
            x.resize((rows, 5), refcheck=False)
        else:
            assert (x.stride(), x._version) == ((1, rows), 1)
            x.resize_(rows, 5)
        assert (x[0, 0], x.shape) == (5, (rows, 5))


def test_a_result_with_no_dims(host):
    f = Program()
    storage, data = f.allocate_result(FLOAT, [])
    f.store(constant("float", 2.5), data)
    f.finish(tensor([storage, data, Role.OWNER]))
    x = f.bound(host)()[1]
    assert (type(x), x.shape, x.item()) == (type(make(host, [])), (), 2.5)


def test_views_of_an_argument(host):
    x = make(host, range(4))[1:] if host is Host.NUMPY else torch.arange(4.0)[1:]
    view = tail(TensorParameter(host, FLOAT, 1))(x)[1]
    assert view.tolist() == [2, 3] and base(view) is base(x)
    view[0] = 9
    assert x[1] == 9
    bits = tail(TensorParameter(host, FLOAT, 1), dtype=DType.INT32)(x)[1]
    assert bits.tolist() == np.array([9, 3], np.float32).view(np.int32).tolist()


def test_detached_view_shares_the_version():
    x = torch.ones(3, requires_grad=True)
    view = tail(TensorParameter(Host.TORCH, FLOAT, 1), Role.DETACHED)(x)[1]
    view.add_(1)
    assert (view.requires_grad, x._version, x.tolist()) == (False, 1, [1, 2, 2])


def test_an_owner_of_the_other_host_is_shared(host):
    other = Host(1 - host)
    x, parameter = make(other, range(3)), TensorParameter(other, FLOAT, 1)
    references = sys.getrefcount(x)
    _, first, second = identity(parameter, host)(x)
    view = tail(parameter, host=host)(x)[1]
    assert first is second and type(first) is type(view) is type(make(host, []))
    assert (address(first), address(view)) == (address(x), address(x) + 4)
    gone = weakref.ref(first)
    del first, second, view
    assert gone() is None and sys.getrefcount(x) == references


def test_bfloat16_crosses_both_ways():
    x = torch.tensor([1.5], dtype=torch.bfloat16)
    array = identity(TensorParameter(Host.TORCH, DType.BFLOAT16, 1), Host.NUMPY)(x)[1]
    back = identity(TensorParameter(Host.NUMPY, DType.BFLOAT16, 1), Host.TORCH)(array)[1]
    assert back.dtype is torch.bfloat16 and torch.equal(back, x)


@pytest.mark.parametrize("with_owner", [False, True])
def test_results_in_plain_storage_share_it(host, with_owner):
    f = Program()
    storage, data = f.allocate(16)
    for index in range(4):
        f.store(constant("float", index), f.offset(data, index, "float"))
    last = [Role.OWNER, 2, 2, 1, 2] if with_owner else [Role.VIEW, 2, 2, 1, 2]
    f.finish(tensor([storage, f.offset(data, 4), Role.VIEW, 2, 2]), tensor([storage, data, *last]))
    run = f.bound(host)
    _, odd, square = run()
    assert base(odd) is (square if with_owner else base(square))
    odd[1] = 7
    run()
    assert (odd.tolist(), square.tolist()) == ([1, 7], [[0, 2], [1, 7]])


def test_lists(host):
    f = Program(TensorParameter(host, FLOAT, 1))
    whole = f.arguments[0]
    (tensors, descriptors), (numbers, words) = f.allocate(10 * WORD), f.allocate(2 * WORD)
    f.fill(descriptors, [*whole, *whole[:2], Role.VIEW, 1, 1])
    f.fill(words, [4, -5])
    f.finish(
        [Tag.LIST, FLOAT, 1, 2, descriptors, tensors],
        [Tag.LIST, DType.INDEX, -1, 2, words, numbers],
        [Tag.LIST, FLOAT, 2, 0, NULL, NULL],
        scalar(6),
    )
    x = make(host, [1, 2])
    _, (same, first), *rest = f.bound(host)(x)
    assert same is x and first.tolist() == [1] and rest == [[4, -5], [], 6]


def test_absurd_sizes_raise(host):
    new = empty(host)
    for sizes in [(-1, 1), (-1, -1), (2**62, 4), (2**32, 2**32), (2**45 - 64, 1)]:
        with pytest.raises(MemoryError):
            new(*sizes)
    f = Program(INT)
    f.finish(scalar(f.convert("ptrtoint", f.allocate(f.arguments[0])[1], I64)))
    allocate = f.bound(host)
    for size in (-1, 2**63 - 1, 2**47 - 1):
        with pytest.raises(MemoryError):
            allocate(size)
    assert all(allocate(size)[1] % ALIGNMENT == 0 for size in (0, 1, 100, 5000, 2**16, 2**23))


@pytest.mark.slow
@pytest.mark.parametrize("host", ["numpy", "fast"], indirect=True)
def test_large_results_reuse_only_what_was_dropped(host):
    new = empty(host)
    keepers = [lambda x: x, lambda x: x[1:], np.asarray]
    if host is Host.TORCH:
        keepers += [torch.Tensor.untyped_storage, torch.Tensor.detach]
    for keep in keepers:
        x = new(500_001, 1)[1]
        first, kept = address(x), keep(x)
        del x
        assert address(new(500_001, 1)[1]) != first
        del kept

    gc.collect()
    resource = pytest.importorskip("resource")

    def faults_to_fill():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        ctypes.memset(address(x := new(10**7, 1)[1]), 0, x.nbytes)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    assert min(faults_to_fill() for _ in range(3)) < 10


@pytest.mark.linux
@pytest.mark.parametrize("status", [0, Status.GUARD_FAILED, Status.OUT_OF_MEMORY])
def test_memory_is_steady(host, status):
    f = Program(TensorParameter(host, FLOAT, 1))
    plain, freed = f.allocate(400), f.allocate_result(FLOAT, [100, 1])
    result = f.allocate_result(FLOAT, [100, 1])
    f.service(Context.FREE, VOID, freed[0])
    descriptors = [f.arguments[0], [*plain, Role.VIEW, 9, 1], [*result, Role.OWNER, 100, 1]]
    f.finish(*map(tensor, descriptors), code=status)
    run, x = f.bound(host, long_running=True), make(host, [1])

    def pages_after(calls):
        for _ in range(calls):
            with suppress(MemoryError):
                run(x)
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1])

    references, before = sys.getrefcount(x), pages_after(100)
    assert pages_after(30_000) - before < 100
    assert sys.getrefcount(x) == references


@pytest.mark.parametrize("long_running", [False, True])
def test_a_signal_handler_stops_a_loop(long_running):
    f = Program()
    f.call("raise", I32, constant(I32, signal.SIGINT))
    with f.forever(), f.when(f.compare("ne", f.service(Context.POLL, I64), 0)):
        f.leave(Status.INTERRUPTED)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            f.bound(long_running=long_running)()
    finally:
        signal.signal(signal.SIGINT, previous)


def test_other_threads_run_during_a_long_call():
    f = Program(TensorParameter(Host.NUMPY, DType.INT64, 1, written=True))
    flag = f.arguments[0][Descriptor.DATA]
    f.store_atomic(1, flag)
    with f.forever() as answered:
        f.jump_unless(f.compare("eq", f.load_atomic(flag), 1), answered)
    f.finish()
    shared = np.zeros(1, np.int64)

    def answer():
        while shared[0] == 0:
            pass
        shared[0] = 2

    run, thread = f.bound(long_running=True), threading.Thread(target=answer)
    thread.start()
    assert run(shared) == (0,)
    thread.join()
