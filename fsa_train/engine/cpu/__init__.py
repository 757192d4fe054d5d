"""The CPU back end, written as numba kernels.

The kernels often convert indices to unsigned integers, because numba checks every signed index for
a negative value.
"""
