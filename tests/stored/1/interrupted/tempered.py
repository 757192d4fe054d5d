"""An objective with a parameter of its own."""

import torch

import fsa_train as ft


class Tempered(torch.nn.Module):
    needs_start = False

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(1.0))

    def forward(self, batch):
        scores = self.scale * batch.scores
        denominator_score = ft.total_score(batch.denominator, scores, batch.lengths)
        return denominator_score - ft.total_score(batch.numerator, scores, batch.lengths)
