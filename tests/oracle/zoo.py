"""Each family of Gluon's vision zoo. Without `--full` its layers are narrowed, to keep it small."""

import json
import sys

import mxnet as mx
from mxnet.gluon.model_zoo import vision

from tests.oracle.cases import writing

# The smallest image that each takes, and a number that divides all its layers' widths.
_FAMILIES = {
    "alexnet": (67, 32),
    "densenet121": (224, 16),
    "inceptionv3": (299, 16),
    "mobilenet1.0": (33, 8),
    "mobilenetv2_1.0": (33, 8),
    "resnet18_v1": (33, 16),
    "resnet50_v2": (33, 16),
    "squeezenet1.1": (224, 8),
    "vgg11_bn": (32, 32),
}
_ALSO_IN_FULL = ["resnet18_v2", "resnet50_v1", "squeezenet1.0", "vgg16"]


def narrowed(symbol, divisor):
    document = json.loads(symbol.tojson())
    for node in document["nodes"]:
        attributes = node.get("attrs", {})
        attributes.pop("__shape__", None)
        for name in attributes.keys() & {"num_filter", "num_group", "num_hidden"}:
            attributes[name] = str(max(int(attributes[name]) // divisor, 1))
    return mx.sym.load_json(json.dumps(document))


if __name__ == "__main__":
    if "--full" in sys.argv:
        for name in (*_FAMILIES, *_ALSO_IN_FULL):
            with writing(f"zoo_{name}") as case:
                case.image(299 if name == "inceptionv3" else 224)
                case.export(vision.get_model(name))
    else:
        for name, (size, divisor) in _FAMILIES.items():
            with writing(f"zoo_{name}") as case:
                network = vision.get_model(name, classes=10 * divisor)
                case.save(narrowed(network(case.image(size)), divisor))
