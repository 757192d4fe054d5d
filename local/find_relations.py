"""Train an RTN without relation labels, and test whether its graphs identify related utterances."""

import itertools
import random
from pathlib import Path

import numpy as np
from experiment import SPLITS, TRAINING_STAGE, CorpusRow, Experiment, PathFlag, run_experiment
from lhotse.cut import Cut

import fsa_train as ft
from fsa_train.common.files import enumerate_lines, read_text
from fsa_train.corpus.audio import list_audio_files
from fsa_train.corpus.reading import get_transcript
from fsa_train.corpus.split import CorpusSplit, get_field
from fsa_train.inference.diagnostics import ScorerDiagnostics
from fsa_train.recipe.preparation import get_feature_store

CHUNK_SIZE = 8  # the number of consecutive utterances of one chapter in a synthetic session
BOOTSTRAP_SAMPLE_COUNT = 1000

type PairLabels = dict[frozenset[str], bool]  # whether two utterances are related, by their ids
type PairColumns = dict[str, np.ndarray]  # columns by name, with a row for each pair of utterances


def make_interleaved_sessions(chapters: list[list[Cut]]) -> list[CorpusRow]:
    """Return the rows of a corpus whose sessions each interleave two random chunks of chapters.

    The two chunks are merged at random positions, and each keeps the order of its utterances.
    """
    rng = random.Random(0)
    chunks = [
        (chapter, chunk)
        for chapter, cuts in enumerate(chapters)
        for chunk in itertools.batched(cuts, CHUNK_SIZE)
    ]
    rows = []
    for session, chunk_pair in enumerate(itertools.batched(rng.sample(chunks, len(chunks)), 2)):
        # All turns of a chunk share one iterator, so shuffling them keeps its utterances in order.
        turns = []
        for chapter, chunk in chunk_pair:
            turns += [(chapter, iter(chunk))] * len(chunk)
        for position, (chapter, cut_iterator) in enumerate(rng.sample(turns, len(turns))):
            cut = next(cut_iterator)
            audio_files = list_audio_files(cut)
            if len(audio_files) != 1:
                raise ft.InputError(
                    f"{cut.id}: without --pairs, an utterance's audio must be in one plain file, "
                    f"not {len(audio_files)}"
                )
            rows.append(
                {
                    "id": cut.id,
                    "path": str(Path(audio_files[0]).resolve()),
                    "start": cut.start,
                    "end": cut.end,
                    "text": get_transcript(cut),
                    "session": session,
                    "file": position,  # This column orders the utterances of a session.
                    "chapter": chapter,
                }
            )
    return rows


def read_pair_labels(path: Path) -> PairLabels:
    """Read lines of `ID ID LABEL`, whose fields are separated by spaces or commas."""
    labels = {}
    for line_number, line in enumerate_lines(read_text(path)):
        fields = line.replace(",", " ").split()
        if len(fields) != 3 or fields[2] not in ("0", "1"):
            raise ft.InputError(
                f"{path}:{line_number}: expected ID ID LABEL, where LABEL is 1 for related "
                f"utterances and 0 for unrelated ones, not {line!r}"
            )
        labels[frozenset(fields[:2])] = fields[2] == "1"
    return labels


def measure_pairs(
    recognizer: ft.Recognizer, split: CorpusSplit, labels: PairLabels | None
) -> PairColumns:
    """Compute measures of relatedness for each labelled pair of an utterance and an earlier one.

    Args:
        recognizer: A trained RTN.
        split: The utterances.
        labels: The labelled pairs. If None, utterances are related if they have the same chapter.

    Returns:
        The columns "session" and "label", and a column for each measure.
    """
    diagnostics = ScorerDiagnostics()
    for _ in recognizer.compute_scores(split, diagnostics):
        pass  # Scoring records the graphs in `diagnostics`.
    cuts = {cut.id: cut for cut in split}
    spectra = {}
    for cut in cuts.values():
        mean_spectrum = recognizer.feature_extractor.compute_filterbanks(cut).mean(0)
        spectra[cut.id] = mean_spectrum - mean_spectrum.mean()  # This removes the gain.
    rows = []
    for current_id, (*history_ids, _) in diagnostics.nodes.items():
        cut = cuts[current_id]
        session = get_field(cut, "session") or get_field(cut, "file") or cut.recording_id
        for position, earlier_id in enumerate(history_ids):
            if labels is None:
                label = get_field(cut, "chapter") == get_field(cuts[earlier_id], "chapter")
            elif (pair := frozenset([current_id, earlier_id])) in labels:
                label = labels[pair]
            else:
                continue
            spectral_distance = np.linalg.norm(spectra[current_id] - spectra[earlier_id])
            row = {
                "session": session,
                "label": label,
                "distance": len(history_ids) - position,
                "similarity of mean spectra": spectral_distance,
            }
            for name, graphs_by_id in diagnostics.graphs.items():
                row[name] = graphs_by_id[current_id][position, -1]
            rows.append(row)
    if len({row["label"] for row in rows}) < 2:
        raise ft.InputError(
            "the dev and test sets must each have both related and unrelated pairs of an utterance "
            "and one of its history"
        )
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def compute_balanced_error(predictions: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean of the miss and false-alarm rates of boolean predictions, in percent."""
    return 50 * ((~predictions[labels]).mean() + predictions[~labels].mean())


def tune_threshold(values: np.ndarray, labels: np.ndarray) -> tuple[int, float]:
    """Return the sign and threshold for which `sign * values > threshold` best predicts labels."""

    def compute_error(candidate: tuple[int, float]) -> float:
        sign, threshold = candidate
        return compute_balanced_error(sign * values > threshold, labels)

    candidates = [
        (sign, threshold)
        for sign in (1, -1)
        for threshold in np.percentile(sign * values, range(100))
    ]
    return min(candidates, key=compute_error)


def sample_bootstrap_indices(pairs: PairColumns, rng: np.random.Generator) -> list[np.ndarray]:
    """Resample the sessions, and return the row indices of each sample that has both labels."""
    session_rows = [
        np.flatnonzero(pairs["session"] == session) for session in np.unique(pairs["session"])
    ]
    samples = []
    for _ in range(BOOTSTRAP_SAMPLE_COUNT):
        session_indices = rng.integers(len(session_rows), size=len(session_rows))
        row_indices = np.concatenate([session_rows[index] for index in session_indices])
        if 0 < pairs["label"][row_indices].mean() < 1:
            samples.append(row_indices)
    return samples


def compare_measures(experiment: Experiment, labels_path: Path | None) -> None:
    """Train the RTN, tune each measure's threshold on dev, and report its balanced error rates."""
    if labels_path is None:
        labels = None
        corpora = {
            split: experiment.write_csv_corpus(
                split,
                lambda _, split=split: make_interleaved_sessions(experiment.read_sessions(split)),
            )
            for split in SPLITS
        }
    else:
        labels = read_pair_labels(labels_path)
        corpora = experiment.corpora
    run_directory = experiment.run_recipe("rtn", corpora, stop_stage=TRAINING_STAGE)
    recognizer = ft.Recognizer.load(run_directory)
    dev_pairs = measure_pairs(
        recognizer, get_feature_store(run_directory, "dev").read_split(), labels
    )
    test_pairs = measure_pairs(
        recognizer, get_feature_store(run_directory, "test").read_split(), labels
    )
    measures = ["chance", *(name for name in dev_pairs if name not in ("session", "label"))]
    rng = np.random.default_rng(0)
    for pairs in (dev_pairs, test_pairs):
        pairs["chance"] = rng.random(len(pairs["label"]))
    bootstrap_indices = sample_bootstrap_indices(test_pairs, rng)
    test_labels = test_pairs["label"]
    rows = []
    for name in measures:
        sign, threshold = tune_threshold(dev_pairs[name], dev_pairs["label"])
        dev_error = compute_balanced_error(sign * dev_pairs[name] > threshold, dev_pairs["label"])
        predictions = sign * test_pairs[name] > threshold
        test_error = compute_balanced_error(predictions, test_labels)
        bootstrap_errors = [
            compute_balanced_error(predictions[indices], test_labels[indices])
            for indices in bootstrap_indices
        ]
        lower, upper = np.percentile(bootstrap_errors, [2.5, 97.5])
        rows.append([name, f"{dev_error:.1f}", f"{test_error:.1f}", f"{lower:.1f} to {upper:.1f}"])
    headings = [f"Measure, on {len(test_labels):,} test pairs", "Dev", "Test", "95% interval"]
    experiment.report_table("results", headings, rows)


if __name__ == "__main__":
    pairs_help = "a file with lines of ID ID LABEL, for the corpus's existing sessions"
    run_experiment(__doc__, compare_measures, pairs=PathFlag(pairs_help, required=False))
