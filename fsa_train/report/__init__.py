"""The HTML report on a set of lattices, with its charts."""
