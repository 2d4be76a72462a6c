"""torch."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from batchkit._core._errors import BackendError, log

from . import _host
from ._checks import not_dense
from ._scan import Operations, scan

if not hasattr(getattr(torch, "compiler", None), "is_exporting"):
    raise BackendError(
        f"bk.ops needs torch 2.7 or later, not {torch.__version__}.\n"
        "To upgrade it: pip install -U torch"
    )

_HAS_TRITON = importlib.util.find_spec("triton") is not None

OPERATIONS = Operations(
    where=torch.where,
    flip=lambda a: a.flip(0),
    concat=torch.cat,
    interleave=lambda a, b: torch.stack([a, b], 1).flatten(0, 1),
    steps_left=lambda n, f: (n - torch.arange(f.shape[0], device=f.device)[:, None])[..., None],
)


def is_traced(tensor: Any) -> bool:
    return bool(torch.compiler.is_compiling() or torch.jit.is_tracing() or _under_torch_func())


def forget_mult(f: Any, x: Any, h0: Any, lengths: Any, reverse: bool) -> Any:
    devices = [a.device for a in (f, x, h0) if isinstance(a, torch.Tensor)] or [lengths.device]
    if any(device != devices[0] for device in devices):
        found = ", ".join(map(str, devices))
        raise ValueError(f"forget_mult's tensors are on {found}.\nMove them to one device.")
    f, x, h0, lengths = (_on(devices[0], a) for a in (f, x, h0, lengths))
    for tensor in (f, x, h0):
        if tensor is not None and tensor.layout != torch.strided:
            raise not_dense(tensor.layout)
    dtype, wide = x.dtype, torch.promote_types(x.dtype, torch.float32)
    f, x, h0 = f.to(wide), x.to(wide), (x.new_zeros(x.shape[1:]) if h0 is None else h0).to(wide)
    if _suits_the_kernel(f, x, h0):
        return torch.ops.batchkit.forget_mult(f, x, h0, lengths, reverse).to(dtype)
    return scan(OPERATIONS, f, x, h0, lengths, reverse).to(dtype)


def pullback(fn: Callable[[list[Any]], list[Any]], inputs: list[Any]) -> Any:
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
        # fn may begin with an operation in place, which a leaf would refuse.
        outputs = fn([leaf.clone() for leaf in leaves])

    def pull(gradients: list[Any]) -> list[Any] | None:
        pairs = [(y, dy) for y, dy in zip(outputs, gradients) if dy is not None and y.requires_grad]
        if not pairs:
            return None
        for leaf in leaves:
            leaf.grad = None
        with torch.inference_mode(False):
            torch.autograd.backward(*zip(*pairs), retain_graph=not _has_compiled_part(outputs))
        return [g if g is None else g.to_dense() for g in (leaf.grad for leaf in leaves)]

    return [output.detach() for output in outputs], pull


def _has_compiled_part(outputs: list[Any]) -> bool:
    """torch.compile's backward pass overwrites what was saved, and refuses ``retain_graph``."""
    nodes, seen = [output.grad_fn for output in outputs], {None}
    while nodes and "torch._dynamo" in sys.modules:
        if (node := nodes.pop()) not in seen:
            if node.name() == "CompiledFunctionBackward":
                return True
            seen.add(node)
            nodes.extend(earlier for earlier, _ in node.next_functions)
    return False


def _on(device: Any, value: Any) -> Any:
    if value is None or isinstance(value, torch.Tensor):
        return value if value is None else value.to(device)
    # Not by TorchBatcher, which torch.compile would try to trace.
    if value.dtype.name == "bfloat16":
        return torch.from_numpy(value.view("int16")).view(torch.bfloat16).to(device)
    return torch.from_numpy(value).to(device)


def _under_torch_func() -> bool:
    # The test that torch's own autograd.Function makes; there is no public one.
    return bool(torch._C._are_functorch_transforms_active())


def _suits_the_kernel(*tensors: Any) -> bool:
    """Not where the operator has no rules, nor in a saved program, which must run without it."""
    return (
        not (_under_torch_func() or torch.jit.is_tracing() or torch.compiler.is_exporting())
        and all(forward_ad.unpack_dual(tensor).tangent is None for tensor in tensors)
        and all(map(_has_kernel, tensors))
    )


def _has_kernel(tensor: Any) -> bool:
    device = tensor.device
    if device.type != "cuda" or not _HAS_TRITON:
        return bool(device.type == "cpu")
    # The operator has no rule for a DTensor, and Triton would write to a FakeTensor's address, 0.
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    # torch.compile cannot trace the trial, and needs Triton itself.
    return torch.compiler.is_compiling() or _triton_works(device)


@functools.cache
def _triton_works(device: Any) -> bool:
    """Triton comes with torch, but needs a C compiler and a recent GPU. So it is tried once."""
    half = torch.full((2, 1, 1), 0.5, dtype=torch.float32, device=device)
    try:
        (h,) = _on_cuda("forward", half, half, half[0] * 0, None, False)
        df, _, _ = _on_cuda("backward", half, half, half[0] * 0, None, h, half, False)
    except Exception as error:
        log.warning("forget_mult takes a slower way, since Triton cannot run here: %s", error)
        return False
    return bool(torch.cat([h, df]).flatten().tolist() == [0.25, 0.375, 0.375, 0.125])


def _on_cuda(name: str, *arguments: Any) -> Any:
    from . import _triton

    return getattr(_triton, name)(*arguments)


def _on_host(run: Callable[..., Any], *arguments: Any) -> list[Any]:
    *tensors, reverse = arguments
    arrays = [a if a is None else a.numpy(force=True) for a in tensors]
    return list(map(torch.from_numpy, run(arrays, reverse, most_threads=torch.get_num_threads())))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    *tensors, ctx.reverse = inputs
    ctx.save_for_backward(*tensors, output)


def _gradients(ctx: Any, dh: Any) -> tuple[Any, ...]:
    f, x, h0, lengths, h = ctx.saved_tensors
    if torch.is_grad_enabled():  # create_graph: they need gradients of their own.
        own = functools.partial(scan, OPERATIONS, lengths=lengths, reverse=ctx.reverse)
        return *torch.func.vjp(own, f, x, h0)[1](dh), None, None
    backward = torch.ops.batchkit.forget_mult_backward
    return *backward(f, x, h0, lengths, h, dh, ctx.reverse), None, None


# As operators, these are single nodes to torch.compile, whatever the number of steps.
# torch.library.custom_op would say it more briefly, but takes seconds to import the compiler.
_FORWARD, _BACKWARD = "batchkit::forget_mult", "batchkit::forget_mult_backward"
_INPUTS = "Tensor f, Tensor x, Tensor h0, Tensor? lengths"
torch.library.define(_FORWARD, f"({_INPUTS}, bool reverse) -> Tensor")
torch.library.define(
    _BACKWARD, f"({_INPUTS}, Tensor h, Tensor dh, bool reverse) -> (Tensor, Tensor, Tensor)"
)
torch.library.impl(_FORWARD, "cpu", lambda *args: _on_host(_host.forward, *args)[0])
torch.library.impl(_BACKWARD, "cpu", lambda *args: tuple(_on_host(_host.backward, *args)))
torch.library.impl(_FORWARD, "cuda", lambda *args: _on_cuda("forward", *args)[0])
torch.library.impl(_BACKWARD, "cuda", lambda *args: tuple(_on_cuda("backward", *args)))
torch.library.register_fake(_FORWARD, lambda f, *_: f.new_empty(f.shape))
torch.library.register_fake(_BACKWARD, lambda *args: tuple(a.new_empty(a.shape) for a in args[:3]))
torch.library.register_autograd(_FORWARD, _gradients, setup_context=_save)
