"""Readers and validation for speech corpora.

Every supported layout is read into lhotse cuts. A cut is an interval of a recording, and each cut
that a reader returns is one utterance with exactly one supervision, which holds its transcript.
"""
