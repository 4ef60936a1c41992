"""The checkout, as a Git repository to install from."""

import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def snapshot(folder):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    run("git", "init", folder)
    # The checkout need not be a repository itself: a machine with no git gets it as an archive.
    checkout = f"--git-dir={folder}/.git", f"--work-tree={CHECKOUT}"
    listed = run("git", *checkout, "ls-files", "-z", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
    for step in (["add", "."], ["commit", "--no-verify", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *step)
    return folder
