"""One line of progress in a terminal or a notebook, shown once a call has run for `DISPLAY_DELAY_SECONDS`.

The environment variable BAYESDA_PROGRESS=0 turns it off.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

DISPLAY_DELAY_SECONDS = 3.0
REFRESH_SECONDS = 0.25


@dataclass
class _Task:
    title: str
    completed: float = 0.0

    def advance(self, fraction: float) -> None:
        self.completed += fraction


# The main thread's stack of tasks, outermost first.
_tasks: list[_Task] = []


def _is_display_enabled() -> bool:
    """Return whether progress is switched on and stderr can redraw a line."""
    if os.environ.get("BAYESDA_PROGRESS") == "0":
        return False
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return is_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())


def _display_progress(root_task: _Task, stop_event: threading.Event) -> None:
    """Display the outermost task that has reported progress. Until one has, only the elapsed time changes."""
    if stop_event.wait(DISPLAY_DELAY_SECONDS):
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    # rich's notebook display needs ipywidgets, but a notebook redraws a line as a terminal does.
    console = Console(stderr=True, force_jupyter=False, force_terminal=True)
    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as bar:
        task_id = bar.add_task(root_task.title, total=None)
        while not stop_event.is_set():
            task = next((task for task in list(_tasks) if task.completed), root_task)
            bar.tasks[0].total = 1 if task.completed else None
            bar.update(task_id, description=task.title, completed=min(task.completed, 0.99), refresh=True)
            stop_event.wait(REFRESH_SECONDS)
        if root_task.completed:
            bar.update(task_id, description=root_task.title, total=1, completed=root_task.completed)


@contextmanager
def progress_bar(title: str, *, visible: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances the bar by a fraction of the total. This also works as a decorator."""
    task = _Task(title)
    if not visible or threading.current_thread() is not threading.main_thread():
        yield task.advance
        return
    stop_event = threading.Event()
    display_thread = None
    if not _tasks and _is_display_enabled():
        display_thread = threading.Thread(target=_display_progress, args=(task, stop_event), daemon=True)
    try:
        _tasks.append(task)
        if display_thread is not None:
            display_thread.start()
        yield task.advance
        task.completed = 1.0
    except SystemError as error:  # numba wraps an interrupt that arrives while a kernel returns
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise
    finally:
        _tasks.pop()
        stop_event.set()
        if display_thread is not None and display_thread.is_alive():
            display_thread.join()


def collect_with_progress[T](title: str, results: Iterable[T], count: int) -> list[T]:
    """Collect `count` lazy `results` into a list, with a progress bar."""
    collected = []
    with progress_bar(title, visible=count > 1) as advance:
        for result in results:
            collected.append(result)
            advance(1 / count)
    return collected
