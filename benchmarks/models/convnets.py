"""Convolutional networks for images, with BatchNorm left unfolded."""

from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import helper

from benchmarks.models.writer import INPUT, BenchmarkModel, OpenShape, Writer, published_weights

_CLASSES = 1000
_ANY_IMAGES: OpenShape = ("batch", 3, "height", "width")


class _Classifier(Writer):
    def conv_norm(
        self,
        x: str,
        shape: tuple[int, int, int],
        stride: int = 1,
        groups: int = 1,
        names: tuple[str, str] | tuple[None, None] = (None, None),
    ) -> str:
        channels, filters, size = shape
        x = self.conv(x, channels, filters, (size, size), stride, groups, at=names[0])
        return self.batch_norm(x, filters, names[1])

    def relu(self, x: str) -> str:
        return self.node("Relu", x)

    def stem(self, filters: int, size: int) -> str:
        x = self.relu(self.conv_norm(INPUT, (3, filters, size), 2, names=("conv1", "bn1")))
        return self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def finish(self, x: str, channels: int, path: Path, batch: int = 1) -> BenchmarkModel:
        x = self.node("Flatten", self.node("GlobalAveragePool", x))
        weights = self.parameter("fc", "weight", _CLASSES, channels)
        logits = self.node("Gemm", x, weights, self.parameter("fc", "bias", _CLASSES), transB=1)
        return self.save(logits, (batch, 3, 224, 224), path)


def with_open_sizes(model: BenchmarkModel) -> Path:
    """A copy of a classifier that takes any batch, height and width."""
    network, path = onnx.load(model.path), model.path.with_stem(f"{model.path.stem}_open")
    image = helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, _ANY_IMAGES)
    network.graph.input[0].CopyFrom(image)
    onnx.save(network, path)
    return path


def _residual_network(
    net: _Classifier, depths: Sequence[int], bottleneck: int | None, groups: int = 1
) -> tuple[str, int]:
    """`bottleneck` is the width inside the first stage's blocks. Without it they are basic."""
    x, channels = net.stem(64, 7), 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            at, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
            if bottleneck:
                inner, filters = bottleneck << stage, 256 << stage
                layers = [
                    ((channels, inner, 1), 1, 1),
                    ((inner, inner, 3), stride, groups),
                    ((inner, filters, 1), 1, 1),
                ]
            else:
                filters = 64 << stage
                layers = [((channels, filters, 3), stride, 1), ((filters, filters, 3), 1, 1)]
            y = x
            for number, layer in enumerate(layers, 1):
                names = (f"{at}.conv{number}", f"{at}.bn{number}")
                y = net.conv_norm(y if number == 1 else net.relu(y), *layer, names=names)
            if filters != channels:
                names = (f"{at}.downsample.0", f"{at}.downsample.1")
                x = net.conv_norm(x, (channels, filters, 1), stride, names=names)
            x, channels = net.relu(net.node("Add", y, x)), filters
    return x, channels


def resnet18(folder: Path, batch: int = 1) -> BenchmarkModel:
    """He et al., 2015, with the ImageNet weights of timm's resnet18.a1_in1k (Apache-2.0)."""
    net = _Classifier(published_weights("timm/resnet18.a1_in1k"))
    return net.finish(*_residual_network(net, (2, 2, 2, 2), None), folder / "resnet18.onnx", batch)


def resnet50(folder: Path) -> BenchmarkModel:
    """He et al., 2015, with the ImageNet weights of timm's resnet50.a1_in1k (Apache-2.0)."""
    net = _Classifier(published_weights("timm/resnet50.a1_in1k"))
    return net.finish(*_residual_network(net, (3, 4, 6, 3), 64), folder / "resnet50.onnx")


def resnext50(folder: Path) -> BenchmarkModel:
    """Xie et al., 2017: 32 groups of 4 to 32 channels."""
    net = _Classifier()
    return net.finish(*_residual_network(net, (3, 4, 6, 3), 128, 32), folder / "resnext50.onnx")


def mobilenet_v2(folder: Path) -> BenchmarkModel:
    """Sandler et al., 2018."""
    net = _Classifier()
    bounds = net.constant(0.0), net.constant(6.0)
    x, channels = net.node("Clip", net.conv_norm(INPUT, (3, 32, 3), 2), *bounds), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for filters, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            y, wide = x, channels
            if filters != 16:
                wide = 6 * channels
                y = net.node("Clip", net.conv_norm(y, (channels, wide, 1)), *bounds)
            y = net.node("Clip", net.conv_norm(y, (wide, wide, 3), stride, groups=wide), *bounds)
            y = net.conv_norm(y, (wide, filters, 1))
            x, channels = net.node("Add", x, y) if filters == channels else y, filters
    x = net.node("Clip", net.conv_norm(x, (channels, 1280, 1)), *bounds)
    return net.finish(x, 1280, folder / "mobilenet_v2.onnx")


def shufflenet_v2(folder: Path) -> BenchmarkModel:
    """Ma et al., 2018: branches of 58, 116 and 232 channels, split and shuffled."""
    net = _Classifier()
    x, channels, side = net.stem(24, 3), 24, 56

    def separable(x: str, channels: int, filters: int, stride: int) -> str:
        x = net.conv_norm(x, (channels, channels, 3), stride, groups=channels)
        return net.relu(net.conv_norm(x, (channels, filters, 1)))

    for half, blocks in ((58, 4), (116, 8), (232, 4)):
        side //= 2
        for stride in [2] + [1] * (blocks - 1):
            if stride == 2:
                kept, changed = separable(x, channels, half, stride), x
            else:
                (kept, changed), channels = net.split(x, 2, axis=1), half
            changed = net.relu(net.conv_norm(changed, (channels, half, 1)))
            x = net.node("Concat", kept, separable(changed, half, half, stride), axis=1)
            x = net.transpose(net.reshape(x, 1, 2, half, side, side), 0, 2, 1, 3, 4)
            x, channels = net.reshape(x, 1, 2 * half, side, side), 2 * half
    x = net.relu(net.conv_norm(x, (channels, 1024, 1)))
    return net.finish(x, 1024, folder / "shufflenet_v2.onnx")


def densenet121(folder: Path) -> BenchmarkModel:
    """Huang et al., 2017: each layer reads the concatenation of all before it."""
    net = _Classifier()
    features, channels = [net.stem(64, 7)], 64

    def gathered() -> str:
        return net.relu(net.batch_norm(net.node("Concat", *features, axis=1), channels))

    for stage, layers in enumerate((6, 12, 24, 16)):
        if stage:
            x = net.conv(gathered(), channels, channels // 2, (1, 1))
            features = [net.node("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])]
            channels //= 2
        for _ in range(layers):
            x = net.relu(net.conv_norm(gathered(), (channels, 128, 1)))
            features.append(net.conv(x, 128, 32, (3, 3)))
            channels += 32
    return net.finish(gathered(), channels, folder / "densenet121.onnx")


def convnext_tiny(folder: Path) -> BenchmarkModel:
    """Liu et al., 2022: 7x7 depthwise windows, with LayerNorm and GELU between transposes."""
    net = _Classifier()

    def normalised(x: str, channels: int) -> str:
        return net.layer_norm(net.transpose(x, 0, 2, 3, 1), channels, 1e-6)

    def planar(x: str) -> str:
        return net.transpose(x, 0, 3, 1, 2)

    x, channels = planar(normalised(net.conv(INPUT, 3, 96, (4, 4), 4, bias=True), 96)), 96
    for stage, blocks in enumerate((3, 3, 9, 3)):
        if stage:
            x = net.conv(planar(normalised(x, channels)), channels, 2 * channels, (2, 2), 2)
            channels *= 2
        for _ in range(blocks):
            y = net.conv(x, channels, channels, (7, 7), groups=channels, bias=True)
            y = net.gelu(net.linear(normalised(y, channels), channels, 4 * channels))
            y = planar(net.linear(y, 4 * channels, channels))
            scale = net.reshape(net.parameter(None, "layer_scale", channels), channels, 1, 1)
            x = net.node("Add", x, net.node("Mul", scale, y))
    return net.finish(x, channels, folder / "convnext_tiny.onnx")


def unet(folder: Path) -> Path:
    """Ronneberger et al., 2015, at a quarter of its width, for sides that 8 divides."""
    net = _Classifier()

    def block(x: str, channels: int, filters: int) -> str:
        x = net.relu(net.conv_norm(x, (channels, filters, 3)))
        return net.relu(net.conv_norm(x, (filters, filters, 3)))

    x, skipped = block(INPUT, 3, 16), []
    for channels in (16, 32, 64):
        skipped.append((x, channels))
        x = net.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        x = block(x, channels, 2 * channels)
    for skip, channels in reversed(skipped):
        weights = net.parameter(None, "weight", 2 * channels, channels, 2, 2)
        x = net.node("ConvTranspose", x, weights, strides=[2, 2])
        x = block(net.node("Concat", skip, x, axis=1), 2 * channels, channels)
    return net.write(net.conv(x, 16, 2, (1, 1), bias=True), _ANY_IMAGES, folder / "unet.onnx")
