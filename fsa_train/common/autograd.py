"""Decorators that make functions with custom kernels safe under autograd and `torch.compile`."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor


def refuse_second_derivative[F: Callable[..., Any]](backward: F) -> F:
    """Decorate a `backward` method so that differentiating its gradients raises an error.

    torch's `once_differentiable` raises only if a grad_output requires a gradient, and otherwise
    treats the gradients as constants. The autograd function must save an output, or all of its
    inputs, because the saved tensors connect the gradients to the autograd graph.
    """

    @functools.wraps(backward)
    def compute_gradients(ctx: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        with torch.no_grad():
            gradients = backward(ctx, *grad_outputs)
        if not torch.is_grad_enabled():
            return gradients
        dependencies = *ctx.saved_tensors, *grad_outputs
        return tuple(
            None if gradient is None else _Undifferentiable.apply(gradient, *dependencies)
            for gradient in gradients
        )

    return compute_gradients  # type: ignore[return-value]


class _Undifferentiable(torch.autograd.Function):
    """Copies a gradient, and raises an error if backpropagation reaches the copy."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *dependencies: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> NoReturn:
        raise RuntimeError("fsa-train's kernels have no second derivative")


def exclude_from_compilation[F: Callable[..., Any]](function: F) -> F:
    """Make `torch.compile` run `function` eagerly, since it cannot trace numpy and numba code.

    `torch.compiler.disable` does the same, but would import the compiler, which takes seconds.
    """
    eager_function_cache: list[Callable[..., Any]] = []  # Filled on the first call that needs it.

    @functools.wraps(function)
    def call_eagerly(*arguments: Any, **options: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **options)
        if not eager_function_cache:
            eager_function_cache.append(torch.compiler.disable(function))
        return eager_function_cache[0](*arguments, **options)

    return call_eagerly  # type: ignore[return-value]


def is_full_graph_required() -> bool:
    """Return whether the `torch.compile` that is tracing this call has `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().one_graph


# `torch.compiler.assume_constant_result` sets this attribute, but would import the compiler.
is_full_graph_required._dynamo_marked_constant = True  # type: ignore[attr-defined]


def exclude_methods_from_compilation[T: type](cls: T) -> T:
    """Apply `exclude_from_compilation` to each public method that `cls` defines."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(cls, name, exclude_from_compilation(member))
    return cls
