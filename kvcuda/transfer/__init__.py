"""Sending KV to other endpoints: sessions, re-sharding, and the transports beneath them."""
