"""Exports torchvision's Faster R-CNN and Mask R-CNN, each beside inputs for it.

Their weights are seeded, not trained. It runs in an environment of its own: see
`make pytorch-models`. Names after the folder choose among the models.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torchvision.models import detection, resnet
from torchvision.models.detection import backbone_utils, faster_rcnn, mask_rcnn, rpn
from torchvision.ops import MultiScaleRoIAlign

_CLASSES = 5
_DETECTIONS = 10  # At most, in the image that is saved.
_FIELDS = ("boxes", "labels", "scores", "masks")


class Detections(torch.nn.Module):
    """Of one image, as a tuple."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        (found,) = self.model([image])
        return tuple(found[field] for field in _FIELDS if field in found)


def _tiny_parts():
    """A pyramid of two levels, and narrow heads."""
    layers = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 4, stride=4), torch.nn.Conv2d(8, 16, 3, stride=2, padding=1)
    )
    return {
        "backbone": backbone_utils.BackboneWithFPN(layers, {"0": "0", "1": "1"}, [8, 16], 16),
        "rpn_anchor_generator": rpn.AnchorGenerator(((16,), (32,), (64,)), ((0.5, 1, 2),) * 3),
        "box_roi_pool": MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=32, canonical_level=3),
        "box_head": faster_rcnn.TwoMLPHead(16 * 3 * 3, 32),
        "box_predictor": faster_rcnn.FastRCNNPredictor(32, _CLASSES),
        "min_size": 64,
        "max_size": 96,
        "rpn_post_nms_top_n_test": 50,
    }


def tiny_faster_rcnn():
    return detection.FasterRCNN(**_tiny_parts())


def tiny_mask_rcnn():
    return detection.MaskRCNN(
        **_tiny_parts(),
        mask_roi_pool=MultiScaleRoIAlign(["0", "1"], 6, 2, canonical_scale=32, canonical_level=3),
        mask_head=mask_rcnn.MaskRCNNHeads(16, (16,), 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(16, 16, _CLASSES),
    )


_RESNET = {
    "weights_backbone": None,
    "num_classes": _CLASSES,
    "min_size": 224,
    "max_size": 320,
    "rpn_post_nms_top_n_test": 200,
}


def faster_rcnn_resnet50():
    return detection.fasterrcnn_resnet50_fpn(**_RESNET)


def mask_rcnn_resnet50():
    return detection.maskrcnn_resnet50_fpn(**_RESNET)


MODELS = [tiny_faster_rcnn, tiny_mask_rcnn, faster_rcnn_resnet50, mask_rcnn_resnet50]


def _calibrate(model, image):
    """Spreads the scores, so that no rounding reorders them, and puts the threshold among them."""
    for layer in model.backbone.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
        # Untrained branches at full strength magnify a rounding a thousand times.
        if isinstance(layer, resnet.Bottleneck):
            layer.bn3.weight.fill_(0.2)
    model.backbone.train()(model.transform.eval()([image])[0].tensors)
    model.eval()
    model.rpn.head.cls_logits.weight *= 10
    model.roi_heads.box_predictor.cls_score.weight *= 5
    model.roi_heads.score_thresh = 0.0
    scores = model([image])[0]["scores"]
    model.roi_heads.score_thresh = scores[_DETECTIONS - 1 : _DETECTIONS + 1].mean().item()


def export(model, folder):
    """With an open height and width. Only the TorchScript exporter takes these models."""
    folder.mkdir(parents=True, exist_ok=True)
    side = model.transform.min_size[0]
    image = torch.rand(3, side, side * 5 // 4)
    with torch.no_grad():
        _calibrate(model, image)
    outputs = list(_FIELDS[: 3 + model.roi_heads.has_mask()])
    axes = {"image": {1: "height", 2: "width"}} | {name: {0: "detections"} for name in outputs}
    options = {"input_names": ["image"], "output_names": outputs, "dynamic_axes": axes}
    wrapped = Detections(model).eval()
    torch.onnx.export(wrapped, (image,), folder / "model.onnx", dynamo=False, **options)
    np.savez(folder / "inputs.npz", image=image.numpy())


if __name__ == "__main__":
    for recipe in MODELS:
        destination = Path(sys.argv[1], recipe.__name__)
        is_chosen = recipe.__name__ in sys.argv[2:] or not sys.argv[2:]
        if is_chosen and not (destination / "inputs.npz").exists():
            torch.manual_seed(0)
            export(recipe(), destination)
