"""Compare lattice generation with Kaldi and k2 on one thread, on the same graph, scores and beams.

When it is run as a module, this uses a trained model's scores of real speech, and also compares the
quality of the lattices.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import fsa_train as ft
from benchmarks import kaldi_process, workloads
from benchmarks.k2_process import call_in_isolation, call_k2_peer
from benchmarks.measure import Measurement, Table, add_memory_rows, measure_time_and_memory
from fsa_train.fsa.fsa import from_parts

SEARCH_BEAM = 20.0
OUTPUT_BEAM = 8.0
MIN_ACTIVE = 100
MAX_ACTIVE = 10000
PEER_BEAM_OPTIONS = (SEARCH_BEAM, OUTPUT_BEAM, MIN_ACTIVE, MAX_ACTIVE)
BATCH_SIZE = 16
NUM_FRAMES = 350
SMALL_VOCABULARY_SIZE = 500
LARGE_VOCABULARY_SIZE = 40_000
DEV_SECONDS = 516

type ArcColumns = tuple[Tensor, Tensor, Tensor, Tensor]  # a lattice's src, dst, word and score


def measure_fsa_train_search(graph_path: str, batches: list[tuple[Tensor, Tensor]]) -> Measurement:
    """Measure `ft.intersect` on one thread. Call this through `call_in_isolation`.

    Args:
        graph_path: A file with the tensors of the graph's `to_parts`.
        batches: The (B, T, C) scores and the (B,) lengths of each batch.

    Returns:
        The time and memory, and the "lattices" of all utterances as `ArcColumns`.
    """
    torch.set_num_threads(1)
    graph = from_parts(torch.load(graph_path), {"stacked": False})
    # A search of one frame loads the kernel, and builds the graph's cached table.
    first_scores, _ = batches[0]
    ft.intersect(graph, first_scores[:1], [1])
    lattice_batches: list[ft.Lattice] = []

    def run_job() -> None:
        lattice_batches.clear()
        for scores, lengths in batches:
            lattice_batches.append(
                ft.intersect(
                    graph,
                    scores,
                    lengths,
                    SEARCH_BEAM,
                    OUTPUT_BEAM,
                    MAX_ACTIVE,
                    min_active=MIN_ACTIVE,
                )
            )

    measurement = measure_time_and_memory(run_job)
    lattice_columns = [
        (lattice.src, lattice.dst, lattice.aux_labels, lattice.scores)
        for batch in lattice_batches
        for lattice in batch
    ]
    return measurement | {"lattices": lattice_columns}


def measure_kaldi_search(graph: ft.Fsa, utterance_scores: list[Tensor]) -> Measurement:
    """Return the "seconds" and the "lattices" of Kaldi's decoder on (T, C) score matrices."""
    input_files = {
        "graph": kaldi_process.serialize_arcs(graph, graph.labels, graph.aux_labels),
        "scores": b"".join(
            np.int32(len(scores)).tobytes() + scores.numpy().tobytes()
            for scores in utterance_scores
        ),
    }
    num_classes = utterance_scores[0].shape[1]
    with tempfile.NamedTemporaryFile() as output_file:
        (seconds,) = kaldi_process.run_driver(
            "decoder", input_files, output_file.name, num_classes, *PEER_BEAM_OPTIONS
        )
        unread_fields = torch.from_numpy(np.fromfile(output_file.name, np.int32))
    lattice_columns = []
    while len(unread_fields):
        field_count = kaldi_process.ARC_FIELD_COUNT * int(unread_fields[0])
        arc_fields, unread_fields = unread_fields[1:].tensor_split([field_count])
        arcs = arc_fields.view(-1, kaldi_process.ARC_FIELD_COUNT)
        src, dst, _, words, score_bits = arcs.T.contiguous()
        lattice_columns.append((src, dst, words, score_bits.view(torch.float32)))
    return {"seconds": seconds, "lattices": lattice_columns}


def measure_searches(graph: ft.Fsa, utterance_scores: list[Tensor]) -> dict[str, Measurement]:
    """Return the measurements and lattices of "Kaldi", "k2" and "ours" on (T, C) score matrices."""
    graph = graph.replace(attributes={"aux_labels": graph.aux_labels})
    batches = []
    for start in range(0, len(utterance_scores), BATCH_SIZE):
        matrices = utterance_scores[start : start + BATCH_SIZE]
        lengths = torch.tensor([len(scores) for scores in matrices])
        batches.append((pad_sequence(matrices, batch_first=True), lengths))
    with tempfile.NamedTemporaryFile() as graph_file:
        torch.save(graph.to_parts()[0], graph_file.name)
        return {
            "Kaldi": measure_kaldi_search(graph, utterance_scores),
            "k2": call_k2_peer(
                "measure_lattice_generation", graph_file.name, batches, PEER_BEAM_OPTIONS
            ),
            "ours": call_in_isolation(measure_fsa_train_search, graph_file.name, batches),
        }


def add_speed_rows(table: Table, title: str, results: dict[str, Measurement]) -> None:
    """Add a row for each peer in the result of `measure_searches`."""
    for peer in ("Kaldi", "k2"):
        table.add_row(title, peer, results[peer]["seconds"], results["ours"]["seconds"], target=2)


def add_generation_rows(table: Table) -> None:
    """Add rows for synthetic scores on a small and on a large decoding graph."""
    for num_words in (SMALL_VOCABULARY_SIZE, LARGE_VOCABULARY_SIZE):
        task = workloads.make_decoding_task(num_words, BATCH_SIZE, NUM_FRAMES)
        results = measure_searches(task.graph, list(task.scores / 1.5))
        add_speed_rows(table, f"Lattices, {task.graph.num_arcs:,} arcs", results)


def format_quality_cells(
    lattice_columns: list[ArcColumns], references: list[str], word_symbols: ft.SymbolTable
) -> str:
    """Return Markdown cells with the WER, oracle WER, sum of best path scores, and arc count."""
    error_count = 0
    oracle_error_count = 0
    best_score_sum = 0.0
    arc_count = 0
    for (src, dst, words, scores), reference in zip(lattice_columns, references, strict=True):
        # A lattice requires start and end frames, but these measures do not read them.
        frames = {"start": torch.zeros_like(src), "end": torch.zeros_like(src)}
        fsa = ft.Fsa.from_arcs(src, dst, words, scores, aux_labels=words, **frames)
        lattice = ft.Lattice(ft.Fsa.stack([fsa]).replace(word_symbols=word_symbols), [""], [False])
        best_paths = lattice.best_path()
        error_count += int(ft.edit_distance(best_paths, [reference]))
        oracle_error_count += int(lattice.oracle_errors([reference]))
        best_score_sum += float(best_paths[0].score)
        arc_count += len(src)
    word_count = sum(len(reference.split()) for reference in references)
    wer = 100 * error_count / word_count
    oracle_wer = 100 * oracle_error_count / word_count
    return f"{wer:.2f} | {oracle_wer:.2f} | {best_score_sum:.1f} | {arc_count:,}"


def score_dev_set(run_directory: Path) -> tuple[ft.Lang, list[Tensor], list[str]]:
    """Score the first `DEV_SECONDS` of a run's dev set.

    Returns:
        The run's `Lang`, and the (T, C) scores and the reference of each utterance, longest first.
    """
    # At the top of the file, these would load lhotse into the process whose memory is measured.
    from fsa_train.corpus.reading import get_transcript
    from fsa_train.data.feature_store import FeatureStore

    recognizer = ft.Recognizer.load(run_directory, device="cpu")
    cuts = FeatureStore(run_directory / "features" / "dev").read_split()
    cuts = cuts.select_utterances(cuts.durations.cumsum() - cuts.durations < DEV_SECONDS)
    references_by_id = {cut.id: get_transcript(cut) for cut in cuts}
    utterance_scores = []
    references = []
    for ids, batch_scores, lengths in recognizer.compute_scores(cuts):
        for utterance_id, scores, length in zip(ids, batch_scores, lengths, strict=True):
            utterance_scores.append(scores[:length].clone())
            references.append(references_by_id[utterance_id])
    return recognizer.lang, utterance_scores, references


def main() -> None:
    """Print tables of speed and of quality, for a model's scores (sharp) and half those (flat)."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run directory, for its model and its dev set")
    parser.add_argument("lm", type=Path, help="an ARPA file")
    arguments = parser.parse_args()
    lang, sharp_scores, references = score_dev_set(arguments.run)
    flat_scores = [scores / 2 for scores in sharp_scores]
    graph = lang.decoding_graph(arguments.lm)
    print(f"{graph}; {len(sharp_scores)} utterances, {sum(map(len, sharp_scores)):,} frames\n")
    table = Table()
    quality_rows = []
    for name, utterance_scores in (("sharp", sharp_scores), ("flat", flat_scores)):
        results = measure_searches(graph, utterance_scores)
        add_speed_rows(table, f"Lattices, {name}", results)
        add_memory_rows(table, name, results["k2"], results["ours"], target=2)
        for search_name, result in results.items():
            cells = format_quality_cells(result["lattices"], references, lang.words)
            quality_rows.append(f"| {name} | {search_name} | {cells} |")
    print("\n| Scores | Search | WER | Oracle WER | Best paths' score | Arcs |")
    print("|---|---|--:|--:|--:|--:|")
    print("\n".join(quality_rows))


if __name__ == "__main__":
    main()
