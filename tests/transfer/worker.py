"""A prefill or decode worker: a server whose KV is checked at every step, and its endpoint."""

import kvcuda as kv

from ..prefix.helpers import N
from ..prefix.server import FULL, Server


class Worker(Server):
    """A server with an endpoint."""

    def __init__(self, stream, name, specs=(FULL,), blocks=16, staging_bytes=None, **options):
        super().__init__(stream, specs, blocks, **options)
        self.endpoint = kv.Endpoint(self.caches, name, model="m", staging_bytes=staging_bytes)

    def send(self, request, peer, **options):
        return self.endpoint.send(request.seq, peer, **{"request_id": 1, **options})

    def recv(self, request, peer, **options):
        session = self.endpoint.recv(request.seq, peer, **{"request_id": 1, **options})
        self.waiting[request.seq] = request
        return session

    def decode(self, request, count=N + 1):
        """Its checks compare all the KV that attention would read."""
        for token in range(count):
            self.extend(request, [token])
            self.run(request)

    def __exit__(self, *error):
        self.endpoint.close()
        super().__exit__(*error)
