"""The types and help texts of the options that several commands share, and of those of `decode`.

Typer takes an option's flag from the name of the parameter, unless its annotation gives one.
"""

from pathlib import Path
from typing import Annotated

from typer import Option

CORPUS_FORMATS = (
    "A corpus is a directory of audio and .txt files, a CSV, TSV or JSON table, a Kaldi data "
    "directory, or lhotse manifests."
)
MODEL_HELP = "The directory of a trained model, which is the --out of its run."
RECIPE_HELP = "A TOML file of settings. Options on the command line take precedence over it."
TEXT_FORMAT = "in lines of the form ID WORD WORD ..."

ResultsDirectory = Annotated[
    Path,
    Option(
        "--out",
        metavar="DIR",
        help="The directory for the results. The command replaces its own earlier results there, "
        "and never overwrites a file of yours.",
    ),
]
Engine = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The engine that computes the intersections: native (the default), or k2, which must "
        "be installed separately.",
    ),
]
Device = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The device to compute on: cpu, cuda, cuda:N, or auto (the default), which selects a "
        "GPU if there is one.",
    ),
]
PluginScorer = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The class of the model's scorer, as FILE.py:NAME or module:NAME. It is required if "
        "the model was trained with a plug-in, because a model file never imports code by itself.",
    ),
]
CaseSensitiveScoring = Annotated[
    bool,
    Option(
        "--keep-case",
        help="Count differences in letter case and punctuation as word errors. By default, they "
        "are ignored.",
    ),
]

# The options of training.

Scorer = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The scorer (the acoustic model): tdnn (the default), conformer, lstm, sru, vsru, "
        "rrn, rppu, rtn, radmm, lhi, hatmm, gmm or pretrained. Name a class of your own as "
        "FILE.py:NAME or module:NAME.",
    ),
]
Objective = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The training objective: ml, mmi, ce, boosted-mmi, smbr, mpfe, lattice-mmi, "
        "lattice-smbr, mpe, mwe, orce, orce-zero-one or mce. Name one of your own as FILE.py:NAME "
        "or module:NAME. The default is mmi, plus 0.2 times ml for a network under the CTC "
        "topology.",
    ),
]
NumEpochs = Annotated[
    int | None,
    Option(
        metavar="N",
        help="The number of passes over the training data. It overrides train.num_epochs.",
    ),
]
Seed = Annotated[
    int | None,
    Option(
        metavar="N",
        help="The random seed of the initial weights, the order of the batches and the "
        "augmentation. The default is 0.",
    ),
]
Stage = Annotated[
    int,
    Option(
        metavar="N",
        help="The first stage to run: 1 prepares the data, 2 builds the graphs, 3 trains, 4 tunes "
        "the decoder and 5 decodes the test set. The earlier stages must have been completed.",
    ),
]
StopStage = Annotated[int, Option(metavar="N", help="The last stage to run, from 1 to 5.")]
Assignments = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override any setting, as in --set train.learning_rate=0.001. The value is parsed as "
        "TOML, or else taken as a string. The option may be repeated.",
    ),
]

# The options of `decode`.

ScoresFile = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="An .npz file with a (frames, classes) matrix of log-probabilities for each utterance "
        "id. These scores are decoded instead of DIR and CORPUS.",
    ),
]
LangDirectory = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="The lang directory, from fsa-train or icefall, that defines the classes of --scores. "
        "It is required with --scores.",
    ),
]
GraphFile = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="The decoding graph: a stored graph, icefall's HLG.pt, or an ARPA model to compile. "
        "It is required with --scores, and otherwise replaces the model's graph.",
    ),
]
ScoresFrameShift = Annotated[
    float | None,
    Option(
        metavar="X",
        help="The duration of one frame of --scores, in seconds. It is required with --scores.",
    ),
]
RescoringLm = Annotated[
    Path | None,
    Option(metavar="FILE", help="An ARPA language model to rescore the lattices with."),
]
LmScale = Annotated[
    float | None,
    Option(
        metavar="X",
        help="The weight of the graph's scores relative to the acoustic scores. The default is "
        "the model's tuned value, or 1 with --scores.",
    ),
]
WordPenalty = Annotated[
    float | None,
    Option(
        metavar="X",
        help="The cost of each word, in nats. The default is the model's tuned value, or 0 with "
        "--scores.",
    ),
]
SearchBeam = Annotated[
    float | None,
    Option(
        metavar="X",
        help="The beam that prunes the active states of each frame, in nats. The default is the "
        "model's value, or 20 with --scores.",
    ),
]
OutputBeam = Annotated[
    float | None,
    Option(
        metavar="X",
        help="The beam that prunes the lattices, in nats. The default is the model's value, or 8 "
        "with --scores.",
    ),
]
MaxActive = Annotated[
    int | None,
    Option(
        metavar="N",
        help="The maximum number of active states per frame. The default is the model's value, or "
        "10000 with --scores.",
    ),
]
Method = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="How a hypothesis is selected from each lattice: best-path, or consensus, which "
        "minimizes the expected word errors. The default is the model's method, or best-path with "
        "--scores.",
    ),
]
Adaptation = Annotated[
    str | None,
    Option(
        metavar="MODE",
        help="Whether to adapt the model to each speaker with at least two minutes of audio: on or "
        "off. The default is the choice of the model's run.",
    ),
]
LatticeFormat = Annotated[
    str, Option(metavar="NAME", help="The format of the lattice file: native, kaldi or slf.")
]
