"""The GPU back end, in Triton. `backend` is its entry point.

A program is one instance of a Triton kernel (a CUDA thread block), and a launch's grid gives the
number of programs along each axis. An arc group is the set of arcs with one destination state and
one label. Shapes in this package use these letters:

    B, T, C   utterances, frames, and classes (the columns of the scores)
    G, S, A   graphs, states and arcs
    N         arc groups
    K         components of a semiring value: 1, or 2 for a score with its mean cost

Kernels write `0 * x` to get a zero of the type of x, because a variable that a Triton loop assigns
must have the same type before the loop.
"""
