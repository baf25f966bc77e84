# pplmeter/core/windows.py is tangled from docs/ (checksum 090e6485f645)
# Edit the chapters and run `make tangle`, or edit here and `make untangle`.

# 18-protocols.md: windows-header
"""The positions of a text's sliding windows."""

from typing import NamedTuple


# 07-window.md: window
class Window(NamedTuple):
    """One model call: tokens [start, stop) are input, [first, stop) are scored."""

    start: int
    first: int
    stop: int


# 07-window.md: window-at
def window_at(k: int, length: int, window: int, stride: int, bos: bool) -> Window:
    """Return window `k` of a text of `length` tokens. Past the end, first >= stop.

    Without `bos`, a window cannot predict its own first token. With `bos`, a BOS
    token occupies one position of every window, and `stride` is capped at
    `window` - 1.
    """
    capacity = window - 1 if bos else window
    step = min(stride, capacity)
    start = k * step
    previous_stop = start - step + capacity if k else 0  # of window k - 1
    first = max(previous_stop, start if bos else start + 1)
    return Window(start, first, min(start + capacity, length))
