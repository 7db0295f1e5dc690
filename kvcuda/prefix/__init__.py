"""Finding the KV of a prompt that was computed before, on the GPU, the host or in a store."""
