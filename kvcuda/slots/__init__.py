"""Leases and eviction, for every tier, and the cache of fixed-size slots built on them."""
