"""What every other part may use. Nothing here knows of runs, data or models."""
