"""Sweeps: what Hydra's sweepers ask for is checked, frozen, and run as far as it is not done."""
