"""Turns SIGTERM and SIGINT into an ordinary call."""

import os
import signal
import threading
from collections.abc import Callable

_ENDINGS = (signal.SIGINT, signal.SIGTERM)


def on_stop_signal(action: Callable[[], None]) -> None:
    """The first of them has `action` called, in a thread of its own. Later ones do nothing.

    A handler could not call it. That runs in the middle of other code, such as the handler of the
    signal before, and waits for ever for a lock which that code holds. `Event.set` takes one.
    """
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    for ending in _ENDINGS:
        signal.signal(ending, lambda *_: None)

    def wait() -> None:
        while os.read(reading, 1)[0] not in _ENDINGS:
            pass
        action()

    threading.Thread(target=wait, daemon=True).start()
