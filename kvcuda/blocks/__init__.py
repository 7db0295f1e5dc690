"""Who holds which block, and which one is evicted: one mechanism for every tier."""
