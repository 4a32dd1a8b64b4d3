"""Kernels of the networks on voxels: the neighbour search, convolutions and attention within patches."""
