"""Small decoders with a cache, as PyTorch exports them and as ONNX Runtime builds them."""

import numpy as np

from tests.graphs import Graph

MICROSOFT = "com.microsoft"
TOKENS, HEADS, SHARED, DEPTH, POSITIONS = 60, 4, 2, 16, 256
WIDTH = HEADS * DEPTH


def in_blocks(g, x, depth, columns, bits=4, block=32, zeros=None, bias="", **attributes):
    """A MatMulNBits with drawn weights. `zeros` is the type of its zero points."""
    count = -(-depth // block)
    steps = g.random.integers(256, size=(columns, count, block * bits // 8), dtype=np.uint8)
    scales = np.float32(g.random.uniform(1, 4, (columns, count)) / 2**bits / depth**0.5)
    points = {
        None: "",
        "uint8": g.random.integers(256, size=(columns, -(-count * bits // 8)), dtype=np.uint8),
        "float32": np.float32(g.random.uniform(0, 2**bits, (columns, count))),
    }[zeros]
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    return g.MatMulNBits(
        x, steps, scales, points, "", bias, **sizes, **attributes, domain=MICROSOFT
    )


def angle_tables(channels):
    angles = np.arange(POSITIONS)[:, None] * 100 ** -np.linspace(0, 1, channels // 2)
    return np.float32(np.cos(angles)), np.float32(np.sin(angles))


def _inputs(g, layers, depth=DEPTH):
    new, total = ["batch_size", "sequence_length"], ["batch_size", "total_sequence_length"]
    ids = g.input("input_ids", [1, 5], "int64", new, values=range(5))
    mask = g.input("attention_mask", [1, 8], "int64", total, values=[1] * 8)
    declared = ["batch_size", SHARED, "past_sequence_length", depth]
    names = [[f"{n}.key", f"{n}.value"] for n in range(layers)]
    shape = [1, SHARED, 3, DEPTH]
    pasts = [[g.input(f"past_key_values.{n}", shape, declared=declared) for n in p] for p in names]
    return ids, mask, pasts, [f"present.{name}" for pair in names for name in pair]


def built_decoder(path, layers=2):
    """With weights in 4 bits, and with the size of its heads left open."""
    g = Graph()
    ids, mask, pasts, presents = _inputs(g, layers, depth="kv_cache_dim")
    lasts = g.Cast(g.Sub(g.ReduceSum(mask, [1], keepdims=0), [1]), to=6)
    total = g.Cast(g.Gather(g.Shape(mask), 1), to=6)
    table = g.random.integers(256, size=(TOKENS, WIDTH // 2), dtype=np.uint8)
    scales = np.full((TOKENS, WIDTH // 32), 0.25, np.float32)
    x = g.GatherBlockQuantized(table, ids, scales, block_size=32, domain=MICROSOFT)
    tables = [g._named(each) for each in angle_tables(DEPTH)]
    for layer, past in enumerate(pasts):
        joined = in_blocks(g, x, WIDTH, (HEADS + 2 * SHARED) * DEPTH, accuracy_level=4)
        heads = {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": 1, "domain": MICROSOFT}
        y, *_ = g.GroupQueryAttention(
            joined, "", "", *past, lasts, total, *tables, outputs=3, **heads
        )
        g.nodes[-1].output[1:] = presents[2 * layer : 2 * layer + 2]
        x = g.Add(x, in_blocks(g, y, WIDTH, WIDTH, accuracy_level=4))
    logits = in_blocks(g, x, WIDTH, TOKENS, accuracy_level=4, output="logits")
    return g.save(path, logits, *presents), g.values


def exported_decoder(path, layers=2):
    g = Graph()
    ids, mask, pasts, presents = _inputs(g, layers)
    positions = g.input(
        "position_ids", [1, 5], "int64", ["batch_size", "sequence_length"], range(3, 8)
    )
    cosines, sines = (
        g.Unsqueeze(g.Gather(np.tile(t, 2), positions), [1]) for t in angle_tables(DEPTH)
    )
    keys, cached = (g.Gather(g.Shape(each), axis) for each, axis in ((mask, 1), (pasts[0][0], 2)))
    queries = g.Unsqueeze(g.Range(cached, g.Add(cached, g.Gather(g.Shape(ids), 1)), 1), [1])
    is_seen = g.And(
        g.LessOrEqual(g.Range(0, keys, 1), queries), g.Unsqueeze(g.Cast(mask, to=9), [1, 2])
    )
    hiding = g.Where(is_seen, 0.0, np.finfo("f").min)

    def heads_of(x, count):
        parts = g.Reshape(g.MatMul(x, g.weights(count * DEPTH, WIDTH).T), [0, 0, count, DEPTH])
        return g.Transpose(parts, perm=[0, 2, 1, 3])

    def rotated(x):
        first, second = (
            g.Slice(x, [a], [b], [3]) for a, b in ((0, DEPTH // 2), (DEPTH // 2, 2**63 - 1))
        )
        return g.Add(g.Mul(x, cosines), g.Mul(g.Concat(g.Neg(second), first, axis=-1), sines))

    def repeated(x):
        batch, length = (g.Shape(x, start=n, end=n + 1) for n in (0, 2))
        copies = g.Expand(g.Unsqueeze(x, [2]), [1, 1, HEADS // SHARED, 1, 1])
        return g.Reshape(copies, g.Concat(batch, [HEADS], length, [DEPTH], axis=0))

    x = g.Gather(g.weights(TOKENS, WIDTH) * 8, ids)
    for layer, past in enumerate(pasts):
        added = rotated(heads_of(x, SHARED)), heads_of(x, SHARED)
        key, value = (
            repeated(g.Concat(*pair, axis=-2, output=presents[2 * layer + n]))
            for n, pair in enumerate(zip(past, added, strict=True))
        )
        scores = g.MatMul(rotated(heads_of(x, HEADS)), g.Transpose(key, perm=[0, 1, 3, 2]))
        y = g.MatMul(g.Softmax(g.Add(g.Mul(scores, DEPTH**-0.5), hiding)), value)
        y = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, WIDTH])
        x = g.Add(x, g.MatMul(y, g.weights(WIDTH, WIDTH)))
    logits = g.MatMul(x, g.weights(WIDTH, TOKENS), output="logits")
    return g.save(path, logits, *presents), g.values
