"""The `fsa-train` command."""
