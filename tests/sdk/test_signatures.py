"""Each call takes its arguments as docs/python.md shows them: in that order, or by those names."""

import inspect
import operator

import pytest

import tunery

POSITIONAL = {
    "load": "directory",
    "CompiledModel.run": "self inputs",
    "CompiledModel.profile": "self inputs",
    "Gates.check": "self job",
    "Client": "server",
    "Client.upload_samples": "self inputs outputs",
    "Client.upload_calibration": "self path",
    "Client.upload_pin": "self records",
    "Client.submit": "self request idempotency_key",
    "Client.job": "self id",
    "Client.cancel": "self id",
    "Client.wait": "self id on_progress timeout_s",
    "Client.jobs": "self state",
    "Client.logs": "self id",
    "Client.artifacts": "self id",
    "Client.download": "self id directory only on_progress",
    "Client.delete_job": "self id",
    "Client.delete_model": "self id",
    "Client.export_records": "self file",
}
BY_NAME = {
    "Client": "token retry_s",
    "Client.compile": "output calibration gates on_progress timeout_s",
    "Client.upload_model": "on_progress",
    "Client.import_records": "pool",
}


def signature_of(call):
    return inspect.signature(operator.attrgetter(call)(tunery))


@pytest.mark.parametrize("call", POSITIONAL)
def test_arguments_go_by_position_or_by_name(call):
    signature, names = signature_of(call), POSITIONAL[call].split()
    by_name = {name: name for name in names}
    assert signature.bind(*names).arguments == signature.bind(**by_name).arguments == by_name


@pytest.mark.parametrize("call", BY_NAME)
def test_options_go_by_name(call):
    by_name = {name: name for name in BY_NAME[call].split()}
    assert signature_of(call).bind_partial(**by_name).arguments == by_name
