"""The typed configuration, and the stages that lead from a corpus to a WER."""
