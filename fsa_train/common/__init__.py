"""Errors, file I/O, versioned storage, plug-ins, text normalization and distributed helpers."""
