"""Makes the records that ship with Tunery from files of `tunery records export`.

It keeps the best record of each workload on each kind of hardware. To add to the shipped records,
name their file as one of the inputs.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from tunery.errors import InputError
from tunery_common.record_files import as_text, read_entries
from tunery_common.records import Entry, Record, is_plan, pick_best, strongest
from tunery_compiler.tuning.similar import SHIPPED


def to_ship(entries: Iterable[Entry]) -> list[Record]:
    by_key: dict[str, list[Record]] = defaultdict(list)
    for entry in entries:
        if isinstance(entry, Record) and not is_plan(entry.key):
            by_key[entry.key].append(entry)
    best = (pick_best(strongest(by_key[key])) for key in sorted(by_key))
    return [
        record.settled([]).model_copy(update={"device": "shipped"}) for record in best if record
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=SHIPPED)
    options = parser.parse_args()
    try:
        records = to_ship(entry for file in options.files for entry in read_entries(file))
    except InputError as error:
        parser.error(error.message)
    options.output.write_text(as_text(records))
    print(f"{len(records)} records in {options.output}")


if __name__ == "__main__":
    main()
