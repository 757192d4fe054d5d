"""Sequence training for speech recognition, as differentiable intersections of automata.

Names load on first use, so that the command line starts without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fsa_train.base.errors import InputError
    from fsa_train.engine.backends import use_engine
    from fsa_train.engine.dense import expected_cost, frame_posteriors, total_score
    from fsa_train.fsa.algebra import compose, concat, invert, linear, union
    from fsa_train.fsa.fsa import Fsa
    from fsa_train.fsa.ragged import Ragged
    from fsa_train.fsa.symbols import SymbolTable
    from fsa_train.graphs.lang import Lang
    from fsa_train.graphs.language_model import LanguageModel
    from fsa_train.graphs.text_lm import make_lm
    from fsa_train.lattice.confusion import ConfusionNetwork
    from fsa_train.lattice.hypothesis import Hypothesis, edit_distance
    from fsa_train.lattice.lattice import Lattice
    from fsa_train.lattice.search import best_path, intersect
    from fsa_train.objectives.batch import Batch
    from fsa_train.objectives.checking import check_objective
    from fsa_train.objectives.loss import SequenceLoss
    from fsa_train.recipe.recognizer import Recognizer
    from fsa_train.scorers.gmm import Gmm
    from fsa_train.scorers.hatmm import Hatmm
    from fsa_train.scorers.interface import Context, Encoder, Scorer, ScorerOutput
    from fsa_train.scorers.lhi import Lhi
    from fsa_train.scorers.lstm import Lstm
    from fsa_train.scorers.mixture import Mixture
    from fsa_train.scorers.radmm import Radmm
    from fsa_train.scorers.rppu import Rppu
    from fsa_train.scorers.rrn import Rrn
    from fsa_train.scorers.rtn import Rtn
    from fsa_train.scorers.sru import Sru
    from fsa_train.scorers.sru_layer import SruLayer
    from fsa_train.scorers.tdnn import Tdnn
    from fsa_train.scorers.vsru import Vsru

_MODULES = {
    "Batch": "objectives.batch",
    "ConfusionNetwork": "lattice.confusion",
    "Context": "scorers.interface",
    "Encoder": "scorers.interface",
    "Fsa": "fsa.fsa",
    "Gmm": "scorers.gmm",
    "Hatmm": "scorers.hatmm",
    "Hypothesis": "lattice.hypothesis",
    "InputError": "base.errors",
    "Lang": "graphs.lang",
    "LanguageModel": "graphs.language_model",
    "Lattice": "lattice.lattice",
    "Lhi": "scorers.lhi",
    "Lstm": "scorers.lstm",
    "Mixture": "scorers.mixture",
    "Radmm": "scorers.radmm",
    "Ragged": "fsa.ragged",
    "Recognizer": "recipe.recognizer",
    "Rppu": "scorers.rppu",
    "Rrn": "scorers.rrn",
    "Rtn": "scorers.rtn",
    "Scorer": "scorers.interface",
    "ScorerOutput": "scorers.interface",
    "SequenceLoss": "objectives.loss",
    "Sru": "scorers.sru",
    "SruLayer": "scorers.sru_layer",
    "SymbolTable": "fsa.symbols",
    "Tdnn": "scorers.tdnn",
    "Vsru": "scorers.vsru",
    "best_path": "lattice.search",
    "check_objective": "objectives.checking",
    "compose": "fsa.algebra",
    "concat": "fsa.algebra",
    "edit_distance": "lattice.hypothesis",
    "expected_cost": "engine.dense",
    "frame_posteriors": "engine.dense",
    "intersect": "lattice.search",
    "invert": "fsa.algebra",
    "linear": "fsa.algebra",
    "make_lm": "graphs.text_lm",
    "total_score": "engine.dense",
    "union": "fsa.algebra",
    "use_engine": "engine.backends",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
