"""Moving blocks between a paged cache and host memory."""
