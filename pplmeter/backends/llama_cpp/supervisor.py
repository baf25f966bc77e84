"""python supervisor.py COMMAND...: run COMMAND until stdin has data or is closed.

The operating system closes that pipe however its writer exits, even by SIGKILL. This
file is run as a script, without site-packages, so it imports only the standard library.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading

PR_SET_PDEATHSIG = 1


def request_parent_death_signal() -> None:
    """Have Linux kill the calling process if the supervisor itself is killed."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))


def supervise_command(command: list[str]) -> int:
    """Return the exit status of `command` as a shell would report it."""
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        preexec_fn=request_parent_death_signal if sys.platform == "linux" else None,
    )

    def kill_on_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        process.kill()

    for number in signal.SIGINT, signal.SIGTERM:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: process.kill())
    threading.Thread(target=kill_on_input, daemon=True).start()
    status = process.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(supervise_command(sys.argv[1:]))
