"""An endpoint's own side of every transfer: its groups, its transport and its staging."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from contextlib import ExitStack

from ..core._device import backend_of
from ._doorbell import Doorbell
from ._groups import EndpointGroup
from ._poller import Poller
from ._protocol import Hello
from ._staging import Staging
from ._transport import Channel, Wire


class EndpointResources:
    def __init__(
        self,
        groups: list[EndpointGroup],
        name: str,
        model: str,
        open_channel: Callable[[Doorbell], Channel],
        open_wire: Callable[[Channel, Poller], Wire],
    ) -> None:
        self.groups, self.device, self.bell = groups, groups[0].cache.device, Doorbell()
        self.poller, self._is_exposed = Poller(backend_of(self.device), self.bell), False
        with ExitStack() as stack:
            self.channel = open_channel(self.bell)
            stack.callback(self.channel.close)
            stack.callback(self.poller.close)
            self.wire = open_wire(self.channel, self.poller)
            stack.callback(lambda: self.wire.close(self._is_exposed))
            self.staging = Staging(self.wire.staging)
            stack.callback(self.staging.close)
            for group in groups:
                stack.callback(group.close)
            self._cleanup = stack.pop_all()
        self.memory = self.wire.staging.memory
        layouts, buffer_bytes = [group.layout for group in groups], self.staging.buffer_bytes
        self.hello = Hello(
            name, uuid.uuid4().hex, model, layouts, buffer_bytes, self.wire.wire_address
        )

    def close(self) -> None:
        self._is_exposed = self.staging.is_exposed
        self._cleanup.close()
