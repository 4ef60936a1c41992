"""The child process behind `uploads`: a question on standard input, the answer on its output."""

import resource
import sys

from tunery.arrays import describe_arrays, read_npz
from tunery.errors import InputError
from tunery.processes import end_with_parent
from tunery.types import JobError
from tunery_formats.onnx_files import read_onnx
from tunery_formats.uploads import Answer, Question

_BASE_MEMORY = 4 * 2**30
_MEMORY_PER_BYTE = 4


def _answer(question: Question) -> Answer:
    try:
        if question.kind == "model":
            return Answer(model=read_onnx(question.uploads))
        return Answer(
            arrays=[describe_arrays(read_npz(u.path, repr(u.name))) for u in question.uploads]
        )
    except InputError as error:
        return Answer(error=JobError.of(error))
    except MemoryError:
        message = "The upload unpacks to far more than its size. Send it uncompressed."
        return Answer(error=JobError.of(InputError("unreadable_upload", message)))


def main() -> None:
    end_with_parent()
    question = Question.model_validate_json(sys.stdin.buffer.read())
    size = sum(upload.path.stat().st_size for upload in question.uploads)
    cap = _BASE_MEMORY + _MEMORY_PER_BYTE * size
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    if ceiling == resource.RLIM_INFINITY or cap < ceiling:
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    sys.stdout.buffer.write(_answer(question).model_dump_json().encode())


if __name__ == "__main__":
    main()
