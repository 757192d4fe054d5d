"""Forward-backward as torch custom operators, which `torch.compile` traces with no graph break.

An operator receives a graph as its tensors, so a compiled function is not specialised to the arcs.
The tables that the engine derives from them are cached by the identity of the arcs' scores, and are
validated like those of any Fsa. Eager mode bypasses the operators, whose dispatch takes time.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fsa_train.common.autograd import is_full_graph_required, refuse_second_derivative
from fsa_train.engine import totals
from fsa_train.engine.backends import ENGINES, get_backend, get_engine_name, use_engine
from fsa_train.engine.inputs import IntersectionInputs, LazyCopy, copy_to_device
from fsa_train.fsa.fsa import ArrayLike, Fsa

# Maps the arcs' scores to the `Fsa.cache` of their graphs.
_GRAPH_CACHES = WeakTensorKeyDictionary()
# The operators run host code that depends on their inputs' values, which a CUDA graph would skip.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def is_traceable(graphs: Fsa, scores: Tensor) -> bool:
    """Return whether `torch.compile` is tracing this call, and the operators take its arguments.

    Eager mode converts a `k2.Fsa`, and raises the errors for other arguments.
    """
    return (
        torch.compiler.is_dynamo_compiling()
        and isinstance(graphs, Fsa)
        # The compiler cannot trace the creation of a lazy copy's tensors.
        and (not isinstance(graphs, LazyCopy) or graphs.has_deferred_arcs)
        and isinstance(scores, Tensor)
        and scores.is_floating_point()
        and scores.ndim == 3
        # The compiler's guards on numpy arrays, such as `graphs.arc_offsets`, fail in inference
        # mode, and a trace cannot distinguish that mode from `no_grad`. A graph break is safe.
        and (torch.is_grad_enabled() or is_full_graph_required())
    )


def trace_forward_backward(
    graphs: Fsa,
    scores: Tensor,
    lengths: ArrayLike,
    frame_costs: Tensor | None,
    arc_costs: Tensor | None,
    with_frame_gradients: bool,
) -> totals.ForwardResults:
    """Call the operator on the arguments of `expected_cost`. Only the totals are differentiable."""
    arguments = make_operator_arguments(graphs, scores, lengths, frame_costs, arc_costs)
    *results, _ = run_forward_backward(*arguments, with_frame_gradients)
    return totals.ForwardResults(*results)


def make_operator_arguments(
    graphs: Fsa,
    scores: Tensor,
    lengths: ArrayLike,
    frame_costs: Tensor | None,
    arc_costs: Tensor | None,
) -> tuple[Any, ...]:
    """Return the arguments that both operators start with."""
    graph_device = None
    if isinstance(graphs, LazyCopy):
        # Validating the cached tables against the arcs on the host takes no host read.
        graph_device = graphs.cache["graphs"].scores.device
        graphs = graphs.cache["graphs"].host
    # `torch.as_tensor` would specialise the compiled function to the values in a list.
    lengths = torch.tensor(lengths) if isinstance(lengths, Sequence) else torch.as_tensor(lengths)
    return (
        *(scores, graphs.scores, frame_costs, arc_costs, lengths),
        *(graphs.src, graphs.dst, graphs.labels),
        *(torch.from_numpy(graphs.arc_offsets), torch.from_numpy(graphs.num_states), graph_device),
    )


_COMMON_SCHEMA = (
    "Tensor scores, Tensor arc_scores, Tensor? frame_costs, Tensor? arc_costs, Tensor lengths, "
    "Tensor src, Tensor dst, Tensor labels, Tensor arc_offsets, Tensor num_states, "
    "Device? graph_device"
)


def _make_inputs(
    scores: Tensor,
    arc_scores: Tensor,
    frame_costs: Tensor | None,
    arc_costs: Tensor | None,
    lengths: Tensor,
    src: Tensor,
    dst: Tensor,
    labels: Tensor,
    arc_offsets: Tensor,
    num_states: Tensor,
    graph_device: torch.device | None,
) -> IntersectionInputs:
    """Validate the result of `make_operator_arguments`, reusing the graphs' cached tables."""
    graphs = Fsa(src, dst, labels, arc_scores, arc_offsets.numpy(), num_states.numpy())
    graphs.cache = _GRAPH_CACHES.setdefault(arc_scores, {})
    if graph_device is not None:
        graphs = copy_to_device(graphs, graph_device)
    return totals.make_inputs(graphs, scores, lengths, frame_costs, arc_costs)


@contextmanager
def _restore_autograd() -> Iterator[None]:
    """Let `torch.enable_grad` take effect inside an operator, as the k2 back end requires."""
    # Leaving inference mode restores the dispatch keys that an operator's call excludes.
    with torch.inference_mode(False), torch.no_grad():
        yield


@torch.library.custom_op(
    "fsa_train::run_forward_backward",
    mutates_args=(),
    schema=f"({_COMMON_SCHEMA}, bool with_frame_gradients) -> ({', '.join(['Tensor'] * 5)})",
    tags=_TAGS,
)
def run_forward_backward(*arguments: Any) -> tuple[Tensor, ...]:
    """Return the fields of `ForwardResults`, and the current engine's index in `ENGINES`."""
    inputs = _make_inputs(*arguments[:-1])
    with _restore_autograd():
        results = totals.run_forward(get_backend(inputs.scores.device), inputs, arguments[-1])
    engine_index = torch.tensor(ENGINES.index(get_engine_name()), device="cpu")
    # The compiler assumes the dtypes, strides and storage offsets of `_allocate_results`.
    return (
        results.totals.clone(memory_format=torch.contiguous_format),
        results.has_path,
        results.frame_gradients.to(inputs.scores.dtype).contiguous(),
        results.nonfinite_mask,
        engine_index,
    )


@run_forward_backward.register_fake
def _allocate_results(*arguments: Any) -> tuple[Tensor, ...]:
    scores, _, frame_costs, arc_costs, *_, with_frame_gradients = arguments
    dtype = torch.promote_types(scores.dtype, torch.float32)
    component_count = 1 if frame_costs is None and arc_costs is None else 2
    gradient_shape = (component_count, *scores.shape) if with_frame_gradients else (0,)
    return (
        scores.new_empty(scores.shape[:1], dtype=dtype),
        scores.new_empty(scores.shape[:1], dtype=torch.bool),
        scores.new_empty(gradient_shape, dtype=dtype),
        scores.new_empty(scores.shape[:2], dtype=torch.bool),
        torch.empty((), dtype=torch.int64, device="cpu"),
    )


@torch.library.custom_op(
    "fsa_train::compute_arc_gradients",
    mutates_args=(),
    schema=f"({_COMMON_SCHEMA}, Tensor engine, Tensor grad_output, bool with_costs) -> Tensor",
    tags=_TAGS,
)
def compute_arc_gradients(*arguments: Any) -> Tensor:
    """Return (A,) float64 `totals.compute_arc_gradients`, on the engine of the forward pass."""
    engine_index, grad_output, with_costs = arguments[-3:]
    inputs = _make_inputs(*arguments[:-3])
    with use_engine(ENGINES[int(engine_index)]), _restore_autograd():
        backend = get_backend(inputs.scores.device)
        return totals.compute_arc_gradients(backend, inputs, grad_output, with_costs).double()


@compute_arc_gradients.register_fake
def _allocate_arc_gradients(scores: Tensor, arc_scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(arc_scores.shape, dtype=torch.float64)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.graph_device, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:], *tensors)


@refuse_second_derivative
def _backpropagate(ctx: Any, grad_output: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    has_path, frame_gradients, nonfinite_mask, engine_index, *tensors = ctx.saved_tensors
    gradients = totals.run_backward(
        totals.ForwardResults(grad_output.new_empty(0), has_path, frame_gradients, nonfinite_mask),
        grad_output,
        ctx.needs_input_grad,
        torch.mul,
        lambda *options: compute_arc_gradients(*tensors, ctx.graph_device, engine_index, *options),
    )
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


run_forward_backward.register_autograd(_backpropagate, setup_context=_save_context)
