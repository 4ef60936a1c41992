"""What a result was checked against, in words, for a job's page and its report."""

from tunery.documents import Verification, describe_shapes


def verification_facts(verification: Verification) -> list[tuple[str, list[str]]]:
    """Each label with its lines. They are those of the worker's check, if that is all there is."""
    check = verification.host_check or verification
    result = "nothing compared" if check.compared_nothing else check.status.replace("_", " ")
    if verification.host_check:
        result += ", on the worker's CPU"
    elif verification.device:
        result += f", on the device at {verification.device}"
    inputs = "your samples" if check.inputs == "samples" else "generated"
    if check.inputs == "samples" and check.input_shapes[1:]:
        inputs += ", and generated ones at other shapes"
    error, spread = check.max_error, check.rounding_spread
    facts = {
        "Result": [result],
        "Checked against": [(check.reference or "").replace("onnxruntime", "ONNX Runtime")],
        "Inputs": [inputs],
        "Shapes": list(map(describe_shapes, check.input_shapes)),
        "Largest error": [f"{error:.1e} of the largest output" if error else "0" * (error == 0)],
        "Not checked": [check.gaps or ""],
        "Rounding": [f"alone moves the reference by {spread:.1e}"] if spread else [],
        "Notes": check.notes,
    }
    return [(label, [*filter(None, lines)]) for label, lines in facts.items() if any(lines)]
