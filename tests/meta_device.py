"""A simulated GPU on torch's `meta` device, which counts what would make the host wait for it.

Meta tensors have shapes but no values. As on a GPU, they cannot be combined with CPU tensors.
"""

import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fsa_train as ft

META = torch.device("meta")
aten = torch.ops.aten

_INDEXING_OPERATORS = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
_VALUE_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class DeviceTraffic:
    """What the host has asked of the simulated GPU.

    Attributes:
        host_reads: The source line of each operation whose result depends on the GPU's values.
        blocking_copies: The source line of each copy to the GPU that waits for its queue.
        launches: The number of launches of each Triton kernel, by name.
        operator_count: The number of torch operators on the GPU, not counting views.
    """

    host_reads: list[str] = field(default_factory=list)
    blocking_copies: list[str] = field(default_factory=list)
    launches: Counter[str] = field(default_factory=Counter)
    operator_count: int = 0

    def clear(self):
        self.__init__()


def _describe_caller(operator):
    frames = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
    frame = next(frame for frame in reversed(frames) if "/torch/" not in frame.filename)
    return f"{frame.filename}:{frame.lineno}: {operator}"


def _is_host_read(operator, arguments, options):
    if operator.overloadpacket in _INDEXING_OPERATORS:
        masks = [item for item in arguments[1] if item is not None and item.dtype == torch.bool]
        return any(mask.is_meta for mask in masks)
    if operator.overloadpacket is aten._to_copy:
        return options.get("device", META) != META
    if operator.overloadpacket is aten.copy_:
        return arguments[0].is_cpu
    if operator.overloadpacket is aten.repeat_interleave:
        return options.get("output_size") is None
    return not _VALUE_DEPENDENT_TAGS.isdisjoint(operator.tags)


class _OperatorCounter(TorchDispatchMode):
    """Counts operators and transfers. A host read gets its result from tensors of zeros."""

    def __init__(self, traffic):
        super().__init__()
        self.traffic = traffic

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        tensors = [item for item in tree_leaves((arguments, options)) if isinstance(item, Tensor)]
        has_device_input = any(tensor.is_meta for tensor in tensors)
        if not has_device_input and options.get("device") != META:
            return operator(*arguments, **options)
        self.traffic.operator_count += not operator.is_view
        packet = operator.overloadpacket
        if has_device_input and _is_host_read(operator, arguments, options):
            self.traffic.host_reads.append(_describe_caller(operator))
            return self._run_on_zeros(operator, arguments, options)
        if packet in (aten._to_copy, aten.copy_):
            is_non_blocking = options.get("non_blocking") or arguments[2:] == (True,)
            if tensors[-1].is_cpu and tensors[-1].ndim and not is_non_blocking:
                self.traffic.blocking_copies.append(_describe_caller(operator))
        elif has_device_input and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            assert packet in _INDEXING_OPERATORS, f"{operator} has arguments on two devices"
            self.traffic.blocking_copies.append(_describe_caller(operator))
        return operator(*arguments, **options)

    @staticmethod
    def _run_on_zeros(operator, arguments, options):
        def make_zeros(tensor):
            return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor

        result = operator(*tree_map_only(Tensor, make_zeros, arguments), **options)
        if operator.overloadpacket in (aten._to_copy, aten.copy_):
            return result
        return tree_map_only(Tensor, lambda tensor: tensor.to(META), result)


class _ListCopyCounter(TorchFunctionMode):
    """Counts the copies of Python lists to the GPU, which dispatch no operator on `meta`."""

    def __init__(self, traffic):
        super().__init__()
        self.traffic = traffic

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if function in (torch.tensor, torch.as_tensor):
            is_copy = result.is_meta and not isinstance(arguments[0], Tensor)
        elif function in (Tensor.__getitem__, Tensor.__setitem__):
            indices = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            is_copy = arguments[0].is_meta and any(isinstance(item, list) for item in indices)
        else:
            is_copy = function is Tensor.new_tensor and result.is_meta
        if is_copy:
            self.traffic.blocking_copies.append(_describe_caller(function.__name__))
        return result


@contextmanager
def simulate_gpu():
    """Run the GPU back end and the scorers' GPU kernels on `META`, and yield a `DeviceTraffic`."""
    from fsa_train.scorers.kernels import gpu as scorer_kernels

    traffic = DeviceTraffic()
    autocast = torch.autocast

    def count_launch(kernel, grid, *arguments, **options):
        tensors = [item for item in tree_leaves(arguments) if isinstance(item, Tensor)]
        assert all(tensor.is_meta for tensor in tensors), f"{kernel.__name__} got a CPU tensor"
        traffic.launches[kernel.__name__] += 1

    replacements = {
        "fsa_train.jit.triton_launch.start_kernel": count_launch,
        "fsa_train.scorers.sru_layer.get_kernels": lambda device: scorer_kernels,
        "fsa_train.scorers.hatmm.get_kernels": lambda device: scorer_kernels,
        # torch has no autocast for `meta`, and does not list it as having fused optimizers.
        "torch.autocast": lambda device_type, *arguments, **options: autocast("cpu", enabled=False),
        "torch.is_autocast_enabled": lambda device_type="cuda": False,
        "torch.optim.adam._device_dtype_check_for_fused": lambda parameter: None,
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement))
        stack.enter_context(ft.use_engine("triton"))
        stack.enter_context(_ListCopyCounter(traffic))
        stack.enter_context(_OperatorCounter(traffic))
        yield traffic
