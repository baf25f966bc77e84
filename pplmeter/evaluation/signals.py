"""Clean up when the process is asked to terminate."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def unwind_on_termination() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind the stack like Ctrl-C, unless they are handled."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for member in signal.Signals:  # Windows has no SIGHUP
                is_termination = member.name in ("SIGTERM", "SIGHUP")
                if is_termination and signal.getsignal(member) == signal.SIG_DFL:
                    signal.signal(member, lambda number, _: sys.exit(128 + number))
                    stack.callback(signal.signal, member, signal.SIG_DFL)
        yield
