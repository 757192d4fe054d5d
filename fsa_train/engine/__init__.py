"""Forward-backward, beam search and lattice scores, with back ends for the CPU, the GPU and k2.

Shapes are written with these dimensions: B utterances, T frames, C classes (columns of the
scores), G graphs, S states and A arcs. K is the number of semiring components: 1 for a total
score, and 2 for a total score and an expected cost.
"""
