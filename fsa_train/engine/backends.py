"""The interface of the back ends, and the choice among them.

A back end is a module that implements `Backend`: `cpu.backend`, `gpu.backend` or `k2`. An engine
is the user's choice of back end:

    native   the CPU or the GPU back end, according to the device of the scores
    triton   the GPU back end on any device, which needs Triton's interpreter on a CPU
    k2       the k2 back end
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from fsa_train.common.errors import InputError, make_unknown_name_error
from fsa_train.engine.inputs import Dag, IntersectionInputs, PreparedGraphs
from fsa_train.engine.search_types import BeamOptions


class Backend(Protocol):
    """The functions of a back end's module.

    An utterance with no path gets a total score of -inf and zero gradients. K is
    `inputs.component_count`: 2 if the inputs have costs, and otherwise 1.
    """

    def compute_forward_backward(
        self, inputs: IntersectionInputs, with_posteriors: bool, /
    ) -> tuple[Tensor, Tensor | None]:
        """Compute each utterance's total score and, if `inputs` has costs, its expected cost.

        Args:
            inputs: the graphs and the scores (B, T, C).
            with_posteriors: whether to compute the gradients too.

        Returns:
            The totals (K, B) in float64, and their gradients (K, B, T, C) with respect to the
            scores, or None. Component 0 holds the total scores and the frame posteriors, and
            component 1 holds the expected costs and their gradients.
        """

    def compute_arc_gradients(self, inputs: IntersectionInputs, grad_output: Tensor, /) -> Tensor:
        """Backpropagate from the last component of the totals to the arcs' scores.

        Args:
            inputs: the graphs, with A arcs in total, and the scores (B, T, C).
            grad_output: (B,) float64 gradient with respect to that component.

        Returns:
            (A,) the gradient with respect to the arcs' scores.
        """

    def find_best_path_arcs(self, inputs: IntersectionInputs, /) -> Tensor:
        """Return (B, T + 1) the arcs of each best path, including its final arc, padded with -1."""

    def run_beam_search(
        self, inputs: IntersectionInputs, beams: BeamOptions, /
    ) -> tuple[Tensor, ...]:
        """Search each utterance, as `search_types` specifies.

        Args:
            inputs: the graphs and the scores (B, T, C).
            beams: the beams, and the limits on the number of active states.

        Returns:
            The fields of a `SearchResult` with B lattices, none of them empty. The type is a plain
            tuple because the k2 back end cannot import that class.
        """

    def compute_state_scores(
        self, dag: Dag, scores: Tensor, reverse: bool, tropical: bool, /
    ) -> Tensor:
        """Compute the forward or backward score of each state of acyclic graphs.

        Args:
            dag: the graphs, with S states and A arcs in total.
            scores: (A,) float64 arc scores.
            reverse: whether to compute backward scores.
            tropical: whether to use the tropical semiring instead of the log semiring.

        Returns:
            (S,) float64 scores.
        """

    def backpropagate_state_scores(
        self, dag: Dag, scores: Tensor, reverse: bool, state_scores: Tensor, grad_output: Tensor, /
    ) -> Tensor:
        """Backpropagate through `compute_state_scores` in the log semiring.

        Args:
            dag, scores, reverse: the arguments of that call.
            state_scores: (S,) its result.
            grad_output: (S,) the gradient with respect to `state_scores`.

        Returns:
            (A,) the gradient with respect to `scores`.
        """


ENGINES = ("native", "k2", "triton")
_NATIVE_DEVICE_TYPES = ("cpu", "cuda")
_engine_name = ContextVar("engine", default="native")


@contextmanager
def use_engine(name: str) -> Iterator[None]:
    """Run the intersections inside the block, and later their backward passes, on one engine.

    Args:
        name: "native" for this package's kernels on the device of the scores, "k2" for k2's, or
            "triton" for the GPU kernels even on a CPU, where they need `TRITON_INTERPRET=1`.

    Raises:
        InputError: if `name` is unknown, or the engine's library cannot be imported.
    """
    if name not in ENGINES:
        raise make_unknown_name_error("engine", name, ENGINES)
    if name != "native":
        _import_backend(name)  # A missing library is reported here, before any work starts.
    token = _engine_name.set(name)
    try:
        yield
    finally:
        _engine_name.reset(token)


def get_engine_name() -> str:
    """Return the name given to the innermost enclosing `use_engine`, or "native"."""
    return _engine_name.get()


def get_backend(device: torch.device) -> Backend:
    """Return the current engine's back end for scores on `device`.

    Raises:
        InputError: if the native engine has no back end for `device`, or it cannot be imported.
    """
    engine_name = _engine_name.get()
    if engine_name != "native":
        return _import_backend(engine_name)
    if device.type not in _NATIVE_DEVICE_TYPES:
        raise InputError(f"the scores are on {device}, but the native engine runs on cpu and cuda")
    return _import_backend(device.type)


def build_gpu_host_tables(graphs: PreparedGraphs) -> None:
    """Build the host tables that the GPU back end needs for numerators, without using a GPU.

    Raises:
        InputError: if the GPU back end cannot be imported.
    """
    _import_backend("cuda").build_host_tables(graphs)  # type: ignore[attr-defined]


@functools.cache
def _import_backend(name: str) -> Backend:
    """Import the back end for an engine or a device type: "cpu", "cuda", "triton" or "k2".

    The imports are deferred because Triton and k2 are optional. They are import statements, not
    `importlib` calls, so that mypy checks each module against `Backend`.
    """
    try:
        if name == "cpu":
            from fsa_train.engine.cpu import backend as cpu_backend

            return cpu_backend
        if name == "k2":
            from fsa_train.engine import k2 as k2_backend

            return k2_backend
        from fsa_train.engine.gpu import backend as gpu_backend

        return gpu_backend
    except ImportError as error:
        raise InputError(f"the {name} engine cannot be loaded: {error}") from error
