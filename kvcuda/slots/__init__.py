"""SlotCache: fixed-size slots by key, with their leases and loads."""
