"""Collects garbage from a thread of each API process, since workers may be busy for days."""

import logging
import threading
import time

from tunery.errors import TuneryError
from tunery_storage.garbage import Collected, collect_garbage
from tunery_storage.store import Store

logger = logging.getLogger(__name__)

_LONGEST_PAUSE_S, _SHORTEST_PAUSE_S = 3600, 1


def start_collecting(store: Store) -> None:
    """The first collection is at once, so that frequent restarts cannot put it off."""
    threading.Thread(target=_keep_collecting, args=[store], daemon=True).start()


def _keep_collecting(store: Store) -> None:
    settings = store.settings
    while True:
        try:
            collected = collect_garbage(store, settings.retention_s, grace_s=settings.gc_grace_s)
            if collected != Collected():
                logger.info("garbage collected", extra=collected.model_dump())
        except TuneryError as error:
            logger.warning("garbage not collected: %s", error)
        except Exception:
            logger.exception("garbage not collected")
        time.sleep(min(max(settings.gc_grace_s / 10, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S))
