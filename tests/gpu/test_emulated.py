import os
import subprocess
import sys
from pathlib import Path

from tests.emulator import emulated_gpu


def test_the_gpu_tests_pass_on_an_emulated_gpu(tmp_path):
    tests = Path(__file__).with_name("test_cuda.py")
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'tests'}", tests]
    environment = os.environ | emulated_gpu(tmp_path)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout
