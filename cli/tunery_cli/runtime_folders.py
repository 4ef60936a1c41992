"""Fills a cross target's runtime folder from TVM's wheels. Jobs themselves download nothing."""

import importlib.util
import json
import platform
import shutil
import subprocess
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from tunery.errors import InputError, TuneryError, last_line, writing_to
from tunery.placing import staged
from tunery_common import runtimes
from tunery_common.hardware import Hardware
from tunery_common.processes import module_command
from tunery_common.settings import Settings
from tunery_common.targets import unknown_target
from tunery_common.versions import ffi_version, tvm_version
from tunery_storage.privacy import prepare_home

_ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
_ELF_MACHINE_AT = 18
_LEFT_PACKED = "libtvm_compiler.so"  # It is most of the wheel.


def fill_runtime_folder(settings: Settings, name: str, wheels: Sequence[Path]) -> str:
    """Returns what was done."""
    if (target := settings.targets.get(name)) is None:
        raise unknown_target(name, settings.targets)
    hardware = target.hardware
    if not runtimes.is_published(hardware):
        message = f"TVM publishes no runtime for {name!r}. Build one, as docs/bundle.md says."
        raise InputError("runtime_missing", message)
    if hardware.machine == platform.machine() and not target.setup.runtime:
        return f"Bundles for {name} take the runtime that is installed here. No folder is needed."
    if not target.setup.runtime:
        prepare_home(settings)
    folder = target.setup.runtime or runtimes.default_folder(hardware, settings.home)
    with tempfile.TemporaryDirectory(prefix="tunery-") as scratch:
        site = Path(scratch, "site")
        for wheel in wheels or _download(hardware, Path(scratch)):
            _unpack(wheel, site)
        files = _checked(site, hardware)
        with writing_to(folder), staged(folder, is_whole=False, last=runtimes.STAMP) as staging:
            for place, path in files.items():
                (staging / place).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, staging / place)
            (staging / runtimes.STAMP).write_text(json.dumps(runtimes.stamp(hardware)))
    return f"{folder} has the runtime for {hardware.triple}. Restart any workers that are running."


def _versions() -> dict[str, str]:
    return {"apache_tvm": tvm_version(), "apache_tvm_ffi": ffi_version()}


def _download(hardware: Hardware, folder: Path) -> list[Path]:
    """Through pip, and so from the index that pip is set to use."""
    arguments = ["download", "--no-deps", "--only-binary=:all:", "--python-version=3.12"]
    arguments += [f"--platform=manylinux_2_28_{hardware.machine}"]
    arguments += [f"{name}=={version}" for name, version in _versions().items()]
    pip = module_command("pip") if importlib.util.find_spec("pip") else ["pip"]
    if not shutil.which(pip[0]):
        message = f"There is no pip. Run `pip {' '.join(arguments)}` elsewhere, and use --wheel."
        raise TuneryError("runtime_missing", message)
    command = [*pip, *arguments, "--quiet", "--disable-pip-version-check", f"--dest={folder}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise TuneryError("runtime_missing", f"pip found no wheels: {last_line(done.stderr)}")
    return list(folder.glob("*.whl"))


def _unpack(wheel: Path, site: Path) -> None:
    try:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site, [n for n in archive.namelist() if _LEFT_PACKED not in n])
    except zipfile.BadZipFile as error:
        raise InputError("runtime_missing", f"{wheel} is no wheel: {error}.") from error


def _checked(site: Path, hardware: Hardware) -> runtimes.RuntimeFiles:
    for name, version in _versions().items():
        if not (site / f"{name}-{version}.dist-info").is_dir():
            raise InputError("runtime_missing", f"The wheel of {name} {version} is not among them.")
    files = runtimes.in_packages({site})
    for name, path in files.items():
        if (
            name.endswith(".so")
            and path.read_bytes()[_ELF_MACHINE_AT] != _ELF_MACHINES[hardware.machine]
        ):
            raise InputError("runtime_missing", f"Their {path.name} is not for {hardware.machine}.")
    return files
