"""Loading one key into one slot. Compiled, so that no interrupt leaves a load half settled."""

import logging
from contextlib import nullcontext

from ..core._threads import Promise

_log = logging.getLogger("kvcuda.slots")


cdef class SlotLoad:
    """A load, which the first thread to call `run` carries out. Make it with the lock held.

    `copied` gives the event of the copy to the device, or the load's error.
    """

    cdef readonly object copied
    cdef readonly bint is_host_hit  # The host tier has the key, so the user's `load` is not called.
    cdef tuple unstarted  # What `run` needs, or None once it has started.

    def __init__(self, loader, key, target):
        self.copied, source = Promise(), loader.find(key)
        self.is_host_hit = source is not None
        self.unstarted = loader, key, target, target.slot, source

    def run(self, bint prefetching=False):
        if self.unstarted is None:
            return
        (loader, key, target, slot, source), self.unstarted = self.unstarted, None
        try:
            source = source or loader.read(key)
            with loader.prefetch_lock if prefetching else nullcontext():
                staged = source.tier.array(source.slot)
                target.tier.array(slot).copy_from(staged, stream=loader.stream)
                event = loader.stream.record()
                source.refs.release(event)
                target.refs.release(event)
                self.copied.set_result(event)
                if prefetching:
                    event.synchronize()
        except BaseException as error:
            if self.copied.done():
                raise
            with loader.lock.even_if_broken:
                target.tier.manager.forget(key, slot)
            for held in filter(None, (source, target)):
                held.refs.release()
            self.copied.set_exception(error)
            if not isinstance(error, Exception):
                raise
            if prefetching:  # Log text: a stored record with the error would keep the slots alive.
                _log.info("skipped the prefetch of %r: %s", key, repr(error))
