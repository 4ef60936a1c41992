"""boto3's clients for one bucket. boto3 follows a call to the bucket's region, but not a link."""

import bisect
import math
import os
import threading
from typing import Any
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from botocore.credentials import RefreshableCredentials
from botocore.exceptions import BotoCoreError

from tunery.errors import InputError, UnavailableError

# Some S3 look-alikes refuse SigV2 links and boto3's default checksums. We check digests ourselves.
_CONFIG = Config(
    signature_version="s3v4",
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    connect_timeout=5,
    read_timeout=30,
    max_pool_connections=32,
    retries={"mode": "standard", "total_max_attempts": 3},
)
_AMAZON = (".amazonaws.com", ".amazonaws.com.cn")
_SIGNING_S = 2  # From reading the credentials' end to the date in a signature.


class Clients:
    def __init__(self, bucket: str, endpoint: str | None, public_endpoint: str | None) -> None:
        self._bucket = bucket
        self._link_endpoint = public_endpoint or endpoint  # A link's signature covers its host.
        self._signer: Any = None
        self._lock = threading.Lock()  # A session makes clients for one thread at a time.
        try:
            # Amazon's other SDKs read this variable, and boto3 does not.
            self._session = boto3.session.Session(region_name=os.environ.get("AWS_REGION") or None)
            self.for_calls: Any = self._session.client("s3", endpoint_url=endpoint, config=_CONFIG)
        except (ValueError, BotoCoreError) as error:
            raise InputError("invalid_setting", f"The S3 settings are invalid: {error}") from error

    def for_links(self) -> Any:
        """The first time, it asks the bucket for its region."""
        if self._signer is None:
            region = self.for_calls.head_bucket(Bucket=self._bucket).get("BucketRegion") or None
            host, config = urlsplit(self.for_calls.meta.endpoint_url).hostname or "", _CONFIG
            if self._link_endpoint is None and host.endswith(_AMAZON):
                # Or links lead to the global host, which does not serve every region's buckets.
                config = config.merge(Config(s3={"addressing_style": "virtual"}))
            with self._lock:
                self._signer = self._session.client(
                    "s3", region_name=region, endpoint_url=self._link_endpoint, config=config
                )
        return self._signer

    def within_credentials(self, lifetime_s: float) -> int:
        """As much of it as they last: a link ends with the credentials that signed it."""
        seconds, credentials = math.ceil(lifetime_s), self._session.get_credentials()
        if not isinstance(credentials, RefreshableCredentials):
            return seconds
        credentials.get_frozen_credentials()  # It renews those that are near their end.
        # botocore tells only whether they end within a given time.
        lifetimes = range(1 + _SIGNING_S, seconds + 1 + _SIGNING_S)
        if not (seconds := bisect.bisect_left(lifetimes, True, key=credentials.refresh_needed)):
            raise UnavailableError("storage_unavailable", "The credentials for S3 have expired.")
        return seconds
