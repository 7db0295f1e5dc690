"""The paged cache, and the block table that indexes it."""
