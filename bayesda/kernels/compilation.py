"""Decorators that compile kernels with numba and cache them on disk."""

from collections.abc import Callable
from contextlib import ExitStack
from hashlib import sha256
from pathlib import Path
from typing import Any

from numba import njit
from numba.core import event

from bayesda.utils import constants
from bayesda.utils.progress import progress_bar

# Reassociation lets loops vectorize. NaN and infinity keep their IEEE semantics, because they signal divergences.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "arcp"}}
_SOURCE_PATHS = [*sorted(Path(__file__).parent.glob("*.py")), Path(constants.__file__)]
_SOURCES = b"".join(path.read_bytes() for path in _SOURCE_PATHS)
_SOURCE_DIGEST = sha256(_SOURCES).hexdigest()[:8]


class _CompilationListener(event.Listener):
    """Show a progress bar while a kernel compiles, which can add seconds even to a prediction for one row."""

    def __init__(self) -> None:
        self._progress_bars: dict[int, ExitStack] = {}

    def on_start(self, start_event: event.Event) -> None:
        if start_event.data["dispatcher"].py_func.__qualname__.endswith(_SOURCE_DIGEST):
            self._progress_bars[id(start_event.data)] = stack = ExitStack()
            stack.enter_context(progress_bar("Compiling, once only"))

    def on_end(self, end_event: event.Event) -> None:
        self._progress_bars.pop(id(end_event.data), ExitStack()).close()


event.register("numba:compile", _CompilationListener())


def compile_kernel(function: Callable[..., Any], use_reference_counting: bool = True) -> Any:
    """Compile `function` at its first call, and cache it on disk if numba has a writable cache directory.

    Numba invalidates a cached kernel only when the file that defines it changes, so it would miss an edit to a callee
    in another file. The cache key includes the function's name, so the name gets a digest of this whole directory.
    """
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    try:
        return njit(cache=True, **_OPTIONS, _nrt=use_reference_counting)(function)
    except RuntimeError:  # a read-only installation with no writable home directory
        return njit(**_OPTIONS, _nrt=use_reference_counting)(function)


def compile_in_place_kernel(function: Callable[..., Any]) -> Any:
    """Compile and cache a `function` that allocates no arrays, without reference counting.

    Counting the references to every array and view would take most of the time of a small Gibbs sweep.
    """
    return compile_kernel(function, use_reference_counting=False)
