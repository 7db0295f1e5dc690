import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import kvcuda as kv
from kvcuda.testing import hold

from ..helpers import FP8, WIDE, assert_same, canary, noise, put

DTYPES = [*WIDE, *FP8, "float64", "int64", "int32", "int16", "uint8"]
MEMORIES = ["device", "pinned", "mapped"]
shapes = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6)


def draw_view(data, ours, theirs):
    for _ in range(data.draw(st.integers(0, 3))):
        if data.draw(st.booleans()):
            key = data.draw(basic_indices(theirs.shape, max_dims=6, allow_newaxis=True))
            key = key if isinstance(key, tuple) else (key,)
            ours, theirs = ours[key], theirs[key if ... in key else (*key, ...)]
        else:
            axes = data.draw(st.permutations(range(theirs.ndim)))
            ours, theirs = ours.transpose(axes), theirs.transpose(axes)
    return ours, theirs


@given(shapes, st.sampled_from(DTYPES), st.sampled_from(MEMORIES), st.data())
def test_views_and_copies_equal_numpy(dev, shape, dtype, memory, data):
    model, s = noise(shape, dtype), dev.stream()
    array = kv.asarray(model, device=dev, memory=memory)
    ours, theirs = draw_view(data, array, model)
    assert (ours.ndim, ours.size, ours.nbytes) == (theirs.ndim, theirs.size, theirs.nbytes)
    assert_same(ours, theirs)
    assert_same(ours.copy(stream=s, memory=data.draw(st.sampled_from(MEMORIES))), theirs)

    new = noise(theirs.shape[data.draw(st.integers(0, theirs.ndim)) :], dtype, seed=1)
    ours.copy_from(put(dev, new) if data.draw(st.booleans()) else new, stream=s)
    theirs[...] = new
    assert_same(array, model)


@given(array_shapes(max_dims=4, max_side=6), st.data())
def test_reshape_is_a_view_exactly_when_numpy_can(host, shape, data):
    model = noise(shape, "int32")
    ours, theirs = draw_view(data, put(host, model), model)
    sizes, left = [], theirs.size
    while left > 1 and len(sizes) < 5:
        sizes.append(data.draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
        left //= sizes[-1]
    sizes.append(-1 if left else 0)
    expected = theirs.reshape(sizes)
    if np.shares_memory(expected, model) or not theirs.size:
        assert_same(ours.reshape(*sizes), expected)
    else:
        with pytest.raises(ValueError, match=r"copy\(\) it first"):
            ours.reshape(sizes)


def test_view_reinterprets_aligned_bytes(dev):
    model = noise((3, 12), "uint8")
    array = put(dev, model)
    assert_same(array[:, 4:].view("float32"), model[:, 4:].view("float32"))
    assert_same(array.view("int32")[::2].view("bfloat16"), model[::2].view("bfloat16"))
    assert_same(array[:, ::2].view("float8_e5m2"), model[:, ::2].view("float8_e5m2"))
    for bad, dtype in (array[:, 1:9], "int32"), (array[:, :8], "int64"), (array[:, ::2], "int16"):
        with pytest.raises(ValueError, match=r"multiples of|compact last axis"):
            bad.view(dtype)


def test_an_overlapping_copy_reads_before_it_writes(dev, s):
    array = put(dev, np.arange(100_000))
    array[::-1].copy_from(array, stream=s)
    assert_same(array, np.arange(100_000)[::-1])


def test_a_copy_of_more_elements_than_one_launch_counts(gpu):
    array = kv.empty((2**16 + 1, 2**15 + 1), "uint8", device=gpu)
    column = noise((len(array), 1), "uint8")
    array.copy_from(column)
    assert_same(array[:, :: 2**14], np.tile(column, 3))


def test_uploads_copy_and_have_finished(dev, s):
    model = np.arange(6.0)
    with hold(s), hold(dev.borrow_stream(None)):
        array, cleared = put(dev, model), kv.zeros(6, "int32", device=dev)
        model[:] = 0
        assert array.copy(stream=dev.stream()).numpy().tolist() == [0, 1, 2, 3, 4, 5]
        assert not cleared.numpy().any()


def test_uploads_take_what_numpy_takes(dev):
    assert_same(kv.asarray([[1, 2]], "bfloat16", device=dev), np.array([[1, 2]], "bfloat16"))
    assert_same(put(dev, np.arange(4, dtype=">i4")[::-2]), np.array([3, 1], "i4"))
    assert_same(put(dev, np.float32(2)), np.array(2, "f4"))
    assert_same(put(dev, [True]), np.array([True]))
    array = put(dev, [1])
    assert kv.asarray(array) is array


def test_numpy_waits_only_for_writes_to_that_array(dev, s):
    array = put(dev, canary((2, 8), "uint8"))
    with hold(s):
        array[0].copy_from(1, stream=s)
        array[1].copy(stream=s)
        assert (array[1].numpy() == 0xA5).all()
    assert array.numpy()[:, 0].tolist() == [1, 0xA5]


@pytest.mark.parametrize("memory", ["pinned", "mapped"])
def test_the_host_shares_pinned_and_mapped_memory(dev, s, memory):
    array = kv.zeros(4, "bfloat16", device=dev, memory=memory)
    np.asarray(array)[1] = 5
    with hold(s):
        copy = array[::-1].copy(stream=s, memory="device")
        assert array.copy(stream=s).memory == memory
    assert copy.numpy().tolist() == [0, 0, 5, 0]


def test_without_mapping_only_plain_copies_reach_host_memory(unmapped):
    with pytest.raises(RuntimeError, match="cannot map host memory"):
        kv.zeros(4, "int32", device=unmapped, memory="mapped")
    pinned = kv.asarray([1, 2, 3], device=unmapped, memory="pinned")
    assert pinned.copy(memory="device").numpy().tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="cannot reach"):
        pinned[::2].copy(memory="device")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a[2], IndexError, "index 2 is outside axis 0 of size 2"),
        (lambda a: a[0, 0, 0], IndexError, "too many indices"),
        (lambda a: a[[0, 1]], TypeError, "an index must be"),
        (lambda a: a[(None,) * 7], ValueError, "at most 8 dimensions"),
        (lambda a: a.reshape(4, -1), ValueError, r"cannot reshape \(2, 3\)"),
        (lambda a: a.reshape(-1, -1), ValueError, "cannot reshape"),
        (lambda a: a.transpose(0, 0), ValueError, "each of 2 axes once"),
        (lambda a: a.copy_from([1, 2]), ValueError, r"shape \(2,\), which does not fit \(2, 3\)"),
        (lambda a: a.copy_from(np.zeros(3)), TypeError, "source is float64"),
        (lambda a: a.copy_from(np.int64(2**32)), TypeError, "source is int64"),
        (lambda a: a.copy_from([1.9, 1, 1]), TypeError, "source is float64"),
        (lambda a: a + a, TypeError, "unsupported operand"),
        (lambda a: kv.asarray(a, "float32"), TypeError, "only an upload converts"),
        (lambda a: kv.asarray([1]), TypeError, "device= must say"),
        (lambda a: kv.asarray("text", device=a.device), TypeError, "x must be"),
        (lambda a: kv.asarray([1j], device=a.device), TypeError, "complex128"),
        (lambda a: kv.empty(-1, "int8", device=a.device), ValueError, "is -1"),
        (lambda a: kv.empty((2**40, 2**40), "i1", device=a.device), ValueError, "larger than any"),
        (lambda a: kv.empty(1, "i1", device=a.device, memory="uva"), ValueError, "memory must be"),
    ],
)
def test_bad_input(dev, call, error, message):
    with pytest.raises(error, match=message):
        call(kv.zeros((2, 3), "int32", device=dev))
