"""Objects that were never initialised, and copies of objects that own something."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

import kvcuda as kv

from ..helpers import SPEC, run_python

# It prints each step first, so that the last line names what crashed.
POKE_EVERY_CLASS = """
import contextlib, importlib, pkgutil
import kvcuda

for module in pkgutil.walk_packages(kvcuda.__path__, "kvcuda."):
    if module.module_finder.find_spec(module.name).origin.endswith(".so"):
        importlib.import_module(module.name)

def descendants(cls):
    return {cls}.union(*map(descendants, type.__subclasses__(cls)))

IMMUTABLE = 1 << 8  # As only a compiled class is.
def is_compiled(cls):
    return str(cls.__module__).startswith("kvcuda.") and cls.__flags__ & IMMUTABLE

def poke(blank):
    for name in sorted(set(dir(blank)) - set(dir(object)) | {"__repr__"}):
        print(type(blank), name, flush=True)
        for args in (), (0,), ([0],), (0, 0), ([0], [0]), ([0], [0], [0]), (0, [0], [0], [0]):
            with contextlib.suppress(Exception):
                getattr(blank, name)(*args)

for cls in descendants(object):
    if any(map(is_compiled, cls.__mro__)):
        print(cls, flush=True)
        with contextlib.suppress(TypeError):
            poke(cls.__new__(cls))
        if any(getattr(kvcuda, base.__name__, None) is base for base in cls.__mro__):
            with contextlib.suppress(TypeError):
                poke(cls())
        if getattr(kvcuda, cls.__name__, None) is cls:
            with contextlib.suppress(TypeError):
                poke(type("Forgetful", (cls,), {"__init__": lambda self: None})())
"""


def test_no_object_that_was_never_initialised_crashes():
    result = run_python("-c", POKE_EVERY_CLASS)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout[-200:]
    for name in "Stream", "CudaBackend", "BlockManager", "SlotCache", "BatchSequence":
        assert f".{name}'>" in result.stdout


def test_the_error_names_the_class():
    with pytest.raises(TypeError, match=r"Stream\.__new__ would give an object that is not init"):
        kv.Stream.__new__(kv.Stream)


def test_subclasses_are_constructed_as_usual(host):
    class Experts(kv.SlotCache):
        def __new__(cls, *args, **kwargs):
            return super().__new__(cls)

    with Experts(1, 4, lambda key, out: out.fill(key), device=host) as experts:
        assert experts.lease([7]).arrays[0].numpy().tolist() == [7] * 4


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_what_owns_something_is_not_copied(host, duplicate):
    cache, on_host = kv.PagedCache(SPEC, 4, device=host), kv.HostCache(SPEC, 4, device=host)
    mover = kv.Mover(cache, on_host)
    with (
        kv.PrefixCache(kv.PagedCache(SPEC, 4, device=host), model="m") as prefix,
        prefix.open(np.arange(20)) as seq,
        kv.SlotCache(1, 4, lambda key, out: None, device=host) as slots,
    ):
        owners = [cache, on_host, mover, mover.offload([0], [0]), prefix, seq, slots]
        owners += [slots.lease([0]), kv.CachePool([SPEC], 2**20, device=host), kv.Recorder()]
        for owner in *owners, host.stream(), cache.keys[0]:
            with pytest.raises(TypeError, match=f"{type(owner).__name__} cannot be copied"):
                duplicate(owner)


def test_only_plain_data_among_the_public_classes_is_copied(host):
    """A new class that is copied on purpose joins this list."""
    classes = [cls for name in kv.__all__ if isinstance(cls := getattr(kv, name), type)]
    refusal = kv.Stream.__reduce__
    copied = {cls for cls in classes if cls.__reduce__ is not refusal}
    others = {cls for cls in copied if not dataclasses.is_dataclass(cls)}
    assert others == {kv.CacheFullError, kv.TransferError, kv.Device, kv.SafetensorsSource}
    for value in SPEC, kv.StateSpec(1, {"a": ((2,), "float32")}), host:
        assert copy.copy(value) == copy.deepcopy(value) == value
