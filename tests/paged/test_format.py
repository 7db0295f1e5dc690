"""Whatever planes a spec lists travel with its blocks, though no other folder knows of them."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcuda as kv
from kvcuda.offload._host_cache import body_of
from kvcuda.offload._packing import is_packable
from kvcuda.paged._spec import format_of

from ..helpers import LAYOUTS, SCALED, SPEC
from .helpers import assert_planes, fill_planes


def test_the_planes_of_a_block():
    planes = format_of(kv.CacheSpec(2, 3, 8, 4, "float16", v_head_dim=5)).planes
    assert [(plane.name, plane.shape, plane.split_axis) for plane in planes] == [
        ("keys[0]", (4, 3, 8), 1),
        ("values[0]", (4, 3, 5), 1),
        ("keys[1]", (4, 3, 8), 1),
        ("values[1]", (4, 3, 5), 1),
    ]
    (row,) = format_of(kv.CacheSpec(1, 1, 576, 16, "bfloat16", latent_dim=512)).planes
    assert (row.role, row.nbytes) == ("keys", 16 * 576 * 2)


@given(st.integers(1, 3), st.sampled_from([1, 3, 16]), st.sampled_from([16, 48]), st.data())
def test_scale_planes_are_copied_and_offloaded(dev, heads, block_size, head_dim, data):
    spec = kv.CacheSpec(
        3, heads, head_dim, block_size, **SCALED[data.draw(st.sampled_from([*SCALED]))]
    )
    source, target = (
        kv.PagedCache(spec, 4, device=dev, layout=data.draw(st.sampled_from(LAYOUTS)))
        for _ in range(2)
    )
    planes, host = fill_planes(source), kv.HostCache(spec, 4, device=dev)
    staging = data.draw(st.integers(1, 4 * spec.block_bytes))
    kv.Mover(source, host, staging_bytes=staging).offload([2, 1], [0, 1]).wait()
    assert body_of(host, 0).tobytes() == b"".join(plane[2].tobytes() for plane in planes)
    mover = kv.Mover(target, host, staging_bytes=staging)
    mover.retrieve([0, 1], [2, 1], layerwise=data.draw(st.booleans())).wait()
    target.copy_blocks([1], [3])
    target.copy_slots([2 * block_size], [0])
    for plane in planes:
        plane[0], plane[3] = 0, plane[1]
        plane[0, 0] = plane[2, 0]
    assert_planes(target, planes)


@pytest.mark.parametrize("kind", SCALED)
def test_scale_planes_are_resharded_by_a_session(dev, kind):
    spec = kv.CacheSpec(3, 4, 32, 8, **SCALED[kind])
    source = kv.PagedCache(spec, 2, device=dev, layout="HND")
    target = kv.PagedCache(replace(spec, num_kv_heads=2, block_size=4), 4, device=dev)
    planes, shard = fill_planes(source), kv.Shard(4, tp_rank=1, tp_size=2)
    with (
        kv.Endpoint(source, "p", model="m") as sender,
        kv.Endpoint(target, "d", model="m", shard=shard) as receiver,
    ):
        sender.connect(receiver.address)
        sent = sender.send([0, 1], "d", request_id=1)
        receiver.recv([0, 1, 2, 3], "p", request_id=1).wait()
        sent.wait()
    assert sent.records[0].nbytes == 4 * target.spec.block_bytes
    assert_planes(target, [p[:, :, 2:].reshape(4, 4, 2, *p.shape[3:]) for p in planes])


def test_only_blocks_that_are_all_bfloat16_are_packed(dev):
    scaled = kv.CacheSpec(1, 1, 16, 4, **SCALED["int8"])
    assert is_packable(SPEC)
    assert not is_packable(replace(SPEC, dtype="float16"))
    assert not is_packable(scaled)
    with pytest.raises(TypeError, match="needs a bfloat16 cache, but this one is int8 scaled by"):
        kv.HostCache(scaled, 1, device=dev, packed=True)
