"""Recognises secrets, to keep them out of logs, messages and helper processes."""

import os
import re
from urllib.parse import unquote

TOKEN_PREFIX = "tnr_"

_HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(
    r"SECRET|PASSW|CREDENTIAL|(^|_)(TOKEN|KEY|APIKEY|AUTH|PASS|DSN)(_|$)", re.I
)
_SHORTEST_HIDDEN = 8  # A shorter value, such as "1" or "true", would blot out other text.
_URL_PASSWORD = r"(://[^\s:/@]*:)\S+(?=@)"
_SECRET_PARTS = re.compile(
    rf"{_URL_PASSWORD}"
    r"|((?:signature|credential|security-token|password)=)[^\s&\"'\\]+"
    rf"|({TOKEN_PREFIX})[\w-]+"
    r"|(whsec_)[\w+/=]+",
    re.I,
)


def is_secret(variable: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(variable) or _SECRET_PARTS.search(value))


def redacted(text: str) -> str:
    return _SECRET_PARTS.sub(lambda found: f"{found[found.lastindex or 0]}{_HIDDEN}", text)


class Redactor:
    """It also hides the values of this process's secret variables, and its URLs' passwords."""

    def __init__(self) -> None:
        values = {v for name, v in os.environ.items() if _SECRET_NAME.search(name)}
        for found in re.finditer(_URL_PASSWORD, "\n".join(os.environ.values())):
            values |= {password := found[0].removeprefix(found[1]), unquote(password)}
        long_enough = (value for value in values if len(value) >= _SHORTEST_HIDDEN)
        self._values = sorted(long_enough, key=len, reverse=True)  # One may hold another.

    def __call__(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, _HIDDEN)
        return redacted(text)
