"""Seeded workloads with open sizes, for each template."""

from tests.workloads import rotary, view, workload_for
from tunery_compiler.workloads import Axis, Windowed, dims
from tunery_compiler.workloads.samples import sized

_MOST_ELEMENTS = 300_000


def symbol(name, typical):
    return dims.named(dims.Symbol(name, typical))


def _some(draw, work, *fields):
    """At least one of them, open."""
    chosen = draw.sample(fields, draw.choice([len(fields), draw.randint(1, len(fields))]))
    return {
        name: symbol(name, draw.choice([1, 8, 64])) * draw.choice([1, 1, 1, 3]) for name in chosen
    }


def _axis(draw, like, name):
    size, stride = symbol(name, 128), like.stride
    if draw.random() < 0.25:  # SAME padding.
        outputs = (size + stride - 1) // stride
        total = dims.maximum((outputs - 1) * stride + like.span - size, 0)
        before = (total + draw.randint(0, 1)) // 2 if stride > 1 else like.span // 2
        changes = {
            "before": before,
            "after": total - before if stride > 1 else (like.span - 1) // 2,
        }
    else:
        outputs, changes = (size + like.before + like.after - like.span) // stride + 1, {}
    return like.model_copy(update={"size": size, "outputs": outputs, **changes})


def _windowed(draw, work, axes=("y", "x")):
    changes = _some(draw, work, "batch", *axes)
    is_global = work.operator.endswith("pool") and draw.random() < 0.3
    for name in sorted(changes.keys() & {"y", "x"}):
        size = symbol(name, 16)
        whole = Axis(size=size, kernel=size, outputs=1)
        changes[name] = whole if is_global else _axis(draw, getattr(work, name), name)
    return changes


def _attention(draw, work):
    sizes = _some(draw, work, "batch", "queries", "keys")
    batch = (sizes["batch"], *work.batch[:1]) if "batch" in sizes else work.batch
    queries, keys = sizes.get("queries", work.queries), sizes.get("keys", work.keys)
    shapes = [(queries, work.depth), (keys, work.depth), (keys, work.columns)]
    views = [view(draw, (*batch, *shape), range(len(batch))) for shape in shapes]
    views += [view(draw, (*batch, keys, queries), range(len(batch) + 2)) for _ in work.views[3:]]
    return {
        "batch": batch,
        "queries": queries,
        "keys": keys,
        "inputs": tuple(views[:4]),
        "selector": views[4] if work.selector else None,
        "output": view(draw, (*batch, queries, work.columns)),
    }


_OPEN_FIELDS = {
    "dense": ["rows"],
    "block_dense": ["rows"],
    "concatenate": ["rows"],
    "softmax": ["rows", "channels"],
    "normalise": ["rows", "channels"],
    "matmul": ["batch", "rows", "depth", "columns"],
    "transpose": ["batch", "rows", "columns"],
}


def open_workload_for(name, draw):
    work = workload_for(name, draw)
    if name == "signal_conv":
        return work.model_copy(update=_windowed(draw, work, axes=["x"]))
    if name == "rotary":
        return rotary(draw, [symbol("batch", 1), 3, symbol("length", 8)])
    if name in _OPEN_FIELDS:
        return work.model_copy(update=_some(draw, work, *_OPEN_FIELDS[name]))
    return work.model_copy(update=(_attention if name == "attention" else _windowed)(draw, work))


def _is_possible(work):
    axes = (work.y, work.x) if isinstance(work, Windowed) else ()
    has_windows = all(axis.outputs >= 0 and axis.kernel > 0 for axis in axes)
    return has_windows and max(each.size for each in work.signature) <= _MOST_ELEMENTS


def some_sizes(work, draw):
    """Each symbol is 0, 1 and large once."""
    count = len(work.symbols)

    def drawn():
        return [
            draw.choice([1, 2, 3, draw.randint(1, 16), draw.randint(1, 90)]) for _ in range(count)
        ]

    for place in range(count):
        for size in (0, 1, draw.randint(257, 600), *draw.sample(range(2, 100), 8 // count)):
            options = ([*(other := drawn())[:place], size, *other[place + 1 :]] for _ in range(8))
            if sizes := next((each for each in options if _is_possible(sized(work, each))), None):
                yield sizes
