"""The samples of a job's form. A browser forgets chosen files when the form comes back to it."""

from collections.abc import Mapping

from tunery.errors import InputError, quoted, some
from tunery_api.context import project, store
from tunery_api.ingestion import SampleFile, add_samples, ingest_sample_files
from tunery_api.multipart import Parts, wrong_parts
from tunery_formats.uploads import Upload
from tunery_storage.uploads import SAMPLE_INPUTS, SAMPLE_OUTPUTS

_ROLES = (SAMPLE_INPUTS, SAMPLE_OUTPUTS)
_LONGEST_NAME = 200


class FormSamples:
    """They are stored as they arrive. The form carries their id, and the names of their files.

    Outputs that still lack their inputs are stored in the inputs' place.
    """

    def __init__(self) -> None:
        self.names: dict[str, str] = {}  # By role.
        self._id = ""

    @property
    def fields(self) -> dict[str, str]:
        named = {f"{role}_name": name for role, name in self.names.items()}
        return {"samples": self._id, **named} if named else {}

    def look_up(self, fields: Mapping[str, str]) -> None:
        """Those that `fields` name. It stores nothing."""
        names, files = _named(fields)
        if lost := [name for role, name in names.items() if role not in files]:
            raise _lost(lost)
        self.names, self._id = names, fields.get("samples", "")

    def take(self, fields: Mapping[str, str], parts: Parts) -> None:
        """Those that the form had, with its changes. It keeps what is sound before it raises."""
        (names, files), errors = _named(fields), list[InputError]()
        for role in [role for role in names if f"remove_{role}" in fields]:
            del names[role]
        if lost := [names[role] for role in names if role not in files and role not in parts]:
            errors.append(_lost(lost))
        for role, uploads in parts.items():
            try:
                if role not in _ROLES:
                    raise wrong_parts(parts, "parts named 'inputs' and 'outputs'")
                if uploads[1:]:
                    raise _several(uploads, role)
                (files[role],) = ingest_sample_files(uploads)
                names[role] = _printable(uploads[0].name)
            except InputError as error:
                errors.append(error)
        if kept := [role for role in _ROLES if role in names and role in files]:
            self._id = add_samples(*(files[role] for role in kept)).id
            self.names = {role: names[role] for role in kept}
        if errors:
            raise InputError(errors[0].code, " ".join(error.message for error in errors))

    def for_job(self) -> str | None:
        if self.names and SAMPLE_INPUTS not in self.names:
            raise InputError(
                "invalid_samples",
                f"The outputs in {self.names[SAMPLE_OUTPUTS]!r} need the sample inputs that gave "
                "them. Choose those too, or remove the outputs.",
            )
        return self._id or None


def _named(fields: Mapping[str, str]) -> tuple[dict[str, str], dict[str, SampleFile]]:
    """By role: the names in a form, and the files that are still stored."""
    names = {role: fields[f"{role}_name"] for role in _ROLES if fields.get(f"{role}_name")}
    samples_id = _printable(fields.get("samples", ""))
    if not names or (stored := store().samples.find(project(), samples_id)) is None:
        return names, {}
    described = {SAMPLE_INPUTS: stored.document.inputs, SAMPLE_OUTPUTS: stored.document.outputs}
    files = [SampleFile(stored.files[r], described[r] or []) for r in _ROLES if r in stored.files]
    return names, dict(zip(names, files, strict=False))


def _lost(names: list[str]) -> InputError:
    message = f"The service no longer has {quoted(names)}. Choose the samples again."
    return InputError("samples_not_found", message)


def _several(uploads: list[Upload], role: str) -> InputError:
    return InputError(
        "invalid_samples",
        f"Cannot tell which of {some([upload.name for upload in uploads])} holds the sample "
        f"{role}, so none was taken. Choose the samples below, one file in each field.",
    )


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))[-_LONGEST_NAME:] or "?"
