"""Matching our sends to one peer with its receives. Either may come first, or end first."""

from __future__ import annotations

import math
from typing import Any

from ._peer import Peer
from ._protocol import MAX_SESSIONS, Grant, ProtocolError, Resend, Stop, Verdict, Want
from ._resources import EndpointResources
from ._sending import SendingTransfer, share_of

MAX_REMEMBERED = 16384

_Key = tuple[str, int]  # A request's id, and a group.


def remember(entries: dict[Any, Any], key: object, entry: object) -> None:
    """Add to a record of things that have ended. Past a limit, the oldest entry is dropped."""
    entries[key] = entry
    if len(entries) > MAX_REMEMBERED:
        del entries[next(iter(entries))]


class Outgoing:
    def __init__(self, resources: EndpointResources, peer: Peer) -> None:
        self._resources, self._peer = resources, peer
        self.transfers: dict[int, SendingTransfer] = {}  # Matched sends, by serial.
        self._offered: dict[_Key, SendingTransfer] = {}  # Sends that wait for their receive.
        self._wanted: dict[_Key, Want] = {}  # Receives that wait for their send.
        self._withdrawn: dict[_Key, str] = {}  # Sends that ended unmatched, with the reason.
        self._decided: dict[_Key, tuple[Want, Verdict]] = {}  # Receives that ended unmatched.
        self._keys: dict[int, _Key] = {}  # The keys of `_wanted`, by serial.
        self._refusal = ""  # Why no more sends will come, or empty.

    def offer(self, transfer: SendingTransfer) -> None:
        transfer.attach(self._peer, self._forget)
        key = transfer.session.args.key, transfer.index
        self._withdrawn.pop(key, None)
        if want := self._wanted.pop(key, None):
            del self._keys[want.serial]
            self._begin(transfer, want)
        elif decided := self._decided.pop(key, None):
            self._begin(transfer, decided[0])
            transfer.handle(decided[1])
        else:
            self._offered[key] = transfer

    def handle(self, message: Want | Grant | Resend | Verdict) -> None:
        """A message for a transfer that we have ended has crossed our Stop, and is dropped."""
        transfer = self.transfers.get(message.serial)
        match message:
            case Want():
                self._handle_want(message)
            case Grant() if transfer and not transfer.reason:
                transfer.take_grants(message.buffer_mask)
            case Resend() if transfer and not transfer.reason:
                transfer.resend(message.number)
            case Verdict() if transfer:
                transfer.handle(message)
            case Verdict() if key := self._keys.pop(message.serial, None):
                want = self._wanted.pop(key)
                remember(self._decided, key, (want._replace(buffer_mask=0), message))
                if want.buffer_mask:
                    self._peer.post(Stop(want.serial, message.reason, writes_ended=True))

    def refuse(self, reason: str) -> None:
        """No more sends will come, so give back the buffers that the peer grants ahead."""
        self._refusal = reason
        for want in self._wanted.values():
            self._peer.post(Stop(want.serial, reason, writes_ended=True))
        self._wanted.clear()
        self._keys.clear()

    def _handle_want(self, want: Want) -> None:
        self._require_valid(want)
        key = want.request, want.group
        self._decided.pop(key, None)
        if transfer := self._offered.pop(key, None):
            self._begin(transfer, want)
        elif reason := self._withdrawn.pop(key, None) or self._refusal:
            self._peer.post(Stop(want.serial, reason, writes_ended=True))
        else:
            self._wanted[key], self._keys[want.serial] = want, key

    def _require_valid(self, want: Want) -> None:
        groups, serial = self._resources.groups, want.serial
        if (
            serial in self.transfers
            or serial in self._keys
            or (want.request, want.group) in self._wanted
        ):
            raise ProtocolError(f"request {want.request!r} is wanted twice at once")
        if want.group >= len(groups):
            raise ProtocolError(f"group {want.group} is wanted, but there are {len(groups)}")
        group, share = groups[want.group], share_of(want)
        if share.overlap(group.share) != share:
            raise ProtocolError(f"{share} is wanted, but this endpoint holds {group.share}")
        piece = math.gcd(group.layout.block_size, self._peer.hello.groups[want.group].block_size)
        first, end = want.first_token, want.num_tokens
        if first > end or (first < end and first % piece):
            raise ProtocolError(f"token {first} does not start a block of the request")
        if len(self._wanted) >= MAX_SESSIONS * len(groups):
            raise ProtocolError(f"over {MAX_SESSIONS:,} requests are wanted at once")

    def _begin(self, transfer: SendingTransfer, want: Want) -> None:
        self.transfers[want.serial] = transfer
        transfer.begin(want)

    def _forget(self, transfer: SendingTransfer) -> None:
        if transfer.want:
            del self.transfers[transfer.want.serial]
        else:
            del self._offered[key := (transfer.session.args.key, transfer.index)]
            remember(self._withdrawn, key, transfer.reason)
