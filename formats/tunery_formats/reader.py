"""The child process behind `uploads`: a question on standard input, the answer on its output."""

import resource
import sys

from tunery.arrays import describe_arrays, read_npz
from tunery.errors import InputError
from tunery.processes import end_with_parent
from tunery.types import JobError
from tunery_formats.archives import unpacked
from tunery_formats.model_files import read_model
from tunery_formats.uploads import Answer, Question, Upload

_BASE_MEMORY = 4 * 2**30
_MEMORY_PER_BYTE = 4


def _answer(question: Question) -> Answer:
    try:
        _cap_memory(question.uploads)
        if question.folder:
            files = unpacked(question.uploads, question.folder)
            _cap_memory(files)
            return Answer(model=read_model(files, question.folder))
        return Answer(
            arrays=[describe_arrays(read_npz(u.path, repr(u.name))) for u in question.uploads]
        )
    except InputError as error:
        return Answer(error=JobError.of(error))
    except MemoryError:
        message = "The upload unpacks to far more than its size. Send it uncompressed."
        return Answer(error=JobError.of(InputError("unreadable_upload", message)))


def _cap_memory(files: list[Upload]) -> None:
    cap = _BASE_MEMORY + _MEMORY_PER_BYTE * sum(file.path.stat().st_size for file in files)
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    if ceiling == resource.RLIM_INFINITY or cap < ceiling:
        resource.setrlimit(resource.RLIMIT_AS, (cap, ceiling))


def main() -> None:
    end_with_parent()
    question = Question.model_validate_json(sys.stdin.buffer.read())
    sys.stdout.buffer.write(_answer(question).model_dump_json().encode())


if __name__ == "__main__":
    main()
