"""Clouds of any size, which a model sees one window at a time."""
