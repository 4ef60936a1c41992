"""The child process behind `uploads`: a request on standard input, the result on its output."""

import resource
import sys

from tunery.arrays import describe_npz
from tunery.documents import FixedTensor, JobError
from tunery.errors import InputError
from tunery_common.full_disk import tells_of_full_disk
from tunery_common.limits import Limits
from tunery_common.processes import end_with_parent
from tunery_formats.archives import checked_npz_size, unpacked
from tunery_formats.calibration.reading import read_calibration
from tunery_formats.confinement import Confinement, confine
from tunery_formats.model_files import read_model
from tunery_formats.uploads import ReadRequest, ReadResult, Upload

_BASE_MEMORY = 4 * 2**30
_MEMORY_PER_BYTE = 4


def _read(request: ReadRequest) -> ReadResult:
    try:
        _cap_memory(request.uploads)
        if request.folder and request.is_calibration:
            sets = read_calibration(request.uploads, request.folder, request.limits)
            return ReadResult(calibration=sets)
        if request.folder:
            files = unpacked(request.uploads, request.folder, request.limits)
            _cap_memory(files)
            return ReadResult(model=read_model(files, request.folder, request.limits))
        return ReadResult(arrays=[_arrays_in(upload, request.limits) for upload in request.uploads])
    except InputError as error:
        return ReadResult(error=JobError.of(error))
    except OSError as error:
        if not tells_of_full_disk(error):
            raise
        return ReadResult(is_disk_full=True)
    except MemoryError:
        message = "The upload unpacks to far more than its size. Send it uncompressed."
        return ReadResult(error=JobError.of(InputError("unreadable_upload", message)))


def _arrays_in(upload: Upload, limits: Limits) -> list[FixedTensor]:
    checked_npz_size(upload, limits)
    return describe_npz(upload.path, repr(upload.name))


def _cap_memory(files: list[Upload]) -> None:
    cap = _BASE_MEMORY + _MEMORY_PER_BYTE * sum(file.path.stat().st_size for file in files)
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    if ceiling == resource.RLIM_INFINITY or cap < ceiling:
        resource.setrlimit(resource.RLIMIT_AS, (cap, ceiling))


def main() -> None:
    end_with_parent()
    request = ReadRequest.model_validate_json(sys.stdin.buffer.read())
    confine(Confinement(request.folder, inputs=[upload.path for upload in request.uploads]))
    sys.stdout.buffer.write(_read(request).model_dump_json().encode())


if __name__ == "__main__":
    main()
