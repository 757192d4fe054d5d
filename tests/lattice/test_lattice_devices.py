"""Every public operation of `Lattice` on the GPU back end, compared with the CPU back end."""

import dataclasses
import functools
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.lattice.host.confusion_network import ConfusionNetwork

LEXICON = {"a": "X", "b": "X Y", "c": "Y"}
TRANSCRIPTS = ["a c", "c"]
ARPA = "\\data\\\nngram 1=5\n\\1-grams:\n-99 <s>\n-0.7 </s>\n-0.5 a\n-0.6 b\n-0.9 c\n\\end\\\n"


def make_generator():
    return torch.Generator().manual_seed(0)


def make_arc_values(lattice):
    return torch.linspace(-1, 1, lattice.num_arcs, device=lattice.fsa.device)


def save_and_load(lattice, inputs):
    lattice.save(inputs.directory / "lattices.safetensors")
    return ft.Lattice.load(inputs.directory / "lattices.safetensors")


def rescore_with_unigram(lattice, inputs):
    (inputs.directory / "lm.arpa").write_text(ARPA)
    return lattice.rescore(inputs.directory / "lm.arpa")


def compute_word_accuracies(lattice, inputs):
    word_lattice = lattice.words(inputs.lang)
    return word_lattice.accuracies(word_lattice.prune(0))


# A key is the name of a method or a property, optionally followed by a space and a variant.
OPERATIONS = {
    "__getitem__": lambda lattice, _: lattice[[1, 0]],
    "__iter__": lambda lattice, _: list(lattice),
    "accuracies": compute_word_accuracies,
    "add_scores": lambda lattice, _: lattice.add_scores(make_arc_values(lattice)),
    "arc_posteriors": lambda lattice, _: lattice.arc_posteriors(),
    "best_path": lambda lattice, _: lattice.best_path(),
    "confusion_networks": lambda lattice, _: lattice.confusion_networks(),
    "consensus": lambda lattice, _: lattice.consensus(),
    "declare_scales": lambda lattice, _: lattice.declare_scales(0.5, 2, 1),
    "density": lambda lattice, _: lattice.density(),
    "expected": lambda lattice, _: lattice.expected(make_arc_values(lattice)),
    "frames": lambda lattice, _: lattice.frames,
    "gather": lambda lattice, inputs: lattice.gather(inputs.scores.exp()),
    "lengths": lambda lattice, _: lattice.lengths,
    "load": save_and_load,
    "mbr": lambda lattice, _: lattice.mbr(3),
    "nbest": lambda lattice, _: lattice.nbest(3),
    "oracle": lambda lattice, _: lattice.oracle(TRANSCRIPTS),
    "oracle_errors": lambda lattice, _: lattice.oracle_errors(["c c b a", "a a a"]),
    "owners": lambda lattice, _: lattice.owners,
    "phones": lambda lattice, inputs: lattice.phones(inputs.lang),
    "phones outline": lambda lattice, inputs: lattice.phones(inputs.lang, outline=True),
    "prune": lambda lattice, _: lattice.prune(1),
    "prune density": lambda lattice, _: lattice.prune(torch.inf, max_density=2),
    "rescore": rescore_with_unigram,
    "sample": lambda lattice, _: lattice.sample(3, make_generator()),
    "save": save_and_load,
    "scale": lambda lattice, _: lattice.scale(0.5, 2, 1),
    "score_nbest": lambda lattice, _: lattice.score_nbest(TRANSCRIPTS, 4),
    "score_samples": lambda lattice, _: lattice.score_samples(TRANSCRIPTS, 3, make_generator()),
    "sequence_scores": lambda lattice, _: lattice.sequence_scores([[[1], [3], [2] * 3], [[3]]]),
    "sequence_scores absent": lambda lattice, _: lattice.sequence_scores([[[2] * 3], []]),
    "stack": lambda lattice, _: ft.Lattice.stack([lattice[1], lattice]),
    "to": lambda lattice, _: lattice.to("cpu"),
    "total_score": lambda lattice, _: lattice.total_score(),
    "union": lambda lattice, _: lattice.union(lattice.scale(0.5)),
    "without": lambda lattice, _: lattice.without(TRANSCRIPTS),
    "words": lambda lattice, inputs: lattice.words(inputs.lang),
    "words outline": lambda lattice, inputs: lattice.words(inputs.lang, outline=True),
}
OPERATIONS_WITH_CPU_OUTPUTS = {"load", "oracle_errors", "save", "to"}


@functools.cache
def get_lang():
    return ft.Lang.build(["a b", "c a", "a c"], LEXICON)


def flatten_output(output):
    """Return the tensors and the plain values that an operation's output consists of."""
    if isinstance(output, ft.Lattice):
        fsa = output.fsa
        columns = [fsa.src, fsa.dst, fsa.labels, fsa.scores, sorted(fsa.attributes.items())]
        sizes = [fsa.arc_offsets.tolist(), fsa.num_states.tolist()]
        output = [columns, sizes, output.ids, output.partial, output.level, output.scales]
    elif isinstance(output, ConfusionNetwork):
        output = [output.best_choices, output.risk, output.bins]
    elif isinstance(output, ft.Hypothesis | ft.Ragged):
        output = [getattr(output, field.name) for field in dataclasses.fields(output)]
    if isinstance(output, list | tuple):
        return [len(output), *(leaf for item in output for leaf in flatten_output(item))]
    return [output]


def run_operation(name, device, directory):
    """Return the flattened output of an operation on two lattices, and its gradient, if any."""
    lang = get_lang()
    host_scores = torch.randn(2, 3, lang.num_classes, generator=make_generator()).requires_grad_()
    with ft.use_engine("native"):
        lattice = ft.intersect(lang.decoding_graph(), host_scores, [3, 2], 9, 3)
    inputs = SimpleNamespace(lang=lang, scores=host_scores.to(device), directory=directory)
    leaves = flatten_output(OPERATIONS[name](lattice.to(device), inputs))
    outputs = [leaf.flatten() for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
    if not outputs:
        return leaves, None
    values = torch.cat(outputs)
    grad_output = torch.randn(len(values), generator=make_generator()).to(values)
    return leaves, torch.autograd.grad(values, host_scores, grad_output)


def test_every_public_operation_is_listed():
    public_names = {
        name
        for name in dir(ft.Lattice)
        if not name.startswith("_") and name not in ft.Lattice.__dataclass_fields__
    }
    assert not public_names - set(OPERATIONS)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_matches_the_cpu_back_end(device, name, tmp_path):
    with ft.use_engine("native"):
        expected_leaves, expected_gradient = run_operation(name, "cpu", tmp_path)
    actual_leaves, actual_gradient = run_operation(name, device, tmp_path)
    expected_device = "cpu" if name in OPERATIONS_WITH_CPU_OUTPUTS else device
    for actual, expected in zip(actual_leaves, expected_leaves, strict=True):
        if isinstance(expected, Tensor):
            assert actual.device.type == expected_device
            assert_close(actual.cpu(), expected)
        else:
            assert actual == pytest.approx(expected, abs=1e-5)
    assert_close(actual_gradient, expected_gradient)
