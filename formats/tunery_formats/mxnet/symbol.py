"""Reads a symbol file, in every version that MXNet has written."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictInt, ValidationError

from tunery.errors import InputError, invalid_fields, last_line
from tunery_formats.sniffing import describe_unreadable
from tunery_formats.uploads import Upload

VARIABLE = "null"

_UNVERSIONED = 800
_ARGMAX_TOOK_NEGATIVE_AXES = 905

_Number = Annotated[StrictInt, Field(ge=0)]
_Text = Annotated[str, Field(max_length=2**20)]  # The bound also has pydantic check the encoding.
# A node's position, one of its outputs, and since 0.9 a version that means nothing here.
_Entry = Annotated[list[_Number], Field(min_length=2, max_length=3)]


class _SavedNode(BaseModel):
    op: _Text
    name: _Text
    inputs: list[_Entry]
    param: dict[_Text, _Text] = {}  # Until 0.8.
    attr: dict[_Text, _Text] = {}  # Until 0.12.
    attrs: dict[_Text, _Text] = {}


class _SavedSymbol(BaseModel):
    nodes: list[_SavedNode]
    heads: list[_Entry] = Field(min_length=1)
    attrs: dict[str, Any] = {}


@dataclass(eq=False)
class Node:
    operator: str
    name: str
    attributes: dict[str, str] = field(default_factory=dict)
    inputs: list[tuple["Node", int]] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Symbol:
    nodes: list[Node]  # Each comes after its inputs.
    heads: list[tuple[Node, int]]
    text: str  # The same for the same graph, however the file was encoded and laid out.


def read_symbol(file: Upload) -> Symbol:
    try:
        document = json.loads(file.path.read_bytes())
        saved = _SavedSymbol.model_validate(document)
        return Symbol(*_linked(saved), json.dumps(document, sort_keys=True))
    except (ValueError, RecursionError) as error:
        cause = invalid_fields(error) if isinstance(error, ValidationError) else error
        otherwise = f"cut off or damaged ({last_line(cause)}). Copy or export the symbol again"
        description = describe_unreadable(file.path, otherwise)
        raise InputError("invalid_model", f"{file.name!r} is {description}.") from error


def _linked(saved: _SavedSymbol) -> tuple[list[Node], list[tuple[Node, int]]]:
    numbered: list[Node] = []
    ordered: list[Node] = []

    def linked(entries: list[list[int]], user: str) -> list[tuple[Node, int]]:
        if any(entry[0] >= len(numbered) for entry in entries):
            raise ValueError(f"{user} needs a node that does not come before it")
        return [(numbered[entry[0]], entry[1]) for entry in entries]

    for old in saved.nodes:
        attributes = old.attrs | old.attr | old.param
        node = Node(old.op, old.name, attributes, linked(old.inputs, repr(old.name)))
        if node.operator == VARIABLE and (node.inputs or not node.name):
            raise ValueError(f"{node.name!r} is no proper variable")
        ordered += [*_upgrade(node, _version(saved)), node]
        numbered.append(node)
    return ordered, linked(saved.heads, "an output")


def _version(saved: _SavedSymbol) -> int:
    match saved.attrs.get("mxnet_version"):
        case ["int", int(version)]:
            return version
    return _UNVERSIONED


def _upgrade(node: Node, version: int) -> list[Node]:
    """Give an old node today's meaning. Returns the variables that this adds."""
    is_old_search = node.operator in ("argmax", "argmin") and version < _ARGMAX_TOOK_NEGATIVE_AXES
    if is_old_search and node.attributes.get("axis") == "-1":
        del node.attributes["axis"]
    if "BatchNorm" not in node.operator or len(node.inputs) != 3:
        return []
    statistics = [Node(VARIABLE, f"{node.name}_moving_{name}") for name in ("mean", "var")]
    node.inputs += [(variable, 0) for variable in statistics]
    return statistics
