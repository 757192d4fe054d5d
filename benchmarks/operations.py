"""Operations on word lattices, compared with Kaldi and k2 on the same lattices and n-gram model."""

import tempfile
from pathlib import Path

import numpy as np
import pytest

import fsa_train as ft
from benchmarks import kaldi_process, workloads
from benchmarks.k2_process import call_k2_peer
from benchmarks.lattices import BATCH_SIZE, LARGE_VOCABULARY_SIZE, NUM_FRAMES
from benchmarks.measure import Table, time_job
from fsa_train.fsa import csr_graph

NBEST_SIZE = 100


def estimate_four_gram(task: workloads.DecodingTask) -> tuple[ft.LanguageModel, ft.Fsa]:
    """Return a 4-gram of the task's texts, and for the peers its acceptor over the task's words."""
    # Each word is also a sentence, so that the model's vocabulary contains all of them.
    sentences = [*map(" ".join, task.texts), *list(task.lang.words)[1:]]
    with tempfile.TemporaryDirectory() as directory:
        text_path = Path(directory, "text")
        arpa_path = Path(directory, "arpa")
        text_path.write_text("\n".join(sentences))
        ft.make_lm([text_path], arpa_path, order=4)
        lm = ft.LanguageModel.load(arpa_path)
    unused_word_id = len(task.lang.words)
    word_ids = [task.lang.lexicon.find_word(word) or unused_word_id for word in lm.labels]
    # The back-off label 0 and the final label -1 map to themselves.
    label_map = np.array([0, *word_ids, -1])
    return lm, csr_graph.to_fsa(lm.graph._replace(labels=label_map[lm.graph.labels]))


def run_kaldi_operation(name: str, lattices: ft.Lattice, lm_fsa: ft.Fsa) -> list[float]:
    """Return Kaldi's seconds for the operation `name`, and the checksum of its result."""
    if name == "rescoring":
        # Kaldi's time excludes the subtraction of the first language model's scores.
        lattices = lattices.add_scores(-lattices.lm_scores)
    serialized_lattices = []
    for lattice in lattices:
        durations = (lattice.end - lattice.start).where(lattice.labels >= 0, -1)
        serialized_lattices.append(
            kaldi_process.serialize_arcs(lattice.fsa, labels=durations, words=lattice.labels)
        )
    input_files = {
        "lattices": b"".join(serialized_lattices),
        "lm": kaldi_process.serialize_arcs(lm_fsa, lm_fsa.labels, lm_fsa.labels),
    }
    return kaldi_process.run_driver("lattices", input_files, name, NBEST_SIZE)


def add_operation_rows(table: Table) -> None:
    """Add rows for arc posteriors, n-best lists, MBR decoding and rescoring."""
    task = workloads.make_decoding_task(LARGE_VOCABULARY_SIZE, BATCH_SIZE, NUM_FRAMES)
    frame_lattices = ft.intersect(task.graph, task.scores / 2.5, [NUM_FRAMES] * BATCH_SIZE)
    lattices = frame_lattices.prune(8, max_density=20).words(task.lang)
    lm, lm_fsa = estimate_four_gram(task)

    def get_uncached_lattices() -> ft.Lattice:
        lattices.fsa.cache.clear()  # A newly generated lattice has no cached tables.
        return lattices

    # Each operation has a job, and a function from the job's result to a checksum that must match
    # Kaldi's. kaldi_lattices.cc and k2_peer.py use the same names.
    operations = {
        "posteriors": (
            lambda: get_uncached_lattices().arc_posteriors(),
            lambda posteriors: posteriors.sum(),
        ),
        "n-best": (
            lambda: get_uncached_lattices().nbest(NBEST_SIZE),
            lambda nbest_lists: -sum(hypotheses[0].score for hypotheses in nbest_lists),
        ),
        "MBR decoding": (
            lambda: get_uncached_lattices().consensus(),
            lambda networks: sum(network.risk for network in networks),
        ),
        "rescoring": (
            lambda: get_uncached_lattices().rescore(lm),
            lambda rescored: rescored.total_score().sum(),
        ),
    }
    k2_seconds = call_k2_peer("time_lattice_operations", lattices.fsa.to_parts(), lm_fsa.to_parts())
    for name, (job, compute_checksum) in operations.items():
        kaldi_seconds, kaldi_checksum = run_kaldi_operation(name, lattices, lm_fsa)
        if name == "rescoring":
            # Kaldi's composition keeps the duplicate paths that back-off arcs created, which would
            # change the total score. So its checksum comes from lattices without duplicates.
            _, kaldi_checksum = run_kaldi_operation(name, lattices.rescore(lm), lm_fsa)
        assert float(compute_checksum(job())) == pytest.approx(kaldi_checksum, rel=0.02), name
        seconds = time_job(job, budget_seconds=1)
        title = f"Word lattices of {lattices.num_arcs:,} arcs: {name}"
        table.add_row(title, "Kaldi", kaldi_seconds, seconds, target=2)
        if name in k2_seconds:
            table.add_row(title, "k2", k2_seconds[name], seconds, target=2)
