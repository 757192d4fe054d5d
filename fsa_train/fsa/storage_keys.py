"""The names under which an `Fsa` is stored.

An `Fsa` is serialized as its *parts*: a dictionary of tensors and a JSON header. Graph files,
lattice files and the conversion to k2 all use that form. These strings are part of the file
format, and must not change when a field of `Fsa` is renamed.

Like `k2_conversion`, this module must be loadable on Python 3.11 without the rest of the package.
"""

FILE_KIND = "graph"

# Keys of the tensors, for a stack of G FSAs with A arcs in total.
SRC_KEY = "src"  # (A,)
DST_KEY = "dst"  # (A,)
LABELS_KEY = "labels"  # (A,)
SCORES_KEY = "scores"  # (A,)
ARC_OFFSETS_KEY = "arc_offsets"  # (G + 1,)
NUM_STATES_KEY = "num_states"  # (G,)

# An attribute's name follows these prefixes. Only a ragged attribute has offsets, (A + 1,).
ATTRIBUTE_VALUES_PREFIX = "values/"
ATTRIBUTE_OFFSETS_PREFIX = "offsets/"

# Keys of the header. The symbol tables are optional, and list their symbols in order of id.
STACKED_KEY = "stacked"
LABEL_SYMBOLS_KEY = "label_symbols"
WORD_SYMBOLS_KEY = "word_symbols"
