"""Gives a decoder a cache that it has made itself.

Random keys and values are far from any that it would make, and it then magnifies rounding.
"""

import contextlib
from typing import Any

from tunery.arrays import Array

_PAST, _PRESENT = "past_key_values", "present"
_BY_TOKEN = ("attention_mask", "input_ids", "inputs_embeds", "position_ids", "token_type_ids")


def with_own_cache(session: Any, guess: dict[str, Array]) -> dict[str, Array]:
    """From a prompt that is as long as the guessed cache. Other models keep their guess."""
    names = {name: name.replace(_PAST, _PRESENT, 1) for name in guess if name.startswith(_PAST)}
    if not names:
        return guess
    outputs = {output.name for output in session.get_outputs()}
    names = {past: n for past, n in names.items() if n in outputs and "encoder" not in past}
    with contextlib.suppress(Exception):  # Its sizes may be fixed, or it may need a cache.
        (length,) = {guess[name].shape[-2] for name in names}
        prompt = {name: guess[name][..., :0, :] for name in names} | {
            name: guess[name].take(range(length), axis=1, mode="wrap")
            for name in _BY_TOKEN
            if name in guess
        }
        if length:
            made = dict(zip(names, session.run(list(names.values()), guess | prompt), strict=True))
            if all(made[name].shape == guess[name].shape for name in names):
                return guess | made
    return guess
