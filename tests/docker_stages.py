"""Follows a Dockerfile with no Docker engine: a folder stands for the image's root."""

import json
import os
import re
import shutil
import string
import subprocess
import sys
from pathlib import Path

# How this machine reaches packages.
_NETWORK = ("PIP_", "UV_", "SSL_", "REQUESTS_", "CURL_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


class Image:
    """Its stages share the one root. `base`, which needs a real root, is left out."""

    def __init__(self, checkout, root, ports):
        self.root, self.context, self._ports, self._done = root, root / "context", ports, {"base"}
        text = (checkout / "Dockerfile").read_text().replace("\\\n", "")
        self.stages = {}
        for word, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
            if word == "FROM":
                parent, _, name = rest.partition(" AS ")
                steps = self.stages[name] = [("FROM", parent)]
            else:
                steps.append((word, self.here(rest)))
        for name in re.findall(r"^!(.*)", (checkout / ".dockerignore").read_text(), re.MULTILINE):
            _copy(checkout / name, self.context / name)
        (root / "bin").mkdir()
        (root / "bin/python").symlink_to(Path(sys.executable).resolve())
        for name in ("sh", "mkdir"):  # And no compiler.
            (root / "bin" / name).symlink_to(shutil.which(name))

    def here(self, text):
        """With this folder's paths, and on loopback with the test's own ports."""
        text = re.sub(r"(?<![\w/.])/(opt|src|data)\b", lambda at: f"{self.root}{at[0]}", text)
        text = re.sub(r"\b(8000|9000)\b", lambda port: str(self._ports[port[0]]), text)
        return text.replace("0.0.0.0", "127.0.0.1").replace("//minio:", "//127.0.0.1:")

    def build(self, stage, **arguments):
        if stage in self._done:
            return
        self._done.add(stage)
        variables = {k: v for k, v in os.environ.items() if k.upper().startswith(_NETWORK)}
        variables |= {"PATH": f"{self.root / 'bin'}:{os.defpath}", "HOME": str(Path.home())}
        for word, rest in self.stages[stage]:
            if word == "FROM":
                self.build(rest, **arguments)
            elif word == "ARG":
                name, _, default = rest.partition("=")
                variables[name] = arguments.get(name, default)
            elif word == "WORKDIR":
                Path(rest).mkdir(exist_ok=True)
            elif word == "COPY" and rest.startswith("--from="):
                self.build(rest.split()[0].removeprefix("--from="), **arguments)
            elif word == "COPY":
                source = rest.removesuffix(" ./")
                _copy(self.context / source, self.root / "src" / Path(source).name)
            elif word == "RUN":
                subprocess.run(rest, shell=True, check=True, cwd=self.root / "src", env=variables)

    def setting(self, stage, word):
        return dict(self.stages[stage])[word]

    def command(self, stage, word):
        return json.loads(re.search(r"\[.*", self.setting(stage, word))[0])

    def environment(self, stage):
        text = string.Template(self.setting(stage, "ENV")).substitute(PATH=self.root / "bin")
        return dict(pair.split("=") for pair in text.split()) | {"HOME": str(self.root)}


def _copy(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, destination, ignore=ignored, dirs_exist_ok=True)
    else:
        shutil.copy(source, destination)
