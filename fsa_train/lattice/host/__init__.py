"""Sequential lattice algorithms, which copy the arcs to the CPU and run as numba kernels.

The kernels take lattices as a `CsrGraph`, described in `transfer`. Several of them follow two
conventions of numba. An expression such as `[0][:0]` is an empty list whose element type numba can
infer. An index is cast to `np.uint64` to remove the test for a negative index from an inner loop.
"""
