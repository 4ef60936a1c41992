"""Words for a page, in place of those that a message has for the command or the API.

Workers write a job's messages before anyone knows where they will be read, and they are stored.
"""

import re

_REWRITES = {
    r' Give the sizes, as in --shape .*\("shapes" in a job\),': " Give the sizes,",
    r" \(--[a-z-]+\)": "",
    r"No upload has the id .* POST /v1/\w+\.": "The service no longer has that upload.",
    r"Send multipart/form-data with .*": "The form holds more text, or other files, than it takes.",
    r"Start one with `tunery device .*`": "The operator can start one",
    r"Start it with `tunery tracker`,": "The operator can start it,",
    r"The operator can run `tunery runtime .*` there": "The operator can install one there",
    r"The operator can raise TUNERY_\w+": "The operator can raise it",
    r"The disk of TUNERY_HOME": "The service's disk",
}


def for_page(message: str) -> str:
    for pattern, words in _REWRITES.items():
        message = re.sub(pattern, words, message)
    return message
