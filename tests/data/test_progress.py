"""Slow loads show progress on the main rank, and quick or cached ones show nothing."""

import time

import pytest

from padless import terminal
from padless.terminal import show_progress


@pytest.fixture
def no_delay(monkeypatch):
    monkeypatch.setattr(terminal, "PROGRESS_DELAY_SECONDS", 0.0)
    monkeypatch.setattr(terminal, "PROGRESS_LINE_SECONDS", 0.01)
    for name in ("RANK", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


def wait_for(capsys, text):
    """Return what stderr has received by the time that it contains `text`."""
    printed, deadline = "", time.monotonic() + 30
    while text not in printed:
        assert time.monotonic() < deadline, printed
        time.sleep(0.01)
        printed += capsys.readouterr().err
    return printed


def test_without_a_terminal_progress_is_plain_lines(no_delay, capsys):
    with show_progress("Working", lambda: (0.25, "10 rows")):
        assert "\x1b" not in wait_for(capsys, "Working: 25%, 10 rows, ")


@pytest.mark.parametrize("fraction", [0.25, None])
def test_on_a_terminal_progress_is_a_bar(no_delay, capsys, monkeypatch, fraction):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with show_progress("Working on [red]", lambda: (fraction, "10 rows")):
        printed = wait_for(capsys, "10 rows")
    assert "Working on [red]" in printed and "━" in printed


def test_other_ranks_show_nothing(no_delay, capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with show_progress("Working"):
        time.sleep(0.2)
    assert capsys.readouterr() == ("", "")


def test_quick_work_shows_nothing(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "PROGRESS_DELAY_SECONDS", 60.0)
    with show_progress("Working"):
        pass
    assert capsys.readouterr() == ("", "")
