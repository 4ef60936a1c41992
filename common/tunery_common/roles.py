"""What a token is for. The command's help imports this module, so it imports nothing of weight."""

from typing import Literal

Role = Literal["reader", "writer", "operator", "monitor"]

DEFAULT_PROJECT = "default"
