"""The samples of a job's form. A browser forgets chosen files when the form comes back to it."""

from collections.abc import Mapping
from typing import Self

from tunery.errors import InputError, some
from tunery_api.context import project, store
from tunery_api.ingestion import SampleFile, add_samples, ingest_sample_files
from tunery_api.multipart import Parts
from tunery_api.pages.forms import WHOLE_FORM, Form
from tunery_formats.uploads import Upload
from tunery_storage.job_rows import JobRow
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

    @classmethod
    def of(cls, form: Form) -> Self:
        """Those that the form names. It stores nothing."""
        (names, files), samples = _named(form.values), cls()
        for role in names.keys() - files.keys():
            form.refuse(role, _lost(names[role]))
        if names.keys() == files.keys():
            samples.names, samples._id = names, form.text("samples") if names else ""
        return samples

    def take(self, form: Form, parts: Parts) -> None:
        """Those that the form had, with its changes. What is sound outlasts another's error."""
        names, files = _named(form.values)
        names = {role: name for role, name in names.items() if f"remove_{role}" not in form}
        for role in names.keys() - files.keys() - parts.keys():
            form.refuse(role, _lost(names[role]))
        if parts.keys() - set(_ROLES):
            form.refuse(WHOLE_FORM, "A file came in a field that this form does not have.")
        for role in (role for role in _ROLES if role in parts):
            with form.checking(role):
                if parts[role][1:]:
                    raise _several(parts[role], role)
                (files[role],) = ingest_sample_files(parts[role])
                names[role] = _printable(parts[role][0].name.rpartition("/")[2])
        if kept := [role for role in _ROLES if role in names and role in files]:
            self._id = add_samples(*(files[role] for role in kept)).id
            self.names = {role: names[role] for role in kept}

    def for_job(self, form: Form) -> str | None:
        if self.names and SAMPLE_INPUTS not in self.names:
            form.refuse(
                SAMPLE_INPUTS,
                f"The outputs in {self.names[SAMPLE_OUTPUTS]!r} need the sample inputs that gave "
                "them. Choose those too, or remove the outputs.",
            )
        return self._id or None


def sample_values(job: JobRow) -> dict[str, str]:
    """The fields that carry its samples, whose file names are not stored."""
    if not (samples_id := job.request.samples):
        return {}
    stored = store().samples.find(project(), samples_id)
    roles = stored.files if stored else [SAMPLE_INPUTS]
    names = {f"{role}_name": f"the {role} of job {job.id[:8]}" for role in roles}
    return {"samples": samples_id, **names}


def _named(fields: Mapping[str, str]) -> tuple[dict[str, str], dict[str, SampleFile]]:
    """By role: the names in a form, and the files that are still stored."""
    names = {role: fields[f"{role}_name"] for role in _ROLES if fields.get(f"{role}_name")}
    samples_id = _printable(fields.get("samples", ""))
    if not names or (stored := store().samples.find(project(), samples_id)) is None:
        return names, {}
    described = {SAMPLE_INPUTS: stored.document.inputs, SAMPLE_OUTPUTS: stored.document.outputs}
    files = [SampleFile(stored.files[r], described[r] or []) for r in _ROLES if r in stored.files]
    return names, dict(zip(names, files, strict=False))


def _lost(name: str) -> str:
    return f"The service no longer has {name!r}. Choose the samples again."


def _several(uploads: list[Upload], role: str) -> InputError:
    return InputError(
        "invalid_samples",
        f"Cannot tell which of {some([upload.name for upload in uploads])} holds the sample "
        f"{role}, so none was taken. Choose the samples here, one file in each field.",
    )


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))[-_LONGEST_NAME:] or "?"
