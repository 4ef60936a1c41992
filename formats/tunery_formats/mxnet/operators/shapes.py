"""Operators that rearrange elements: reshaping, transposing, joining, splitting, repeating."""

import itertools
from collections.abc import Sequence

from tunery_formats.mxnet.builder import Tensor, integers
from tunery_formats.mxnet.operators.call import Call, expect_rank, expect_shape
from tunery_formats.mxnet.operators.registry import numbered, operator
from tunery_formats.mxnet.sizes import Size, fixed, product, typical

_KEEP, _INFER, _KEEP_THE_REST, _MERGE_TWO, _SPLIT_IN_TWO = 0, -1, -2, -3, -4
_MOST_PARTS = 2**16


@operator("Reshape", "reshape")
def reshape(call: Call, data: Tensor) -> Tensor:
    codes = call.integers("shape", [])
    if not codes:  # The old form, in which 0 is the size to infer.
        sizes = [size or _INFER for size in call.integers("target_shape")]
        return data.reshape(*([data.shape[0], *sizes[1:]] if call.flag("keep_highest") else sizes))
    if call.flag("reverse"):
        return data.reshape(*_decoded(data.shape[::-1], codes[::-1])[::-1])
    return data.reshape(*_decoded(data.shape, codes))


def _decoded(shape: Sequence[Size], codes: Sequence[int]) -> list[Size]:
    sizes: list[Size] = []
    unread, position = iter(codes), 0
    for code in unread:
        if code == _KEEP_THE_REST:
            sizes += shape[position:]
            position = len(shape)
            continue
        if code > 0 or code == _INFER:
            sizes.append(code)
        elif position + (code == _MERGE_TWO) >= len(shape) or code < _SPLIT_IN_TWO:
            raise ValueError(f"the shape {list(codes)} does not fit")
        elif code == _KEEP:
            sizes.append(shape[position])
        elif code == _MERGE_TWO:
            sizes.append(shape[position] * shape[position + 1])
            position += 1
        else:
            pair: list[Size] = list(itertools.islice(unread, 2))
            first, second = pair
            first = shape[position] // second if first == _INFER else first
            second = shape[position] // first if second == _INFER else second
            if typical(first * second) != typical(shape[position]):
                raise ValueError(f"{shape[position]} cannot be split as in {list(codes)}")
            sizes += [first, second]
        position += 1
    return sizes


@operator("reshape_like")
def reshape_like(call: Call, data: Tensor, model: Tensor) -> Tensor:
    ours, theirs = (
        slice(call.optional_integer(f"{side}_begin"), call.optional_integer(f"{side}_end"))
        for side in ("lhs", "rhs")
    )
    shape = list(data.shape)
    shape[ours] = model.shape[theirs]
    return data.reshape(*shape)


@operator("Flatten", "flatten")
def flatten(_: Call, data: Tensor) -> Tensor:
    return data.reshape(data.shape[0], product(data.shape[1:]))


@operator("expand_dims")
def expand_dims(call: Call, data: Tensor) -> Tensor:
    return data.unsqueeze(call.integer("axis"))


@operator("squeeze")
def squeeze(call: Call, data: Tensor) -> Tensor:
    axes = {data.axis(axis) for axis in call.integers("axis", [])}
    if not axes:  # The result's rank depends on the sizes.
        axes = {n for n, size in enumerate(data.shape) if fixed(size, "size and no axis") == 1}
    return data.reshape(*(size for axis, size in enumerate(data.shape) if axis not in axes))


@operator("transpose")
def transpose(call: Call, data: Tensor) -> Tensor:
    return data.transpose(*map(data.axis, call.integers("axes", range(data.rank)[::-1])))


@operator("SwapAxis", "swapaxes")
def swap_axes(call: Call, data: Tensor) -> Tensor:
    first, second = (data.axis(call.integer(name, 0)) for name in ("dim1", "dim2"))
    order = list(range(data.rank))
    order[first], order[second] = second, first
    return data.transpose(*order)


@operator("Concat", "concat", "_rnn_param_concat")
def concat(call: Call, first: Tensor, *others: Tensor) -> Tensor:
    return first.concat(call.integer("dim", 1), *others)


@operator("stack")
def stack(call: Call, first: Tensor, *others: Tensor) -> Tensor:
    axis = first.axis(call.integer("axis", 0), added=1)
    return first.unsqueeze(axis).concat(axis, *(other.unsqueeze(axis) for other in others))


def _check_parts(count: int) -> None:
    if count > _MOST_PARTS:
        raise ValueError(f"it would have {count} outputs")


def _split(call: Call, data: Tensor, axis: int, starts: Sequence[Size]) -> list[Tensor]:
    _check_parts(len(starts))
    parts = [data.slice(axis, *ends) for ends in itertools.pairwise([*starts, None])]
    return [part.squeeze(axis) for part in parts] if call.flag("squeeze_axis") else parts


def _split_evenly(call: Call, data: Tensor, axis: int, count: int) -> list[Tensor]:
    size = data.shape[axis]
    if count < 1 or typical(size) % count:
        raise ValueError(f"{size} cannot be split into {count} equal parts")
    _check_parts(count)
    # The reshape refuses an open size that leaves a rest.
    data = data.reshape(*data.shape[:axis], size // count * count, *data.shape[axis + 1 :])
    return _split(call, data, axis, [size // count * part for part in range(count)])


@operator("SliceChannel", "split", name_output=numbered)
def split(call: Call, data: Tensor) -> list[Tensor]:
    axis = data.axis(call.integer("axis", 1))
    return _split_evenly(call, data, axis, call.integer("num_outputs"))


@operator("_split_v2", name_output=numbered)
def split_at(call: Call, data: Tensor) -> list[Tensor]:
    axis = data.axis(call.integer("axis", 1))
    if sections := call.integer("sections", 0):
        return _split_evenly(call, data, axis, sections)
    return _split(call, data, axis, call.integers("indices"))


@operator("tile")
def tile(call: Call, data: Tensor) -> Tensor:
    counts = call.integers("reps")
    padded = data.reshape(*[1] * (len(counts) - data.rank), *data.shape)
    return padded.apply("Tile", integers([1] * (data.rank - len(counts)) + counts))


@operator("repeat")
def repeat(call: Call, data: Tensor) -> Tensor:
    data = data if call.has("axis") else data.reshape(-1)
    axis, count = data.axis(call.integer("axis", 0)), call.integer("repeats")
    before, size, after = data.shape[:axis], data.shape[axis], data.shape[axis + 1 :]
    repeated = data.unsqueeze(axis + 1).expand(*before, size, count, *after)
    return repeated.reshape(*before, size * count, *after)


def _broadcast(data: Tensor, sizes: dict[int, Size]) -> Tensor:
    shape = [sizes.get(axis) or size for axis, size in enumerate(data.shape)]
    result = data.expand(*shape)
    expect_shape(result, "result", *shape)
    return result


@operator("broadcast_to")
def broadcast_to(call: Call, data: Tensor) -> Tensor:
    shape = call.integers("shape")
    expect_rank(data, len(shape))
    return _broadcast(data, dict(enumerate(shape)))


@operator("broadcast_axis", "broadcast_axes")
def broadcast_axis(call: Call, data: Tensor) -> Tensor:
    axes = map(data.axis, call.integers("axis", []))
    return _broadcast(data, dict(zip(axes, call.integers("size", []), strict=True)))


@operator("broadcast_like")
def broadcast_like(call: Call, data: Tensor, model: Tensor) -> Tensor:
    axes = map(data.axis, call.integers("lhs_axes", range(data.rank)))
    sizes = (model.shape[axis] for axis in call.integers("rhs_axes", range(model.rank)))
    return _broadcast(data, dict(zip(axes, sizes, strict=True)))


@operator("depth_to_space")
def depth_to_space(call: Call, data: Tensor) -> Tensor:
    expect_rank(data, 4)
    (batch, _, height, width), block = data.shape, call.integer("block_size")
    blocks = data.reshape(batch, block, block, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    return blocks.reshape(batch, -1, height * block, width * block)


@operator("space_to_depth")
def space_to_depth(call: Call, data: Tensor) -> Tensor:
    expect_rank(data, 4)
    (batch, channels, height, width), block = data.shape, call.integer("block_size")
    blocks = data.reshape(batch, channels, height // block, block, width // block, block)
    return blocks.transpose(0, 3, 5, 1, 2, 4).reshape(batch, -1, height // block, width // block)
