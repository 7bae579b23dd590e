import io

import pytest

from pytest_fusionscope.report import progress_bar


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_only(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress_bar, "_PROGRESS_AFTER_S", 0)
    with progress_bar.reading_progress(stream) as progress:
        progress("big.csv", 1, 2)
    assert "reading big.csv" in stream.getvalue() if is_terminal else stream.getvalue() == ""
