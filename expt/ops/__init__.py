"""Sampling and neighbour search on batches of point clouds. `packed` has them for clouds of varying size."""

from expt._base.hooks import reference_kernels
from expt.ops import packed
from expt.ops.neighbours import ball_query, farthest_point_sample, gather_points, interpolate, knn

reference_kernels.__module__ = __name__  # its public name, although the framework defines it

__all__ = ["ball_query", "farthest_point_sample", "gather_points", "interpolate", "knn", "packed", "reference_kernels"]
