"""Runs all of ONNX's node tests, and rewrites the tables of the manual's operator page."""

import json
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import onnx
import onnxruntime

from tests.conformance.node_tests import (
    CLOSE,
    KNOWN_FILE,
    PASSED,
    RANDOM,
    REFUSED,
    WRONG,
    node_tests,
)
from tunery_compiler.frontend.inline_functions import RANDOM_OPERATORS
from tunery_compiler.operators import CONVERTERS

PAGE = Path(__file__).parents[2] / "docs/operators.md"
MARK = "<!-- `make conformance` writes the rest of this page. -->\n"
VERDICTS = PASSED, CLOSE, RANDOM, REFUSED, WRONG  # From the best to the worst.


def run(name):
    test = node_tests()[name]
    return test.passes_on_onnxruntime(), *test.outcome()


def kind_of(schema):
    if schema.name in CONVERTERS or schema.name in ("Constant", "SequenceMap", *RANDOM_OPERATORS):
        return "yes"
    is_function = schema.has_function or schema.has_context_dependent_function
    return "as ONNX's function" if is_function else "no"


def table(*rows):
    header, *rest = ("| " + " | ".join(map(str, row)) + " |\n" for row in rows)
    return "".join([header, "| --- " * len(rows[0]) + "|\n", *rest])


def tables(results):
    totals, by_operator = defaultdict(Counter), defaultdict(Counter)
    for name, (is_reference, verdict, _) in results.items():
        totals[is_reference][verdict] += 1
        by_operator[node_tests()[name].operator][verdict] += 1
    groups = {f"That ONNX Runtime {onnxruntime.__version__} passes": True, "The others": False}
    summary = table(
        [f"Tests of ONNX {onnx.__version__}", "All", *map(str.capitalize, VERDICTS)],
        *(
            [title, totals[k].total(), *(totals[k][v] for v in VERDICTS)]
            for title, k in groups.items()
        ),
    )
    schemas = sorted((s for s in onnx.defs.get_all_schemas() if not s.domain), key=lambda s: s.name)
    counts = (by_operator[schema.name] for schema in schemas)
    operators = table(
        ["Operator", "Compiled", "Own tests passed"],
        *(
            [schema.name, kind_of(schema), f"{n[PASSED]} of {n.total()}" if n else ""]
            for schema, n in zip(schemas, counts, strict=True)
        ),
    )
    return f"\n{summary}\n{operators}", summary


def main():
    tests = node_tests()
    with ProcessPoolExecutor(mp_context=get_context("fork")) as pool:
        results = dict(zip(tests, pool.map(run, tests), strict=True))
    text, summary = tables(results)
    print(summary)
    rank = VERDICTS.index
    worse = {
        n: found for n, found in results.items() if rank(found[1]) > rank(tests[n].known_verdict)
    }
    for name, (_, verdict, reason) in worse.items():
        print(f"{name} was {tests[name].known_verdict}, and is now {verdict}: {reason}")
    if worse and "--accept" not in sys.argv:
        sys.exit("Nothing is rewritten. For tests that a new ONNX brings, run this with --accept.")
    known = {n: v for n, (_, v, _) in results.items() if v != PASSED and tests[n].has_plain_types}
    KNOWN_FILE.write_text(json.dumps(known, indent=1, sort_keys=True) + "\n")
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + text)


main()
