"""`make gpu-check`: everything that only a GPU can show, on generated data."""
