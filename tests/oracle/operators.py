"""Every operator, first with its defaults left out and then with each setting that matters.

Each function yields the outputs of one model.
"""

import itertools

from mxnet import sym
from mxnet.symbol import _internal as internal
from mxnet.symbol import contrib

from tests.oracle.cases import writing


def layers(case):
    line, image, volume = case.normal(2, 4, 9), case.normal(2, 4, 9, 8), case.normal(1, 2, 5, 4, 6)
    window = {"kernel": (3, 2), "num_filter": 6}
    moving = {"stride": (2, 1), "pad": (1, 2), "num_group": 2}
    yield sym.Convolution(image, **window)
    yield sym.Convolution(image, **window, **moving, dilate=(2, 3), no_bias=True)
    yield sym.Convolution_v1(image, **window)
    yield sym.Convolution(line, kernel=(3,), num_filter=4, num_group=4, stride=(2,), layout="NCW")
    yield sym.Convolution(volume, kernel=(2, 3, 1), num_filter=3, pad=(1, 0, 0))
    yield sym.Deconvolution(image, **window)
    yield sym.Deconvolution(image, **window, **moving, adj=(1, 0), no_bias=False)
    yield sym.Deconvolution(image, **window, stride=(2, 2), target_shape=(18, 16))
    yield sym.Deconvolution(line, kernel=(3,), num_filter=2, dilate=(2,))
    yield sym.FullyConnected(image, num_hidden=5)
    yield sym.FullyConnected(image, num_hidden=5, flatten=False, no_bias=True)


def pooling(case):
    image = case.normal(2, 3, 9, 8)
    yield sym.Pooling(image, kernel=(2, 3))
    yield sym.Pooling_v1(image, kernel=(3, 3), stride=(2, 2), pool_type="max")
    for kind in ("max", "avg", "sum"):
        yield sym.Pooling(image, global_pool=True, pool_type=kind, kernel=(2, 2))
        for convention, pad in itertools.product(("valid", "full"), (0, 1)):
            window = {"kernel": (3, 3), "stride": (2, 2), "pad": (pad, pad)}
            yield sym.Pooling(image, pool_type=kind, pooling_convention=convention, **window)
    for convention in ("valid", "full"):
        uncounted = {"count_include_pad": False, "pooling_convention": convention}
        yield sym.Pooling(image, pool_type="avg", **window, **uncounted)
    yield sym.Pooling(image, pool_type="avg", kernel=(2, 2), stride=(3, 3), pad=(2, 2))
    yield sym.Pooling(image, kernel=(2, 2), layout="NHWC")
    for power in (1, 2, 3):
        yield sym.Pooling(image, pool_type="lp", p_value=power, kernel=(2, 2))
    line = case.normal(2, 3, 10)
    yield sym.Pooling(line, kernel=(3,), stride=(3,), pad=(0, 0, 0), pooling_convention="same")
    yield sym.Pooling(case.normal(1, 2, 4, 5, 6), kernel=(2, 2, 3), pool_type="avg")


def normalisation(case):
    image = case.normal(2, 6, 5, 4)
    faint = image * 0.01  # So that `eps` matters.
    yield from (sym.BatchNorm(image), sym.BatchNorm_v1(image))
    yield contrib.SyncBatchNorm(image, key="shared")
    yield sym.BatchNorm(image, fix_gamma=False, eps=0.5, axis=-1)
    yield sym.BatchNorm(image.flatten(), fix_gamma=False)
    for layer in (sym.LayerNorm, sym.InstanceNorm, sym.GroupNorm):
        yield layer(faint)
    yield sym.LayerNorm(image, axis=1, eps=0.3)
    yield sym.InstanceNorm(image, eps=0.3)
    yield sym.GroupNorm(image, num_groups=3, eps=0.3)
    yield sym.L2Normalization(faint * 1e-4)
    for mode in ("channel", "spatial"):
        yield sym.L2Normalization(image, mode=mode, eps=0.5)
    yield sym.LRN(image * 50, nsize=3)
    yield sym.LRN(image, nsize=5, alpha=0.7, beta=0.4, knorm=1.5)


def activations(case):
    x = case.normal(3, 4, 5) * 3
    for kind in ("relu", "sigmoid", "softrelu", "softsign", "tanh"):
        yield sym.Activation(x, act_type=kind)
    yield sym.Activation(x * 40, act_type="softrelu")
    yield sym.LeakyReLU(x)
    for kind in ("elu", "gelu", "prelu", "selu"):
        yield sym.LeakyReLU(x, act_type=kind)
    yield sym.LeakyReLU(x, slope=0.1)
    yield sym.LeakyReLU(x, act_type="elu", slope=1)
    yield sym.LeakyReLU(x, gamma=sym.var("slope", shape=(1,)), act_type="prelu")
    yield sym.hard_sigmoid(x)
    yield sym.hard_sigmoid(x, alpha=0.1, beta=0.3)
    for function in (sym.softmax, sym.softmin, sym.log_softmax):
        yield function(x)
        yield function(x, axis=1, temperature=2.5)
    yield sym.softmax(x, dtype="float64")
    yield sym.softmax(x, case.whole(0, 6, 3, 4, dtype="int32"), use_length=True)
    yield sym.softmax(x, case.whole(1, 5, 3, 5, dtype="int32"), use_length=True, axis=1)
    yield sym.SoftmaxActivation(x)
    yield sym.SoftmaxActivation(x, mode="channel")
    yield sym.SoftmaxOutput(x)
    yield sym.SoftmaxOutput(x, multi_output=True)
    yield sym.SoftmaxOutput(x, preserve_shape=True)
    for name in ("Linear", "Logistic", "MAE"):
        yield getattr(sym, f"{name}RegressionOutput")(x)
    yield sym.SVMOutput(x.flatten())
    for layer in (sym.Dropout, sym.BlockGrad, sym.MakeLoss, sym.make_loss, sym.identity):
        yield layer(x)
    yield contrib.gradientmultiplier(x, scalar=-2)
    yield sym.cast_storage(x, stype="default")


def unary(case):
    anywhere = sym.concat(case.normal(12) * 2, case.given([-2.5, -1.5, -0.5, 0, 0.5, 1.5]), dim=0)
    positive, small = case.uniform(1.1, 9, 8), case.uniform(-0.9, 0.9, 8)
    domains = {
        "abs ceil cos cosh erf exp floor relu sigmoid sign sin sinh softsign tanh": anywhere,
        "arctan arcsinh negative square cbrt expm1 degrees radians": anywhere,
        "round rint trunc fix logical_not": anywhere,
        "log log2 log10 sqrt rsqrt rcbrt reciprocal arccosh": positive,
        "tan arccos arcsin arctanh log1p": small,
        "log1p expm1": small * 1e-7,
    }
    for names, x in domains.items():
        for name in names.split():
            yield getattr(sym, name)(x)
    yield contrib.div_sqrt_dim(case.normal(2, 5))
    yield sym.clip(anywhere, a_min=-1, a_max=0.7)
    yield sym.smooth_l1(anywhere, scalar=1.3)
    for dtype in ("int32", "int64", "float64", "float16"):
        yield sym.Cast(anywhere, dtype=dtype)
    yield sym.Cast(positive, dtype="uint8")
    half = sym.amp_cast(small, dtype="float16")
    yield sym.amp_multicast(half, positive, num_outputs=2)
    yield sym.amp_multicast(half, -half, num_outputs=2)
    yield sym.amp_multicast(half, positive, num_outputs=2, cast_narrow=True)


def binary(case):
    a, b, row = (case.whole(-3, 4, *shape) * 0.75 for shape in ((4, 6), (4, 6), (6,)))
    names = "mul div mod power maximum minimum hypot equal not_equal greater greater_equal lesser"
    for name in (*names.split(), "lesser_equal", "logical_and", "logical_or", "logical_xor"):
        yield getattr(sym, f"broadcast_{name}")(a, row)
        yield getattr(internal, f"_{name}")(a, b)
        yield getattr(internal, f"_{name}_scalar")(a, scalar=1.5)
    for name in ("add", "sub"):
        yield getattr(sym, f"broadcast_{name}")(row, a)
        yield getattr(sym, f"elemwise_{name}")(a, b)
    for name in ("plus", "minus", "rminus", "rdiv", "rmod", "rpower"):
        yield getattr(internal, f"_{name}_scalar")(a, scalar=2.5)
    yield sym.add_n(a, b, a)
    yield sym.where(a, a, b)
    yield sym.where(case.given([1, 0, -2, 0]), a, b)
    whole = case.whole(-20, 20, 9, dtype="int32")
    yield from (whole + 3, whole * 2, whole / 3, whole % 7, whole % -7, whole > 2)
    yield from (whole * 2.5, whole > 2.5, whole < 2.5)
    yield sym.clip(whole, a_min=-5, a_max=9)


def shapes(case):
    x, flat = case.normal(2, 3, 4, 6), case.normal(2, 1, 4, 1)
    for shape in ((4, -1), (0, -1, 0), (-3, -2), (0, 0, -4, 2, -1, 0), (-2, 1), (-1, -3)):
        yield sym.reshape(x, shape=shape)
    yield sym.reshape(x, shape=(-1, 0), reverse=True)
    yield sym.reshape(x, target_shape=(6, 0))
    yield sym.reshape(x, target_shape=(1, 0, 6), keep_highest=True)
    yield sym.reshape_like(x, case.normal(12, 12))
    yield sym.reshape_like(x, case.normal(5, 2, 6), lhs_begin=1, lhs_end=-1, rhs_begin=1)
    yield from (sym.flatten(x), sym.expand_dims(x, axis=-2))
    yield from (sym.squeeze(flat), sym.squeeze(flat, axis=-1))
    yield from (sym.transpose(x), sym.transpose(x, axes=(1, 3, 0, 2)))
    yield from (sym.swapaxes(x), sym.swapaxes(x, dim1=2), sym.swapaxes(x, dim1=1, dim2=-1))
    yield from (sym.concat(x, -x), sym.concat(x, -x, x, dim=-1))
    yield from (sym.stack(x, -x), sym.stack(x, -x, axis=-1))
    yield from (sym.split(x, num_outputs=3), sym.split(x, num_outputs=1))
    yield sym.split(x, num_outputs=2, axis=0, squeeze_axis=True)
    yield from (sym.split_v2(x, 2, axis=-1), sym.split_v2(x, (1, 3), axis=2))
    yield from (sym.tile(flat, reps=(2, 3)), sym.tile(flat, reps=(2, 1, 1, 1, 2)))
    yield from (sym.repeat(flat, repeats=2), sym.repeat(x, repeats=3, axis=-2))
    yield sym.broadcast_to(flat, shape=(0, 3, 4, 2))
    yield sym.broadcast_axis(flat, axis=(1, 3), size=(2, 5))
    yield sym.broadcast_like(flat, x)
    yield sym.broadcast_like(flat, x, lhs_axes=(1,), rhs_axes=(-1,))
    yield sym.space_to_depth(x, block_size=2)
    yield sym.depth_to_space(case.normal(1, 8, 2, 3), block_size=2)


def creation(case):
    x = case.normal(2, 5)
    yield from (sym.zeros((2, 3)), sym.ones((3,), dtype="int32"), sym.full((2, 2), 1.5))
    yield sym.ones((0, 5)) + x
    yield from (sym.zeros_like(x), sym.ones_like(x), sym.shape_array(x), sym.size_array(x))
    yield from (sym.arange(5), sym.arange(1, 4, step=0.7, repeat=2))
    yield sym.arange(9, 2, step=-2, dtype="int32")
    yield from (contrib.arange_like(x), contrib.arange_like(x, start=2, step=0.5, axis=1))


def indexing(case):
    x, stray = case.normal(4, 5, 6), case.given([[0, 3.7, -2], [9, 1, 2]])
    yield sym.slice(x, begin=(1, None), end=(3, -1))
    yield sym.slice(x, begin=(None, 4, 0), end=(None, 0, 6), step=(-1, -2, 4))
    yield sym.slice_axis(x, axis=-1, begin=-4, end=None)
    yield sym.slice_axis(x, axis=1, begin=1, end=-1)
    yield sym.slice_like(x, case.normal(2, 3, 4))
    yield sym.slice_like(x, case.normal(2, 3, 4), axes=(0, -1))
    yield from (sym.reverse(x, axis=1), sym.flip(x, axis=(0, 2)))
    yield sym.Embedding(stray, input_dim=5, output_dim=3)
    yield sym.Embedding(case.whole(0, 5, 4, dtype="int32"), input_dim=5, output_dim=3)
    yield from (sym.take(x, stray), sym.take(x, stray, axis=-1, mode="wrap"))
    yield sym.pick(x, case.whole(-2, 8, 4, 5))
    yield sym.pick(x, case.whole(-2, 8, 4, 6), axis=1, keepdims=True, mode="wrap")
    yield sym.batch_take(x.flatten(), case.whole(0, 30, 4, dtype="int32"))
    yield sym.gather_nd(x, case.whole(0, 4, 2, 3, 2))
    yield sym.one_hot(stray, depth=4)
    yield sym.one_hot(stray, depth=4, on_value=5, off_value=-1, dtype="int32")
    lengths = {"sequence_length": case.whole(1, 5, 5), "use_sequence_length": True}
    for function in (sym.SequenceMask, sym.SequenceLast, sym.SequenceReverse):
        yield from (function(x), function(x, **lengths))
    yield sym.SequenceMask(x.swapaxes(0, 1), axis=1, value=-3, **lengths)
    yield sym.SequenceLast(x.swapaxes(0, 1), axis=1, **lengths)


def reductions(case):
    x, tied = case.normal(3, 4, 5), case.whole(0, 3, 4, 7)
    for function in (sym.sum, sym.mean, sym.prod, sym.max, sym.min):
        yield from (function(x), function(x, axis=(0, -1), keepdims=True))
    yield sym.sum(x, axis=1, exclude=True)
    yield from (sym.norm(x), sym.norm(x, ord=1, axis=1, keepdims=True), sym.norm(x, axis=(0, 2)))
    for function in (sym.argmax, sym.argmin):
        yield from (function(tied, axis=-1), function(x, axis=1, keepdims=True))
    yield sym.argmax_channel(tied)
    for function in (sym.sort, sym.argsort):
        yield from (function(x), function(x, axis=0, is_ascend=False))
    yield sym.topk(x)
    yield sym.topk(x, k=2, axis=1, ret_typ="value", is_ascend=True)
    yield sym.topk(x, k=3, ret_typ="both", dtype="int32")


def products(case):
    square, stack = case.normal(4, 4), case.normal(3, 4, 4)
    for function in (sym.dot, sym.batch_dot, sym.linalg.gemm2):
        left, right = (square, stack.swapaxes(0, 1)) if function is sym.dot else (stack, stack + 1)
        yield function(left, right)
        yield function(left, right, transpose_a=True)
        yield function(left, stack, transpose_b=True)
    yield sym.dot(case.normal(5), case.normal(5))
    yield sym.linalg.gemm2(square, square, alpha=0.5)
    packed, queries, memory = case.normal(5, 2, 36), case.normal(4, 2, 12), case.normal(5, 2, 24)
    yield (scores := contrib.interleaved_matmul_selfatt_qk(packed, heads=3))
    yield contrib.interleaved_matmul_selfatt_valatt(packed, scores, heads=3)
    yield (scores := contrib.interleaved_matmul_encdec_qk(queries, memory, heads=3))
    yield contrib.interleaved_matmul_encdec_valatt(memory, scores, heads=3)


def images(case):
    image, small = case.normal(2, 3, 6, 9), case.normal(2, 3, 4, 5)
    yield sym.UpSampling(image, scale=2, sample_type="nearest")
    for mode in ({}, {"multi_input_mode": "sum"}):
        yield sym.UpSampling(image, case.normal(2, 3, 2, 3), scale=2, sample_type="nearest", **mode)
    for scale in (2, 3):
        bilinear = {"sample_type": "bilinear", "num_filter": 3, "num_args": 2}
        yield sym.UpSampling(image, scale=scale, **bilinear)
    resize = contrib.BilinearResize2D
    yield from (resize(image), resize(image, height=11, width=4))
    yield resize(image, height=11, width=4, align_corners=False)
    yield resize(image, small, mode="like")
    for mode in ("size", "odd_scale"):
        yield resize(image, scale_height=1.7, scale_width=2, mode=mode)
    for mode in ("to_even_down", "to_even_up", "to_odd_down", "to_odd_up"):
        yield resize(image, mode=mode)
    yield contrib.AdaptiveAvgPooling2D(image)
    for size in (3, (4, 2)):
        yield contrib.AdaptiveAvgPooling2D(image, output_size=size)
    yield from (sym.Crop(image, small), sym.Crop(image, small, center_crop=True))
    yield sym.Crop(image, h_w=(3, 4), offset=(1, 2))
    widths = (0, 0, 0, 0, 1, 2, 3, 0)
    for mode in ("constant", "edge", "reflect"):
        yield sym.pad(image, mode=mode, pad_width=widths)
    yield sym.pad(image, mode="constant", pad_width=widths, constant_value=2)


def detection(case):
    features = case.normal(1, 2, 3, 5)
    yield contrib.MultiBoxPrior(features)
    yield contrib.MultiBoxPrior(features, steps=(0.2, 0.1), offsets=(0.3, 0.8), clip=True)
    yield (priors := contrib.MultiBoxPrior(features, sizes=(0.5, 0.7), ratios=(1.5, 2, 0.5)))
    offsets, chances = case.normal(2, 60, 4), sym.softmax(case.normal(2, 4, 60) * 4, axis=1)
    yield contrib.box_decode(offsets, priors)
    yield contrib.box_decode(offsets, priors, 0.1, 0.2, 0.3, 0.4, clip=0.2, format="corner")
    for settings in (
        {},
        {"clip": False, "threshold": 0.4, "variances": (0.2, 0.1, 0.1, 0.3)},
        {"force_suppress": True, "nms_threshold": 0.3, "nms_topk": 20},
        {"nms_threshold": 0},
    ):
        yield contrib.MultiBoxDetection(chances, offsets.flatten(), priors, **settings)
    low = case.uniform(-0.1, 0.5, 2, 40, 2)
    columns = case.whole(0, 3, 2, 40, 1), case.uniform(-0.2, 1, 2, 40, 1)
    rows = sym.concat(*columns, low, low + case.uniform(0.3, 0.5, 2, 40, 2), dim=2)
    for settings in (
        {},
        {"id_index": 0, "overlap_thresh": 0.3, "valid_thresh": 0.2, "topk": 25},
        {"id_index": 0, "background_id": 1, "force_suppress": True},
        {"in_format": "center"},
        {"out_format": "center"},
        {"coord_start": 0, "score_index": 5},
    ):
        yield contrib.box_nms(rows, **settings)


if __name__ == "__main__":
    for family in (
        *(layers, pooling, normalisation, activations, unary, binary, shapes, creation, indexing),
        *(reductions, products, images, detection),
    ):
        with writing(f"operators_{family.__name__}") as case:
            case.save(sym.Group(list(family(case))))
