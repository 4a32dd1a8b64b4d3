"""From a frozen config to processes: one job, its supervisor, and sweeps."""
