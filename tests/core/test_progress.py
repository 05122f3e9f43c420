import io
import threading

import pytest

from quantpass.core import progress


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.written = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def flush(self):
        self.written.set()


def test_a_terminal_sees_the_stages_and_then_a_clean_line(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr", screen := Screen(True))
    with progress.shown("compiling"), progress.shown("building"):
        while "quantpass: compiling, building (" not in screen.getvalue():
            assert screen.written.wait(60)
            screen.written.clear()
    assert screen.getvalue().endswith("\r\x1b[K")


@pytest.mark.parametrize(("is_terminal", "quiet"), [(False, 0), (True, 600)])
def test_a_log_and_a_short_wait_see_nothing(monkeypatch, is_terminal, quiet):
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    monkeypatch.setattr("sys.stderr", screen := Screen(is_terminal))
    with progress.shown("compiling"):
        assert not screen.written.wait(0.1)
    assert not screen.getvalue()
