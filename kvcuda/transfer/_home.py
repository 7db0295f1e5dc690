"""An endpoint's own side of every transfer: its cache, its place in the model, its staging."""

from __future__ import annotations

import hashlib
import uuid
from functools import lru_cache, partial

import numpy as np

from ..offload._parcel import Section
from ..paged._cache import PagedCache
from ..paged._spec import format_of
from ._protocol import Hello
from ._shard import Shard, Share
from ._staging import Staging
from ._transport import Channel, Wire

MAX_SECTIONS = 1024


class Home:
    def __init__(
        self, cache: PagedCache, name: str, model: str, shard: Shard, channel: Channel, wire: Wire
    ) -> None:
        spec = cache.spec
        self.cache, self.channel, self.wire = cache, channel, wire
        self.share = Share.of(shard, spec.num_layers)
        self.staging = Staging(wire.staging)
        self._section = lru_cache(MAX_SECTIONS)(partial(Section, cache))
        self.hello = Hello(
            name=name,
            instance=uuid.uuid4().hex,
            model=model,
            dtype=format_of(spec).encoding,
            head_dim=spec.head_dim,
            v_head_dim=spec.v_head_dim,
            latent_dim=spec.latent_dim or 0,
            num_kv_heads=shard.num_kv_heads,
            tp_rank=shard.tp_rank,
            tp_size=shard.tp_size,
            first_layer=shard.first_layer,
            num_layers=spec.num_layers,
            block_size=spec.block_size,
            slot_bytes=self.staging.slot_bytes,
            card=wire.card,
        )

    def close(self) -> None:
        """The wire first: peers take a closed connection to mean that our writes have ended."""
        try:
            self.wire.close()
        finally:
            self.channel.close()
            self.staging.close()

    def section(self, share: Share, piece_tokens: int) -> Section:
        return self._section(*share.within(self.share), piece_tokens)

    def digest_scales(self, share: Share) -> str:
        """Bytes mean the same only under equal static scales. Those on the device are unknown."""
        spec, digest = self.cache.spec, hashlib.sha256()
        if not format_of(spec).has_static_scales:
            return ""
        for scale in self.cache._fixed_scales.values():
            if scale is None:
                return ""
            whole = np.broadcast_to(scale, (spec.num_layers, spec.num_kv_heads))
            digest.update(whole[share.within(self.share).slices].tobytes())
        return digest.hexdigest()
