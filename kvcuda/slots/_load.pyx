"""One key on its way to one slot. It is compiled, so a load that has started always settles."""

import logging
from contextlib import nullcontext

from ..core._threads import Promise

_log = logging.getLogger("kvcuda.slots")


cdef class SlotLoad:
    """Whoever gets to it first runs it. Make it with the lock held.

    `copied` gives the event of its copy, or its error.
    """

    cdef readonly object copied
    cdef readonly bint is_quick
    cdef tuple unstarted

    def __init__(self, loader, key, target):
        self.copied, source = Promise(), loader.find(key)
        self.is_quick = source is not None
        self.unstarted = loader, key, target, target.slot, source

    def run(self, bint prefetching=False):
        if self.unstarted is None:
            return
        (loader, key, target, slot, source), self.unstarted = self.unstarted, None
        try:
            source = source or loader.read(key)
            with loader.turn if prefetching else nullcontext():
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
            if prefetching:  # As text, or a handler that keeps records would keep the slots.
                _log.info("skipped the prefetch of %r: %s", key, repr(error))
