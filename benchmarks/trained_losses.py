"""Compare the MMI loss with k2's on one thread, on trained models' scores of their training data.

Each figure is the processor time per batch, including the gradient and the compilation of the
numerators. We do not prune. k2 gets the fastest pruning that a search finds whose totals are within
0.1 nat per utterance of ours.
"""

import argparse
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import fsa_train as ft
from benchmarks import workloads
from benchmarks.denominators import run_forward_backward
from benchmarks.k2_process import ROOT, call_in_process, find_k2_python
from benchmarks.measure import Table, time_job_on_processor
from fsa_train.data.batches import SpeechDataset
from fsa_train.recipe.config import load_config
from fsa_train.recipe.preparation import get_feature_store

BATCH_COUNT = 2
LARGE_DENOMINATOR_ARCS = 100_000  # Above this, k2 takes seconds per batch, so only one is used.
SMALL_BATCH_SIZES = (4, 1)
TOLERANCE_NATS = 0.1
USUAL_BATCH_TARGET = 15
SMALL_BATCH_TARGET = 4

type Utterance = tuple[Tensor, str]  # The (T, C) scores, and the transcript.


class ScoredBatch(NamedTuple):
    """B utterances in order of decreasing length, which k2 requires.

    Attributes:
        scores: (B, T, C) padded scores.
        lengths: (B,) numbers of frames.
        word_ids: The transcripts.
        numerator_totals: (B,) the numerators' total scores, in float64.
        denominator_totals: (B,) the same for the denominator.
    """

    scores: Tensor
    lengths: Tensor
    word_ids: list[list[int]]
    numerator_totals: Tensor
    denominator_totals: Tensor


def score_training_batches(run_directory: Path) -> tuple[ft.Lang, list[list[Utterance]]]:
    """Return a run's `Lang`, and its model's scores of a few batches of the run's size.

    There is no masking or dropout, so the scores are more peaked than in training. That favours k2.
    """
    recognizer = ft.Recognizer.load(run_directory, device="cpu")
    max_duration = load_config(run_directory / "config.toml", {}).data.max_duration
    cuts = get_feature_store(run_directory, "train").read_split()
    scorer = recognizer.scorer.eval()
    dataset = SpeechDataset(cuts, recognizer.feature_extractor, scorer, max_duration)
    is_large = recognizer.lang.denominator.num_arcs > LARGE_DENOMINATOR_ARCS
    requests = dataset.make_epoch_requests([0])[: 1 if is_large else BATCH_COUNT]
    batches = []
    for batch in dataset.load_batches(requests):
        with torch.no_grad():
            output = batch.run_scorer(scorer, recognizer.device)
        rows = zip(output.scores, output.lengths, batch.texts, strict=True)
        batches.append([(scores[:length], text) for scores, length, text in rows])
    return recognizer.lang.with_words(text for batch in batches for _, text in batch), batches


def make_scored_batch(lang: ft.Lang, utterances: Sequence[Utterance]) -> ScoredBatch:
    """Sort and pad `utterances`, and compute their exact totals."""
    matrices, texts = zip(*sorted(utterances, key=lambda item: -len(item[0])), strict=True)
    scores = pad_sequence(matrices, batch_first=True)
    lengths = torch.tensor([len(matrix) for matrix in matrices])
    word_ids = [lang.word_ids(text) for text in texts]
    graphs = (lang.numerator(word_ids), lang.denominator)
    totals = (ft.total_score(graph, scores.double(), lengths) for graph in graphs)
    return ScoredBatch(scores, lengths, word_ids, *totals)


def make_denominator_transducer(lang: ft.Lang) -> ft.Fsa:
    """Return the denominator with each unit as the `aux_labels` of its first frame's arc."""
    graph = lang.denominator
    labels = graph.labels.long()
    first_classes = torch.from_numpy(lang.topology_classes.forward_classes[1:, 0])
    self_loop_classes = torch.from_numpy(lang.topology_classes.self_loop_classes[1:])
    continues_unit = (graph.src == graph.dst) & torch.isin(labels, self_loop_classes)
    starts_unit = torch.isin(labels, first_classes) & ~continues_unit
    units = torch.from_numpy(lang.class_units)[labels].where(starts_unit, labels.clamp(max=0))
    return graph.replace(attributes={"aux_labels": units.int()})


def add_run_rows(table: Table, run_directory: Path) -> list[str]:
    """Add the rows of one run to `table`, and return the Markdown rows of k2's settings."""
    lang, usual_batches = score_training_batches(run_directory)
    utterances = list(itertools.chain.from_iterable(usual_batches))
    groups_by_name = {f"usual batches of {len(utterances) / len(usual_batches):g}": usual_batches}
    for size in SMALL_BATCH_SIZES:
        # The last batch may be smaller, so that every workload has the same utterances.
        groups_by_name[f"batches of {size}"] = list(itertools.batched(utterances, size))
    batches_by_name = {
        name: [make_scored_batch(lang, group) for group in groups]
        for name, groups in groups_by_name.items()
    }
    # k2's lexicon has only the words of these transcripts, and neither time includes their lookup.
    word_ids = sorted({word_id for _, text in utterances for word_id in lang.word_ids(text)})
    k2_results = call_in_process(
        ROOT / "benchmarks" / "k2_tuned_peer.py",
        "measure_tuned_losses",
        make_denominator_transducer(lang).to_parts(),
        workloads.make_lexicon_fsa(lang, word_ids).to_parts(),
        [[batch._asdict() for batch in batches] for batches in batches_by_name.values()],
        TOLERANCE_NATS,
    )
    loss = ft.SequenceLoss(lang, "mmi")

    def run_loss(batches: list[ScoredBatch]) -> None:
        for batch in batches:
            leaf_scores = batch.scores.detach().requires_grad_()
            loss(leaf_scores, batch.lengths, batch.word_ids).sum().backward()

    def run_denominator(batches: list[ScoredBatch]) -> None:
        for batch in batches:
            run_forward_backward(lang.denominator, batch.scores, batch.lengths.tolist())

    model_name = f"{lang.num_classes} {lang.topology} classes"
    setting_rows = []
    for (name, batches), k2_result in zip(batches_by_name.items(), k2_results, strict=True):
        is_usual = "denominator_seconds" in k2_result
        target = USUAL_BATCH_TARGET if is_usual else SMALL_BATCH_TARGET
        jobs = [("mmi", run_loss, k2_result["seconds"], target)]
        if is_usual:
            jobs.append(("Denominator", run_denominator, k2_result["denominator_seconds"], None))
        for job_name, job, k2_seconds, target in jobs:
            seconds = time_job_on_processor(functools.partial(job, batches))
            title = f"{job_name}, {model_name}, {name}"
            table.add_row(title, "k2", k2_seconds / len(batches), seconds / len(batches), target)
        for graph_name, (setting, errors) in k2_result["settings"].items():
            error_cells = f"{errors.mean():.3f} | {errors.max():.3f}"
            setting_rows.append(
                f"| {model_name}, {name} | {graph_name} | {setting} | {error_cells} |"
            )
    return setting_rows


def main() -> None:
    """Print a table of times, and a table of k2's settings and their errors."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="the directories of trained runs")
    run_directories = parser.parse_args().runs
    if not find_k2_python():
        parser.error("k2 is not installed; set K2_PYTHON to an interpreter that has it")
    torch.set_num_threads(1)
    table = Table()
    setting_rows = [row for directory in run_directories for row in add_run_rows(table, directory)]
    print("\n| Job | Graph | k2's setting | Mean error, nats | Maximum error, nats |")
    print("|---|---|---|--:|--:|")
    print("\n".join(setting_rows))


if __name__ == "__main__":
    main()
