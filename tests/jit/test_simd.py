"""Tests of the SIMD intrinsics."""

import numba
import numpy as np
import pytest

from fsa_train.jit.simd import load, store


def test_loads_check_their_bounds_if_numba_checks_bounds():
    @numba.njit(boundscheck=True)
    def copy_vector(values, index):
        store(values, 0, load(values, index))

    values = np.zeros(40)  # Two complete vectors of 16, and part of a third.
    copy_vector(values, 1)
    with pytest.raises(IndexError):
        copy_vector(values, 2)
