"""Sends the outbox, from threads of an API process. Any number of replicas may do so at once."""

import logging
import random
import threading
import time
from collections.abc import Callable
from functools import partial

import httpx

from tunery.constants import VERSION
from tunery.errors import UnavailableError
from tunery_api.webhooks.endpoints import Endpoints
from tunery_storage.deliveries import Deliveries, Delivery

logger = logging.getLogger(__name__)

_POLL_S, _TIDYING_S = 1.0, 3600
_TIMEOUT_S, _CLAIM_S = 15, 45
_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _GIVING_UP_S = 2, 3600, 3 * 86400


class WebhookSender:
    def __init__(self, outbox: Deliveries, endpoints: Endpoints) -> None:
        self._outbox, self._endpoints = outbox, endpoints

    def start(self) -> None:
        """Each endpoint has a thread, so that a slow one holds up no other."""
        tidy = partial(self._outbox.forget_others, list(self._endpoints), _GIVING_UP_S)
        chores: list[tuple[Callable[[], None], float]] = [
            (self.enqueue, _POLL_S),
            (tidy, _TIDYING_S),
        ]
        chores += [(partial(self.deliver, name), _POLL_S) for name in self._endpoints]
        for chore in chores:
            threading.Thread(target=_repeat, args=chore, daemon=True).start()

    def enqueue(self) -> None:
        self._outbox.enqueue_news(self._endpoints.of)

    def deliver(self, endpoint: str) -> None:
        """All that is due."""
        while delivery := self._outbox.claim(endpoint, _CLAIM_S):
            about = {"endpoint": endpoint, "webhook_id": delivery.id, "tries": delivery.tries}
            try:
                answer = self._post(delivery)
                status, asked = answer.status_code, answer.headers.get("Retry-After", "")
                outcome = f"HTTP {status}"
            except httpx.HTTPError as error:  # Its text may quote the URL, which can be a secret.
                status, asked, outcome = 0, "", type(error).__name__
            if httpx.codes.is_success(status):
                logger.info("webhook delivered", extra=about)
                self._outbox.finish(delivery)
            elif status == httpx.codes.GONE or delivery.age_s > _GIVING_UP_S:
                logger.error("webhook given up: %s", outcome, extra=about)
                self._outbox.finish(delivery)
            else:
                logger.warning("webhook to be sent again: %s", outcome, extra=about)
                pause_s = _FIRST_PAUSE_S * 2 ** min(delivery.tries - 1, 20) * random.uniform(0.8, 1)
                pause_s = max(pause_s, float(asked) if asked.isdecimal() else 0)
                self._outbox.postpone(delivery, min(pause_s, _LONGEST_PAUSE_S))

    def _post(self, delivery: Delivery) -> httpx.Response:
        """A redirect is a failure, since it leads to a host that nobody configured."""
        endpoint, body = self._endpoints[delivery.endpoint], delivery.body.encode()
        headers = endpoint.headers(delivery.id, int(time.time()), body)
        headers["User-Agent"] = f"Tunery/{VERSION}"
        request = httpx.stream(
            "POST", endpoint.url, content=body, headers=headers, timeout=_TIMEOUT_S
        )
        with request as answer:  # Its body, which might never end, is not read.
            return answer


def _repeat(chore: Callable[[], None], pause_s: float) -> None:
    while True:
        try:
            chore()
        except UnavailableError as error:
            logger.debug("%s", error)  # Requests report an outage often enough.
        except Exception:
            logger.exception("webhooks go on after an error")
        time.sleep(pause_s)
