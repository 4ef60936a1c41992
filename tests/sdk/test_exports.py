import ast
import inspect
import subprocess
import sys

import pytest

import tunery

HEAVY = {"httpx", "numpy", "pydantic", "pydantic_settings", "tvm", "tvm_ffi"}


def test_type_checkers_see_the_names_that_programs_get():
    nodes = ast.walk(ast.parse(inspect.getsource(tunery)))
    seen = {node.asname for node in nodes if isinstance(node, ast.alias) and node.asname}
    assert {*seen, "__version__"} == set(tunery.__all__) == set(dir(tunery))


@pytest.mark.parametrize(
    "script", ["from tunery import JobFailedError, TuneryError", "import tunery_cli.main"]
)
def test_the_errors_and_the_commands_help_import_nothing_of_weight(script):
    command = [sys.executable, "-c", f"{script}; import sys; print(*sys.modules)"]
    assert not HEAVY & set(subprocess.check_output(command, text=True).split())
