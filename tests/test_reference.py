"""kvcuda.testing's NumPy reference. The tests of the kernels check its results."""

from kvcuda.testing import ReferenceCache

from .helpers import SPEC, assert_same, rows


def test_slots_from_an_iterator_serve_both_k_and_v():
    model, (k, v) = ReferenceCache(SPEC, 2), rows(2)
    model.store(0, k, v, iter([3, 20]))
    found = model.gather(0, [3, 20])
    assert_same(found[0], k)
    assert_same(found[1], v)
