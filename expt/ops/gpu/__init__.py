"""Triton kernels for float32 tensors on CUDA. `checked` hands them out, and imports Triton only then."""
