"""All use of `torch.cuda`: capturing graphs, the device's generator, and the precision of its products."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from tianshou_like.core.errors import UsageError

T = TypeVar("T")
PRECISIONS = ("float32", "tf32", "bfloat16")


class Cuda:
    """What one graph needs of its GPU. Tests put a double in this class's place."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def pinned(self, size: int) -> Tensor:
        """Bytes on the host that are copied without a wait. Torch reuses them only once that copy is done."""
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def wait(self) -> None:
        """Return once all that was launched is done."""
        torch.cuda.current_stream(self._device).synchronize()

    def capture(self, body: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A function that replays `body`, and the tensors that each replay fills.

        It runs `body` twice beforehand. cuBLAS and cuDNN allocate at their first use, and the second run
        raises if it waits for the device, since a capture that fails can leave CUDA unusable.
        """
        usual, side = torch.cuda.current_stream(self._device), torch.cuda.Stream(self._device)
        side.wait_stream(usual)
        with ExitStack() as stack:
            stack.callback(usual.wait_stream, side)
            stack.enter_context(torch.cuda.device(self._device))
            stack.enter_context(torch.cuda.stream(side))
            body()
            with _refusing_waits():
                body()
            if gc.isenabled():  # destroying an old graph during a capture would break that
                stack.callback(gc.enable)
                gc.disable()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):  # runs nothing
                outputs = body()
        return graph.replay, outputs


DRIVERS: dict[str, Any] = {"cuda": Cuda}
"""The kinds of device that replay graphs."""


@contextmanager
def _refusing_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


def is_remote(device: torch.device) -> bool:
    """Whether its memory is not the host's, so that reading it costs a copy and a wait."""
    return device.type != "cpu" or device.type in DRIVERS


def on_device(value: Any) -> bool:
    """Whether `value` is a tensor in such memory."""
    return isinstance(value, Tensor) and is_remote(value.device)


def check_device(device: str | torch.device) -> torch.device:
    """The device, if it can be used. "auto" is CUDA where there is one, and otherwise the CPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, dtype=torch.float32, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UsageError(f"cannot use device {device!r}: {str(error).splitlines()[0]}") from None


def default_generators(device: torch.device) -> dict[str, torch.Generator]:
    """What code on `device` draws from when it names no generator, by the kind of device."""
    own = {"cuda": torch.cuda.default_generators[device.index]} if device.type == "cuda" else {}
    return {"cpu": torch.default_generator} | own


@contextmanager
def computing_in(precision: str, device: torch.device) -> Iterator[None]:
    """Give a GPU's products in the block one of the `PRECISIONS`. Other devices take no notice."""
    with ExitStack() as stack:
        if device.type in DRIVERS:
            for switch, name, value in _tf32_switches(precision != "float32"):
                stack.callback(setattr, switch, name, getattr(switch, name))
                setattr(switch, name, value)
            if precision == "bfloat16":  # a cached copy of a weight would miss the optimiser's step
                stack.enter_context(torch.autocast(device.type, torch.bfloat16, cache_enabled=False))
        yield


def _tf32_switches(is_on: bool) -> list[tuple[Any, str, Any]]:
    """Where torch has `fp32_precision`, it raises on reading `allow_tf32` once a user has set the former."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if not hasattr(cudnn, "conv"):
        return [(switch, "allow_tf32", is_on) for switch in (matmul, cudnn)]
    switches = matmul, cudnn.conv, cudnn.rnn
    return [(switch, "fp32_precision", "tf32" if is_on else "ieee") for switch in switches]
