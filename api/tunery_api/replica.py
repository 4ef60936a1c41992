"""What the processes of one API replica share."""

from tunery_api.rate_limit import RateLimit
from tunery_api.request_times import RequestTimes
from tunery_common.limits import Limits


class Replica:
    """Make it before they are forked."""

    def __init__(self, limits: Limits, processes: int = 1) -> None:
        self.processes = processes
        self.rate_limit = RateLimit(limits)
        self.request_times = RequestTimes()
