"""Complete losses, numerator graphs and alignment, compared with k2, torch and torchaudio."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import ctc_loss
from torch.testing import assert_close

import fsa_train as ft
from benchmarks import workloads
from benchmarks.k2_process import call_in_isolation, call_k2_peer
from benchmarks.measure import (
    Measurement,
    Table,
    add_job_memory_row,
    measure_time_and_memory,
    time_interleaved,
    time_job,
)
from benchmarks.workloads import SHARP, LexiconTask

BATCH_SIZE = 32
PHONE_FRAMES = 200
MAX_SUBWORD_FRAMES = 400


def measure_with_k2(function_name: str, task: LexiconTask, scores: Tensor) -> Measurement:
    """Call a function of `k2_peer.py` on (B, T, C) `scores` and the task's first B transcripts."""
    word_ids = [task.lang.word_ids(text) for text in task.texts[: len(scores)]]
    return call_k2_peer(
        function_name, task.lang.unit_lm.to_parts(), task.lexicon_fsa.to_parts(), word_ids, scores
    )


def measure_and_check_k2_mmi(task: LexiconTask, scores: Tensor) -> Measurement:
    """Measure k2's MMI loss, and check that it agrees on one word and 8 frames without pruning."""
    k2_result = measure_with_k2("measure_mmi_loss", task, scores)
    first_word = task.texts[0].split()[0]
    prefix_loss = ft.SequenceLoss(task.lang, "mmi")(scores[:1, :8], [8], [first_word])
    assert_close(prefix_loss.double(), k2_result["prefix_loss"], rtol=1e-4, atol=0)
    return k2_result


def add_phone_rows(table: Table) -> None:
    """Add rows for the MMI loss with 42 phones, and for the compilation of its numerators."""
    task = workloads.make_lexicon_task(42, pronunciation_lengths=(2, 6), words_per_text=20)
    lang = task.lang
    texts = task.texts[:BATCH_SIZE]
    lengths = [PHONE_FRAMES] * BATCH_SIZE
    loss = ft.SequenceLoss(lang, "mmi")

    def run_loss(scores: Tensor) -> None:
        loss(scores, lengths, texts).sum().backward()

    for name, sharpness in workloads.SHARPNESS_BY_NAME.items():
        scores = workloads.make_random_scores(lang.num_classes, BATCH_SIZE, PHONE_FRAMES, sharpness)
        scores.requires_grad_()
        k2_result = measure_and_check_k2_mmi(task, scores)
        seconds = time_job(functools.partial(run_loss, scores), budget_seconds=1)
        table.add_row(f"mmi, 42 phones, {name}", "k2", k2_result["seconds"], seconds, target=10)

    k2_result = measure_with_k2("measure_numerator_compilation", task, scores)
    totals = ft.total_score(lang.numerator(texts), scores, lengths)
    assert_close(totals, k2_result["totals"].float())
    word_ids = [lang.word_ids(text) for text in texts]  # k2's time excludes this lookup too.
    seconds = time_job(lambda: lang.numerator(word_ids))
    table.add_row("Numerator graphs", "k2", k2_result["seconds"], seconds, target=5)


def measure_subword_loss(num_units: int, lengths: list[int]) -> Measurement:
    """Measure the MMI loss and its gradient on one thread. Call this by `call_in_isolation`."""
    torch.set_num_threads(1)
    task = workloads.make_subword_task(num_units)
    loss = ft.SequenceLoss(task.lang)
    texts = task.texts[:BATCH_SIZE]
    num_classes = task.lang.num_classes
    scores = workloads.make_random_scores(num_classes, BATCH_SIZE, MAX_SUBWORD_FRAMES, SHARP)
    # A loss on two frames builds the denominator's cached tables.
    loss(scores[:, :2], [2] * BATCH_SIZE, ["p0"] * BATCH_SIZE)
    return measure_time_and_memory(
        lambda: loss(scores.detach().requires_grad_(), lengths, texts).sum().backward()
    )


def add_subword_rows(table: Table) -> None:
    """Add rows for the time and memory of the MMI loss with 500 and with 1,250 subword units.

    k2 gets a smaller batch of utterances with the mean length, and its results are scaled up.
    """
    lengths = workloads.make_ragged_lengths(BATCH_SIZE, MAX_SUBWORD_FRAMES)
    mean_length = sum(lengths) // BATCH_SIZE
    for num_units, k2_batch_size in ((500, 4), (1250, 1)):
        task = workloads.make_subword_task(num_units)
        num_classes = task.lang.num_classes
        scores = workloads.make_random_scores(num_classes, k2_batch_size, mean_length, SHARP)
        k2_result = measure_and_check_k2_mmi(task, scores)
        result = call_in_isolation(measure_subword_loss, num_units, lengths)
        k2_seconds = k2_result["seconds"] * BATCH_SIZE / k2_batch_size
        k2_mib = k2_result["added_mib"] * BATCH_SIZE / k2_batch_size
        title = f"mmi, {num_units:,} subwords"
        k2_name = f"k2, extrapolated from {k2_batch_size} of {BATCH_SIZE} utterances"
        table.add_row(title, k2_name, k2_seconds, result["seconds"], target=20)
        add_job_memory_row(
            table, "Memory that it adds", k2_name, k2_mib, result["added_mib"], target=20
        )


class CtcTask:
    """A batch of CTC graphs over 500 classes, and the equivalent targets for torch's `ctc_loss`.

    Attributes:
        graphs: A stack with the unweighted graph of each utterance.
        scores: (B, T, C) scores.
        lengths: The number of frames of each utterance.
        targets: The classes of each utterance's transcript, without blanks.
    """

    def __init__(self, device: str) -> None:
        task = workloads.make_subword_task(499)
        graphs = task.lang.numerator(task.texts[:BATCH_SIZE])
        num_classes = task.lang.num_classes
        scores = workloads.make_random_scores(num_classes, BATCH_SIZE, MAX_SUBWORD_FRAMES, SHARP)
        self.lengths = workloads.make_ragged_lengths(BATCH_SIZE, MAX_SUBWORD_FRAMES)
        self.targets = []
        for path in ft.best_path(graphs, scores, self.lengths):
            classes = torch.tensor(path.labels, device=device).unique_consecutive()
            self.targets.append(classes[classes > 0])
        self.graphs = graphs.replace(scores=torch.zeros_like(graphs.scores)).to(device)
        self.scores = scores.to(device)
        self._time_major_scores = self.scores.transpose(0, 1).contiguous()
        self._concatenated_targets = torch.cat(self.targets)
        assert_close(self.run_fsa_train_loss(), self.run_torch_loss(), rtol=1e-5, atol=0)

    def run_torch_loss(self) -> Tensor:
        """Compute the batch's log-likelihood and its gradient with torch, and return the former."""
        leaf_scores = self._time_major_scores.detach().requires_grad_()
        target_lengths = list(map(len, self.targets))
        log_likelihood = -ctc_loss(
            leaf_scores, self._concatenated_targets, self.lengths, target_lengths, reduction="sum"
        )
        log_likelihood.backward()
        return log_likelihood

    def run_fsa_train_loss(self) -> Tensor:
        """Do the same as `run_torch_loss`, with `ft.total_score`."""
        leaf_scores = self.scores.detach().requires_grad_()
        # A copy of the graphs has no cached tables, like the new graphs of each training batch.
        log_likelihood = ft.total_score(self.graphs.replace(), leaf_scores, self.lengths).sum()
        log_likelihood.backward()
        return log_likelihood


def add_ctc_rows(table: Table) -> None:
    """Add a row for the CTC loss against torch, and one for forced alignment against torchaudio."""
    from torchaudio.functional import forced_align  # Only this section requires torchaudio.

    task = CtcTask("cpu")
    peer_seconds, seconds = time_interleaved(task.run_torch_loss, task.run_fsa_train_loss)
    table.add_row("CTC graphs, 500 classes", "torch", peer_seconds, seconds, target=1)

    def align_with_torchaudio() -> list[Tensor]:
        return [
            forced_align(scores[None, :length], targets[None])[0][0]
            for scores, length, targets in zip(task.scores, task.lengths, task.targets, strict=True)
        ]

    def align_with_fsa_train() -> list[ft.Hypothesis]:
        return ft.best_path(task.graphs.replace(), task.scores, task.lengths)

    peer_labels = torch.cat(align_with_torchaudio())
    labels = torch.tensor([label for path in align_with_fsa_train() for label in path.labels])
    # A few frames may differ, because torchaudio accumulates in float32.
    assert (labels == peer_labels).float().mean() > 0.999
    peer_seconds, seconds = time_interleaved(align_with_torchaudio, align_with_fsa_train)
    table.add_row("Forced alignment", "torchaudio", peer_seconds, seconds, target=1)
