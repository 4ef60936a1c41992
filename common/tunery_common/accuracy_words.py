"""A search for precisions in words, for the command, the job's log, the pages and the report."""

from collections import Counter
from collections.abc import Mapping

from tunery.documents import Accuracy, SearchProgress
from tunery.documents.accuracy import LayerPrecision
from tunery_common.quantities import in_digits

PRECISION_WORDS: dict[LayerPrecision, str] = {
    "int8": "int8 with calibrated scales",
    "int8_rows": "int8 with a run-time scale per row",
    "int8_weights": "int8 in the weights alone",
    "bfloat16": "bfloat16",
    "bfloat16_weights": "bfloat16 in the weights alone",
    "float32": "float32",
}


def error_in_digits(error: float) -> str:
    return f"{error:.3g}"


def describe_progress(progress: SearchProgress) -> str:
    total = f" of {progress.total}" if progress.total else ""
    return f"{progress.done}{total} {progress.unit}"


def describe_limit(accuracy: Accuracy) -> str:
    return f"the {'default ' * accuracy.limit_is_default}limit of {accuracy.limit:g}"


def describe_error(accuracy: Accuracy) -> str:
    count = accuracy.held_out_inputs
    measured = f", on {count} held-out input{'s' * (count > 1)}" if count else ""
    return f"{error_in_digits(accuracy.error)}, within {describe_limit(accuracy)}{measured}"


def describe_counts(counts: Mapping[LayerPrecision, int]) -> str:
    """As in "12 in int8 with calibrated scales, 2 in float32"."""
    return ", ".join(
        f"{counts[p]} in {words}" for p, words in PRECISION_WORDS.items() if counts.get(p)
    )


def describe_layers(accuracy: Accuracy) -> str:
    return describe_counts(Counter(layer.precision for layer in accuracy.layers))


def describe_gain(accuracy: Accuracy) -> str:
    how = "estimated for" if accuracy.times_are_estimates else "with"
    return f"{in_digits(accuracy.speedup)}x float32, {how} default kernels in both"


def describe_cut(accuracy: Accuracy) -> str | None:
    if accuracy.cut_short_at_s is None:
        return None
    return (
        f"The budget of {accuracy.cut_short_at_s:g} s cut the search short. "
        "A larger one may find a faster artifact."
    )


def accuracy_facts(accuracy: Accuracy) -> list[tuple[str, str]]:
    """Each with its label."""
    facts = [("Accuracy", f"error {describe_error(accuracy)}")]
    if accuracy.float32_reason:
        kept = "all in float32" if accuracy.layers else "as the file has them"  # Perhaps int8.
        facts.append(("Layers", f"{kept}. {accuracy.float32_reason}"))
    else:
        facts += [("Layers", describe_layers(accuracy)), ("Gain", describe_gain(accuracy))]
    if cut := describe_cut(accuracy):
        facts.append(("Search", cut))
    return facts
