import ctypes as c
import gc
import time

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.testing import hold

from ..helpers import FP8, WIDE, assert_cache, assert_same, cache_pair, noise, put, rows

Deleter = c.CFUNCTYPE(None, c.c_void_p)
new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(
    ("PyCapsule_New", c.pythonapi)
)


class Tensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("device", c.c_int32 * 2),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )


class Legacy(c.Structure):
    _fields_ = (("tensor", Tensor), ("context", c.c_void_p), ("deleter", Deleter))


class Versioned(c.Structure):
    _fields_ = (
        ("version", c.c_uint32 * 2),
        ("context", c.c_void_p),
        ("deleter", Deleter),
        ("flags", c.c_uint64),
        ("tensor", Tensor),
    )


class Producer:
    """Exports bfloat16 by hand, over a kvcuda array's memory."""

    kept = []  # noqa: RUF012  A deleter may run after its test has ended.

    def __init__(self, base, shape, *, strides=None, offset=0, version=(1, 0), flags=0, code=4):
        self.kept.append(self)
        self.base, self.deleted, self.version = base, 0, version
        tensor = Tensor(
            base.ptr if base.size else None,
            base.__dlpack_device__(),
            len(shape),
            code,
            16,
            1,
            (c.c_int64 * len(shape))(*shape),
            strides and (c.c_int64 * len(shape))(*strides),
            offset,
        )
        deleter = Deleter(self.delete)
        self.managed = (
            Versioned(version, None, deleter, flags, tensor)
            if version
            else Legacy(tensor, None, deleter)
        )

    def delete(self, _):
        self.deleted += 1

    def __dlpack_device__(self):
        return self.base.__dlpack_device__()

    def __dlpack__(self, stream=None, **newer):
        if newer and not self.version:
            raise TypeError("unexpected keyword argument 'max_version'")
        name = b"dltensor_versioned" if self.version else b"dltensor"
        return new_capsule(c.addressof(self.managed), name, None)


class Foreign:
    """Hides that an array is kvcuda's, so that it goes through the protocol."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("version", [(1, 0), None])
@pytest.mark.parametrize(
    ("shape", "options", "pick"),
    [
        ((3, 4), {}, lambda x: x[:12].reshape(3, 4)),
        ((3, 4), {"offset": 6}, lambda x: x[3:15].reshape(3, 4)),
        ((2, 3), {"offset": 20, "strides": (1, -4)}, lambda x: x[[[10, 6, 2], [11, 7, 3]],]),
        ((), {"offset": 2}, lambda x: x[1, ...]),
        ((0, 4), {}, lambda x: x[:0].reshape(0, 4)),
    ],
)
def test_import_and_a_deleter_that_runs_once_after_queued_work(
    dev, s, version, shape, options, pick
):
    model = noise(16)
    base = put(dev, model if 0 not in shape else model[:0])
    producer = Producer(base, shape, version=version, **options)
    array = kv.asarray(producer)
    assert array.device is dev
    with hold(s):
        copy = array[...].copy(stream=s)
        del array
        gc.collect()
        assert producer.deleted == 0 or 0 in shape
    assert_same(copy, pick(model))
    dev.synchronize()
    assert producer.deleted == 1


def test_a_call_holds_a_foreign_operand_until_it_has_run(dev, s):
    cache, model = cache_pair(dev)
    k, v = rows(2)
    producers = [Producer(put(dev, part), part.shape) for part in (k, v)]
    with hold(s):
        cache.store(0, *producers, Foreign(put(dev, [3, 4])), stream=s)
        assert [producer.deleted for producer in producers] == [0, 0]
    s.synchronize()
    assert [producer.deleted for producer in producers] == [1, 1]
    model.store(0, k, v, [3, 4])
    assert_cache(cache, model)


def test_read_only_arrays_are_inputs_only(dev, s):
    cache, model = cache_pair(dev)
    k, v = rows(1)
    base = put(dev, k)

    def frozen(shape=k.shape):
        return Producer(base, shape, flags=1)

    cache.store(0, frozen(), v, [0], stream=s)
    model.store(0, k, v, [0])
    assert_cache(cache, model)
    for call in [
        lambda: cache.gather(0, [1], out=(put(dev, k), frozen()), stream=s),
        lambda: kv.PagedCache.wrap([frozen((1, 1, 8, 128))], [put(dev, k[None])]),
        lambda: kv.asarray(frozen())[0].copy_from(0),
    ]:
        with pytest.raises(ValueError, match="is read-only"):
            call()
    assert_same(base, k)
    assert kv.asarray(Foreign(kv.asarray(frozen()))).readonly
    with pytest.raises(BufferError, match="read-only"):
        kv.asarray(frozen()).__dlpack__()


class Copier(Foreign):
    """Exports a copy, as a producer must whose own layout DLPack cannot describe."""

    def __init__(self, array, kind):
        def honours_copy(stream=None, max_version=None, copy=None):
            if copy is False:
                raise BufferError("it has no strides")
            return array.__dlpack__(stream=stream, copy=True)  # A capsule with no flags.

        def ignores_copy(stream=None, max_version=None, copy=None):
            return array.__dlpack__(stream=stream, max_version=max_version, copy=True)

        def lacks_copy(stream=None, max_version=None):
            return ignores_copy(stream, max_version)

        super().__init__(array)
        self.__dlpack__ = {f.__name__: f for f in (honours_copy, ignores_copy, lacks_copy)}[kind]


@pytest.mark.parametrize("kind", ["honours_copy", "ignores_copy", "lacks_copy"])
def test_a_producer_that_copies_is_an_input_only(dev, s, kind):
    cache, model = cache_pair(dev)
    k, v = rows(1)
    ours, pages, angles = put(dev, k, k[None], np.ones((1, 128), "f"))
    copier = Copier(put(dev, k), kind)
    cache.store(0, copier, v, [0], stream=s)
    model.store(0, k, v, [0])
    assert_same(kv.asarray(copier), k)
    for name, call in {
        r"out\[1\]": lambda: cache.gather(0, [1], out=(ours, copier), stream=s),
        "q": lambda: cache.rotate_and_store(0, copier, k, v, [1], [0], angles, stream=s),
        r"values\[0\]": lambda: kv.PagedCache.wrap([pages], [Copier(put(dev, k[None]), kind)]),
    }.items():
        with pytest.raises(BufferError, match=f"^{name} .* a copy"):
            call()
    assert_cache(cache, model)
    assert_same(ours, k)


@pytest.mark.parametrize("version", [(1, 0), None])
def test_a_producer_that_shares_is_an_output(dev, s, version):
    cache, model = cache_pair(dev)
    out = put(dev, *rows(1))
    cache.gather(0, [1], out=[Producer(a, a.shape, version=version) for a in out], stream=s)
    assert_same(out[1], model.gather(0, [1])[1])


def test_imports_that_would_fault_are_refused(dev):
    base = put(dev, noise(16))
    for shape, options, error, message in [
        ((4,), {"offset": 1}, ValueError, "multiples of 2 bytes"),
        ((-4,), {}, ValueError, r"has shape \(-4,\)"),
        ((1,) * 9, {}, ValueError, "9 dimensions"),
        ((4,), {"code": 5}, TypeError, "dtype that kvcuda lacks"),
        ((4,), {"version": (2, 0)}, BufferError, "DLPack 2"),
    ]:
        with pytest.raises(error, match=message):
            kv.asarray(Producer(base, shape, **options))
    for strides in (0, 1), (1, 1):
        with pytest.raises(ValueError, match="overlaps itself"):
            kv.asarray(Producer(base, (2, 4), strides=strides)).copy_from(0)


@pytest.mark.parametrize("dtype", [*WIDE, *FP8, "int64", "uint8"])
@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_round_trip_shares_memory(dev, dtype, max_version):
    model = noise((4, 6), dtype)
    view = put(dev, model)[1:, ::2]
    capsule = view.__dlpack__(max_version=max_version)
    assert ("versioned" in repr(capsule)) == bool(max_version)
    again = kv.asarray(capsule)
    assert (again.ptr, again.strides) == (view.ptr, view.strides)
    assert_same(again, model[1:, ::2])
    with pytest.raises(ValueError, match="not an unused DLPack capsule"):
        kv.asarray(capsule)


def test_an_export_keeps_memory_exactly_as_long_as_it_lives(dev):
    for consume in (lambda capsule: capsule), kv.asarray:
        held = consume(kv.zeros(2**20, "uint8", device=dev).__dlpack__())
        dev.synchronize()
        dev.trim()
        del held
        assert dev._pool.spare_bytes == 2**20


@pytest.mark.parametrize("access", ["write", "read"])
def test_an_export_orders_the_consumer(dev, s, access):
    array, consumer, bystander = kv.zeros(4, "int32", device=dev), dev.stream(), dev.stream()
    with hold(s):
        array.copy_from(7, stream=s) if access == "write" else array.copy(stream=s)
        array.__dlpack__(stream=-1)
        array[1:].__dlpack__(stream=consumer.handle)
        bystander.synchronize()
        time.sleep(0.02)
        assert not consumer.record().done()
    consumer.synchronize()


def test_an_import_orders_every_later_stream(gpu):
    array, producer, user = kv.zeros(4, "int32", device=gpu), gpu.stream(), gpu.stream()
    target = kv.zeros(4, "int32", device=gpu)
    with hold(producer):
        array.copy_from(7, stream=producer)
        early = kv.asarray(Foreign(array))[1:].copy(stream=gpu.stream())
        target.copy_from(Foreign(array), stream=user)
        time.sleep(0.02)
    assert (early.numpy().tolist(), target.numpy().tolist()) == ([7] * 3, [7] * 4)


def test_numpy_and_other_host_arrays(dev, s):
    array = kv.zeros(4, "int32", device=dev, memory="pinned")
    array.copy_from(put(dev, np.int32(7)), stream=s)
    shared = np.from_dlpack(array)
    assert (shared.tolist(), shared.ctypes.data) == ([7] * 4, array.ptr)
    assert np.from_dlpack(put(dev, [1, 2]), device="cpu").tolist() == [1, 2]
    assert kv.asarray(array.__dlpack__(copy=True), device=dev).ptr != array.ptr

    model = np.arange(4)
    imported = kv.asarray(Foreign(model), device=dev)
    assert_same(imported, model)
    assert (imported.ptr == model.ctypes.data) == (dev.ordinal is None)
    with pytest.raises(BufferError, match="cannot be exported"):
        array.__dlpack__(dl_device=(10, 0))
