"""The child process behind `uploads`: a question on standard input, the answer on its output."""

import contextlib
import resource
import sys
import zipfile

from tunery.arrays import NPZ_DAMAGE, describe_npz
from tunery.documents import FixedTensor, JobError
from tunery.errors import InputError
from tunery_common.full_disk import tells_of_full_disk
from tunery_common.limits import Limits
from tunery_common.processes import end_with_parent
from tunery_formats.archives import unpacked
from tunery_formats.confinement import Confinement, confine
from tunery_formats.model_files import read_model
from tunery_formats.uploads import Answer, Question, Upload

_BASE_MEMORY = 4 * 2**30
_MEMORY_PER_BYTE = 4


def _answer(question: Question) -> Answer:
    try:
        _cap_memory(question.uploads)
        if question.folder:
            files = unpacked(question.uploads, question.folder, question.limits)
            _cap_memory(files)
            return Answer(model=read_model(files, question.folder, question.limits))
        return Answer(arrays=[_arrays_in(upload, question.limits) for upload in question.uploads])
    except InputError as error:
        return Answer(error=JobError.of(error))
    except OSError as error:
        if not tells_of_full_disk(error):
            raise
        return Answer(is_disk_full=True)
    except MemoryError:
        message = "The upload unpacks to far more than its size. Send it uncompressed."
        return Answer(error=JobError.of(InputError("unreadable_upload", message)))


def _arrays_in(upload: Upload, limits: Limits) -> list[FixedTensor]:
    with contextlib.suppress(*NPZ_DAMAGE), zipfile.ZipFile(upload.path) as archive:
        sizes = [member.file_size for member in archive.infolist()]
        limits.check("archive_members", len(sizes), f"{upload.name!r} has too many arrays")
        limits.check("unpacked_bytes", sum(sizes), f"{upload.name!r} is too large unpacked")
    return describe_npz(upload.path, repr(upload.name))


def _cap_memory(files: list[Upload]) -> None:
    cap = _BASE_MEMORY + _MEMORY_PER_BYTE * sum(file.path.stat().st_size for file in files)
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    if ceiling == resource.RLIM_INFINITY or cap < ceiling:
        resource.setrlimit(resource.RLIMIT_AS, (cap, ceiling))


def main() -> None:
    end_with_parent()
    question = Question.model_validate_json(sys.stdin.buffer.read())
    confine(Confinement(question.folder, inputs=[upload.path for upload in question.uploads]))
    sys.stdout.buffer.write(_answer(question).model_dump_json().encode())


if __name__ == "__main__":
    main()
