"""The SHA-256 of a JSON value, from which ids and the keys of records and builds are made."""

import hashlib
import json


def json_digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
