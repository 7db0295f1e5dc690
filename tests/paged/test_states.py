"""StateSpec and StateCache, and moving states as blocks."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcuda as kv
from kvcuda.offload._host_cache import body_of
from kvcuda.offload._packing import is_packable
from kvcuda.paged._copies import copy_or_zero

from ..helpers import LAYOUTS, assert_same, bits
from .helpers import QWEN3_NEXT, STATE, assert_planes, caches, fill_planes, state_specs


def test_state_specs_are_values():
    same = kv.StateSpec(3, {"ssm": ([2, 4, 4], np.float32), "conv": ((3, np.int64(8)), "bfloat16")})
    assert len({STATE, same, pickle.loads(pickle.dumps(STATE)), eval(f"kv.{STATE!r}")}) == 1
    assert replace(STATE, num_layers=2) != STATE
    assert kv.StateSpec(1, {"h": (4, "float32")}) == kv.StateSpec(1, {"h": ((4,), "float32")})
    assert QWEN3_NEXT.block_bytes == 36 * (3 * 8192 * 2 + 32 * 128 * 128 * 4)


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ({}, ValueError, "arrays has 0 names"),
        ({str(i): (1, "int8") for i in range(16)}, ValueError, "arrays has 16 names"),
        ([("h", (4,), "float32")], TypeError, "arrays must be a dict"),
        ({1: ((4,), "float32")}, TypeError, "a name in arrays must be a string"),
        ({"h": (4, 4, 4)}, TypeError, r"arrays\['h'\] must be \(shape, dtype\)"),
        ({"h": ("float32", (4,))}, TypeError, r"arrays\['h'\] must be \(shape, dtype\)"),
        ({"h": ((4, 0), "float32")}, ValueError, "a size in the shape of 'h' is 0"),
        ({"h": ((4,), "bf16")}, TypeError, "the dtype of 'h' is 'bf16'"),
        ({"h": ((1,) * 8, "float32")}, ValueError, "'h' has 8 dimensions"),
        ({"h": ((2**15, 2**14), "float32")}, ValueError, "a state takes .* bytes a layer"),
    ],
)
def test_a_bad_state_spec(arrays, error, message):
    with pytest.raises(error, match=message):
        kv.StateSpec(1, arrays)


@given(state_specs(), st.integers(1, 3))
def test_arrays_are_compact_aligned_and_zeroed(dev, spec, num_slots):
    fill_planes(kv.StateCache(spec, num_slots, device=dev))  # Leaves dirty memory for the next.
    cache = kv.StateCache(spec, num_slots, device=dev)
    assert (cache.spec, cache.num_slots, cache.device) == (spec, num_slots, dev)
    assert cache.arrays.keys() == spec.arrays.keys()
    for name, (shape, dtype) in spec.arrays.items():
        assert len(cache.arrays[name]) == spec.num_layers
        for array in cache.arrays[name]:
            assert (array.shape, array.dtype) == ((num_slots, *shape), dtype)
            assert array.strides == array.numpy().strides
            assert array.ptr % 256 == 0
            assert not bits(array).any()


@given(state_specs(), st.data())
def test_states_come_back_equal_from_the_host(dev, spec, data):
    cache, host = kv.StateCache(spec, 5, device=dev), kv.HostCache(spec, 3, device=dev)
    planes, parked = fill_planes(cache), data.draw(st.permutations(range(3)))[:2]
    mover = kv.Mover(cache, host, staging_bytes=data.draw(st.integers(1, 3 * spec.block_bytes)))
    assert mover.offload([3, 0], parked).record.nbytes == 2 * spec.block_bytes
    mover.retrieve(parked, [1, 4], layerwise=data.draw(st.booleans())).wait()
    assert body_of(host, parked[0]).tobytes() == b"".join(plane[3].tobytes() for plane in planes)
    for plane in planes:
        plane[[1, 4]] = plane[[3, 0]]
    assert_planes(cache, planes)


def test_a_state_larger_than_a_slice(dev, s):
    spec = replace(QWEN3_NEXT, num_layers=17)
    cache, host = kv.StateCache(spec, 2, device=dev), kv.HostCache(spec, 1, device=dev)
    for layer, array in enumerate(cache.arrays["ssm"]):
        array[0].copy_from(layer, stream=s)
    mover = kv.Mover(cache, host)
    mover.offload([0], [0], stream=s)
    mover.retrieve([0], [1], stream=s).wait()
    for layer, array in enumerate(cache.arrays["ssm"]):
        assert_same(array[1], np.full((32, 128, 128), layer, np.float32))


def test_what_takes_no_states(dev):
    assert not is_packable(kv.StateSpec(1, {"h": ((512,), "bfloat16")}))
    with pytest.raises(TypeError, match="needs a bfloat16 cache, but this one is a state of"):
        kv.HostCache(STATE, 1, device=dev, packed=True)
    with pytest.raises(TypeError, match="spec must be a CacheSpec"):
        kv.PagedCache(STATE, 2, device=dev)
    with pytest.raises(ValueError, match="num_slots is 0"):
        kv.StateCache(STATE, 0, device=dev)


@given(state_specs() | caches().map(lambda made: made[0]), st.sampled_from([5, 1000]), st.data())
def test_blocks_are_copied_or_zeroed(dev, spec, num_blocks, data):
    if isinstance(spec, kv.StateSpec):
        cache = kv.StateCache(spec, num_blocks, device=dev)
    else:
        layout = data.draw(st.sampled_from(LAYOUTS))
        cache = kv.PagedCache(spec, num_blocks, device=dev, layout=layout, null_block=0)
    planes, rng = fill_planes(cache), np.random.default_rng(data.draw(st.integers(0, 9)))
    dst = data.draw(st.sampled_from([[], [0], [*range(num_blocks - 3, -1, -1)]]))
    src = rng.choice([-1, num_blocks - 1, num_blocks - 2], len(dst))
    copy_or_zero(cache._planes, src.tolist(), dst, dev.stream())
    for plane in planes:
        bits(plane)[dst] = bits(plane)[src]
        bits(plane)[np.array(dst, int)[src == -1]] = 0
    assert_planes(cache, planes)


def test_copying_or_zeroing_allocates_and_uploads_nothing(unmapped, s):
    cache = kv.StateCache(STATE, 3, device=unmapped)
    planes = fill_planes(cache)
    with unmapped.capture(s) as graph:  # A capture refuses any data from the host.
        copy_or_zero(cache._planes, [-1, 2], [0, 1], s)
    graph.replay(stream=s)
    for plane in planes:
        plane[0], plane[1] = 0, plane[2]
    assert_planes(cache, planes)
