"""`SequenceLoss`, and one short file for each objective.

An objective is a function from a `Batch` of B utterances to their (B,) losses. Its keyword
arguments are its options.
"""
