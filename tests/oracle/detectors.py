"""Object detectors: GluonCV's, and the SSD of MXNet's own multi-box operators."""

import sys

from gluoncv import model_zoo
from mxnet import gluon, sym

from tests.oracle.cases import writing


class Pyramid(gluon.HybridBlock):
    def __init__(self, **_):
        super().__init__()
        self.fine, self.coarse = (gluon.nn.Conv2D(8, 3, 2, 1, activation="relu") for _ in range(2))

    def hybrid_forward(self, _, image):
        return [fine := self.fine(image), self.coarse(fine)]


def small_gluoncv_ssd(case):
    anchors = {"sizes": [6, 12, 20], "ratios": [[1, 2, 0.5]] * 2, "steps": [2, 4]}
    case.image(24, batch=2)
    classes, limits = ["a", "b", "c"], {"nms_topk": 60, "post_nms": 40, "anchor_alloc_size": 12}
    case.export(model_zoo.SSD(None, 24, Pyramid, None, classes=classes, **anchors, **limits))


def multi_box_ssd(case, size, classes):
    x, scores, offsets, anchors = case.image(size, batch=2), [], [], []

    def head(features, count):
        result = sym.Convolution(features, kernel=(3, 3), pad=(1, 1), num_filter=4 * count)
        return sym.Flatten(sym.transpose(result, axes=(0, 2, 3, 1)))

    for scale in (0.2, 0.5):
        x = sym.Convolution(x, kernel=(3, 3), stride=(4, 4), num_filter=8)
        x = sym.contrib.BatchNormWithReLU(x)
        features = sym.L2Normalization(x, mode="channel") * 8
        scores.append(head(features, classes + 1))
        offsets.append(head(features, 4))
        anchors.append(sym.contrib.MultiBoxPrior(x, sizes=(scale, scale + 0.1), ratios=(1, 2, 0.5)))
    by_class = sym.reshape(sym.concat(*scores), shape=(0, -1, classes + 1)).transpose((0, 2, 1))
    chances = sym.SoftmaxActivation(by_class, mode="channel")
    heads = chances, sym.concat(*offsets), sym.concat(*anchors)
    case.save(sym.contrib.MultiBoxDetection(*heads, name="detection", nms_topk=50))


if __name__ == "__main__":
    if "--full" in sys.argv:
        for name, size in [
            ("ssd_300_vgg16_atrous_voc", 300),
            ("ssd_512_mobilenet1.0_voc", 512),
            ("yolo3_mobilenet1.0_voc", 416),
        ]:
            with writing(name) as case:
                # Scores that saturate or repeat would leave the boxes' order to rounding.
                case.normal(1, 3, size, size, name="data")
                network = model_zoo.get_model(name, pretrained=False, pretrained_base=False)
                case.export(network, damped=["convpredictor", "yolooutput"])
    else:
        with writing("ssd_gluoncv") as case:
            small_gluoncv_ssd(case)
        with writing("ssd_multi_box") as case:
            multi_box_ssd(case, 23, 3)
