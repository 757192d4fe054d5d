"""Tests of the conformer's attention against a direct evaluation with complex rotations."""

import pytest
import torch
from torch.testing import assert_close

from fsa_train.scorers import conformer


@pytest.mark.parametrize("chunk_size", [512, 4, 1])
def test_attention_equals_its_definition(monkeypatch, chunk_size):
    monkeypatch.setattr(conformer, "_QUERY_CHUNK_SIZE", chunk_size)
    attention_range, length, padded_length = 3, 11, 14
    module = conformer._AttentionModule(6, 2, attention_range).double()
    hidden = torch.randn(1, padded_length, 6, dtype=torch.float64)
    frame_mask = (torch.arange(padded_length) < length).double()[None, :, None]

    projections = module.query_key_value(module.norm(hidden[0])).view(padded_length, 3, 2, 32)
    queries, keys, values = projections.unbind(1)
    queries, keys = (torch.complex(*vectors.chunk(2, -1)) for vectors in (queries, keys))
    frequencies = 1000 ** (-torch.arange(16, dtype=torch.float64) / 16)
    expected_frames = []
    for frame in range(length):
        others = torch.arange(length)
        others = others[(others - frame).abs() <= attention_range]
        rotations = torch.exp(1j * (frame - others)[:, None, None] * frequencies)
        logits = (queries[frame] * keys[others].conj() * rotations).real.sum(-1) / 32**0.5
        weighted_values = (logits.softmax(0)[..., None] * values[others]).sum(0)
        expected_frames.append(module.projection(weighted_values.flatten()))
    assert_close(module(hidden, frame_mask)[0, :length], torch.stack(expected_frames))
