"""Lattices: the beam search that generates them, their operations, and their file formats.

The modules of this package operate on tensors, on any device. The algorithms that copy the arcs to
the CPU are in `host`, and the readers and writers are in `formats`.
"""
