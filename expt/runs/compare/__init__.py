"""Stored runs side by side. Nothing here imports torch."""
