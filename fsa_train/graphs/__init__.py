"""`Lang` and its components: tokenizers, the lexicon, topologies and the graph compilers.

A unit is a phone, a character or a sentencepiece piece. A class is a column of the acoustic
scores (Kaldi's pdf-id). Graphs are compiled from word graphs to unit graphs to class graphs.
"""
