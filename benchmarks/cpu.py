"""Compare fsa-train with its fastest peers on the CPU, as ratios measured in the same run."""

import argparse
from pathlib import Path

import torch

from benchmarks import denominators, latency, lattices, losses, operations, workloads
from benchmarks.measure import Table


def main() -> None:
    """Run the sections that the command line selects, and print one table."""
    # These functions read `table`, `graph` and `arguments`, which are assigned below.
    sections = {
        "even": lambda: denominators.add_equal_length_rows(table, graph),
        "ragged": lambda: denominators.add_ragged_rows(table, graph),
        "trained": lambda: denominators.add_trained_rows(table, arguments.trained),
        "random": lambda: denominators.add_random_graph_row(table),
        "expectation": lambda: denominators.add_expectation_rows(table, graph),
        "phones": lambda: losses.add_phone_rows(table),
        "subwords": lambda: losses.add_subword_rows(table),
        "ctc": lambda: losses.add_ctc_rows(table),
        "lattices": lambda: lattices.add_generation_rows(table),
        "operations": lambda: operations.add_operation_rows(table),
        "start": lambda: latency.add_startup_rows(table),
        "epoch": lambda: latency.add_epoch_row(table, arguments.an4),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="*", choices=list(sections), help="the sections to run (default: all)"
    )
    parser.add_argument(
        "--graph", type=Path, help="a denominator graph in OpenFst text format, with Kaldi's labels"
    )
    parser.add_argument("--trained", type=Path, help="a directory with den.fst.txt and scores.npz")
    parser.add_argument("--an4", type=Path, help="the AN4 corpus, for the section 'epoch'")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    graph = workloads.make_denominator(arguments.graph)
    print(f"{graph}; {torch.backends.cpu.get_cpu_capability()}\n")
    table = Table()
    for name in arguments.only or sections:
        sections[name]()


if __name__ == "__main__":
    main()
