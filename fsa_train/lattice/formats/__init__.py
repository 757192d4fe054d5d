"""Lattice file formats: the native one, Kaldi's text archives, and HTK's SLF."""
