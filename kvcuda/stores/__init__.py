"""Blocks by key below the GPU: the host tier, the disk and a shared store."""
