"""A soak: many threads use kvcuda at random, and every byte that they read back is compared."""
