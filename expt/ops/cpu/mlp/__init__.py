"""A shared MLP and its maximum, fused so that the wide tensors of neighbours never leave the cache."""
