"""The built-in objectives by name, and the lookup of objectives and their options."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from fsa_train.common import plugins
from fsa_train.common.errors import InputError, make_unknown_name_error
from fsa_train.objectives.batch import LatticeOptions
from fsa_train.objectives.boosted_mmi import boosted_mmi
from fsa_train.objectives.ce import CrossEntropy
from fsa_train.objectives.frame_risk import lattice_smbr, mpfe, smbr
from fsa_train.objectives.lattice_mmi import lattice_mmi
from fsa_train.objectives.mce import mce
from fsa_train.objectives.ml import ml
from fsa_train.objectives.mmi import mmi
from fsa_train.objectives.mpe import mpe, mwe
from fsa_train.objectives.orce import orce, orce_zero_one

type Objective = str | Callable[..., Any]  # a name, a function, or an nn.Module or its class

OBJECTIVES = {
    "ml": ml,
    "mmi": mmi,
    "ce": CrossEntropy,
    "boosted-mmi": boosted_mmi,
    "smbr": smbr,
    "mpfe": mpfe,
    "lattice-mmi": lattice_mmi,
    "lattice-smbr": lattice_smbr,
    "mpe": mpe,
    "mwe": mwe,
    "orce": orce,
    "orce-zero-one": orce_zero_one,
    "mce": mce,
}
# The names of the objectives that use lattices.
LATTICE_OBJECTIVES = frozenset(
    ["lattice-mmi", "lattice-smbr", "mpe", "mwe", "orce", "orce-zero-one", "mce"]
)
# The other objectives need a meaningful alignment or lattice, and therefore a pretrained model.
_FLAT_START_OBJECTIVES = (ml, mmi)
_OPTION_ERROR_PREFIX = "objective option "


class Term(NamedTuple):
    """One term of a weighted sum of objectives: `weight * function(batch, **options)`."""

    function: Callable[..., Tensor]
    options: dict[str, Any]
    weight: float


def find_objectives(
    objective: Objective | Mapping[Any, float], options: Mapping[str, Any]
) -> list[Term]:
    """Resolve objectives, and distribute options among them.

    Args:
        objective: One objective, or a dict from objectives to their weights.
        options: Each is validated and given to every objective that has a keyword argument with
            its name. A class is instantiated with its options.

    Returns:
        A term for each objective.

    Raises:
        InputError: An objective or an option is unknown or invalid.
    """
    weights = objective if isinstance(objective, Mapping) else {objective: 1.0}
    if not weights:
        raise InputError("objective must have at least one term, but it is an empty dict")
    plugins.validate_options(LatticeOptions, options, _OPTION_ERROR_PREFIX)
    known_options = set(LatticeOptions._fields)
    terms = []
    for key, weight in weights.items():
        plugin = plugins.find_plugin("objective", key, OBJECTIVES) if isinstance(key, str) else key
        target = plugin.forward if isinstance(plugin, nn.Module) else plugin
        _validate_signature(target, key)
        known_options.update(plugins.get_options(target))
        term_options = plugins.validate_options(target, options, _OPTION_ERROR_PREFIX)
        if isinstance(plugin, type):
            terms.append(Term(plugin(**term_options), {}, weight))
        else:
            terms.append(Term(plugin, term_options, weight))
    for name in options.keys() - known_options:
        raise make_unknown_name_error("objective option", name, known_options)
    if "acoustic_scale" in options and not options["acoustic_scale"] > 0:
        raise InputError(f"acoustic_scale must be positive, not {options['acoustic_scale']}")
    return terms


def _validate_signature(target: Any, objective: Objective) -> None:
    """Check that `target` is a class that requires no argument, or a function of one batch."""
    arguments = () if isinstance(target, type) else (None,)
    try:
        inspect.signature(target).bind(*arguments)
    except (TypeError, ValueError):
        raise InputError(
            f"the objective {objective} must be a function or an nn.Module that takes a batch, "
            "with a default for every other argument"
        ) from None


def get_main_objective(terms: list[Term]) -> Callable[..., Tensor]:
    """Return the function of the term with the largest weight, or of the first such term."""
    return max(terms, key=lambda term: term.weight).function


def requires_pretrained_model(terms: list[Term]) -> bool:
    """Return whether the main objective of `terms` cannot train from random parameters.

    An objective can declare this in its attribute `needs_start`. Without that attribute, only `ml`
    and `mmi` are assumed to train from random parameters.
    """
    objective = get_main_objective(terms)
    return getattr(objective, "needs_start", objective not in _FLAT_START_OBJECTIVES)
