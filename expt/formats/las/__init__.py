"""LAS, LAZ and COPC: read in chunks, and written again with other classes."""
