"""Blocks by key outside the process, such as on a disk."""
