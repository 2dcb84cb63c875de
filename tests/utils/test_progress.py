"""Long calls show one line of progress, and short ones show nothing."""

import _thread
import io
import re
import threading
import time
from contextlib import redirect_stderr

import nbformat
import numba
import numpy as np
import pytest
from nbclient import NotebookClient

import bayesda
from bayesda.kernels.compilation import compile_kernel
from bayesda.kernels.ensemble_scores import compute_mixture_probabilities
from bayesda.utils import progress
from tests.datasets import LDA, RDA, make_unbalanced_dataset


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


def capture_terminal_lines(call):
    """Return the lines that `call` leaves on a terminal, after redrawing and without escape codes."""
    with redirect_stderr(TerminalStream()) as stream:
        call()
    lines = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", stream.getvalue()).split("\n")
    return [line.rpartition("\r")[-1] for line in lines if line.strip()]


def run_task(error=None):
    with progress.progress_bar("Long") as advance:
        advance(0.4)
        time.sleep(0.2)
        if error:
            raise error


def test_short_calls_are_silent():
    assert capture_terminal_lines(run_task) == []


def test_progress_is_not_written_to_a_log_file(monkeypatch, tmp_path):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.0)
    with (tmp_path / "log").open("w") as log_file, redirect_stderr(log_file):
        run_task()
    assert (tmp_path / "log").read_text() == ""


def test_environment_variable_turns_progress_off(monkeypatch):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.0)
    assert len(capture_terminal_lines(run_task)) == 1
    monkeypatch.setenv("BAYESDA_PROGRESS", "0")
    assert capture_terminal_lines(run_task) == []


def test_each_long_call_shows_one_line(monkeypatch):
    X, y = make_unbalanced_dataset()
    model = RDA().fit(X, y)
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.0)
    calls = {
        "Fitting": lambda: LDA().fit(X, y),
        "Summarizing": lambda: model.summary(X, y),
        "Leaving rows out": lambda: model.loo(X, y),
        "Scoring rows": lambda: model.predict(X.repeat(5000, axis=0)),
        "Selecting features": lambda: bayesda.select_features(model, X, y, max_features=1),
    }
    for title, call in calls.items():
        (line,) = capture_terminal_lines(call)
        assert line.startswith(title) and "100%" in line


def test_interrupted_call_shows_partial_progress(monkeypatch):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.0)

    def interrupt_task():
        with pytest.raises(KeyboardInterrupt):
            run_task(KeyboardInterrupt)

    (line,) = capture_terminal_lines(interrupt_task)
    assert "40%" in line
    assert not progress._tasks


def test_warning_inside_progress_bar_is_attributed_to_caller():
    with pytest.warns(bayesda.DataWarning) as caught:
        RDA().fit([[0, 7], [1, 7], [5, 7], [6, 7]], [0, 0, 1, 1])
    assert caught[0].filename == __file__


def test_notebook_displays_progress_updates():
    code = """
import time
from bayesda.utils import progress
progress.DISPLAY_DELAY_SECONDS = 0
with progress.progress_bar("Long") as advance:
    advance(0.4)
    time.sleep(1.5)
"""
    notebook = NotebookClient(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])).execute()
    text = "".join(output["text"] for output in notebook.cells[0].outputs)
    assert "40%" in text and "100%" in text and "Warning" not in text


@pytest.mark.usefixtures("ctrl_c")
def test_interrupt_during_kernel_raises_keyboard_interrupt():
    def run_kernel_repeatedly():
        for _ in range(2000):  # many seconds
            compute_mixture_probabilities(scores, np.ones(20), False)

    scores = np.zeros((20, 3, 50_000))
    compute_mixture_probabilities(scores, np.ones(20), False)
    threading.Timer(0.05, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt), progress.progress_bar("Long"):
        run_kernel_repeatedly()
    with pytest.raises(SystemError), progress.progress_bar("Long"):
        raise SystemError


def test_compiling_shows_a_line(monkeypatch, tmp_path):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.0)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert capture_terminal_lines(lambda: numba.njit(lambda x: x + 1)(1)) == []
    (line,) = capture_terminal_lines(lambda: compile_kernel(lambda x: x + 1)(1))
    assert line.startswith("Compiling")
