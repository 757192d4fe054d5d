"""N-gram language models: reading ARPA files, estimation, and models for rescoring."""
