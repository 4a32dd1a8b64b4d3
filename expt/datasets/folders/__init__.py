"""Data sets made from a folder of the user's own files."""
