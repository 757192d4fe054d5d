"""Error rates, result files, word times and lattice measures."""
