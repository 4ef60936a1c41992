"""RoiAlign moves to channels-last data, which the kernels before and behind it have too."""

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.operators.sampling import ALIGN_REGIONS


def lower_regions(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "RoiAlign"):
        data, regions, images = nodes.operands(node)
        if not (nodes.has_elements(data) and nodes.has_shape(regions)):
            continue
        rewrite, settings = Rewrite(node), {n: each.value for n, each in node.attributes.items()}
        if nodes.opset_of(node) < 16:
            settings["coordinate_transformation_mode"] = "output_half_pixel"
        cells = (settings.get(f"output_{side}", 1) for side in ("height", "width"))
        shape = nodes.shape(regions)[0], *cells, nodes.shape(data)[1]
        pixels = rewrite.transpose(data, (0, 2, 3, 1))
        result = rewrite.own(ALIGN_REGIONS, [pixels, regions, images], shape, **settings)
        rewrite.finish(rewrite.transpose(result, (0, 3, 1, 2)))
