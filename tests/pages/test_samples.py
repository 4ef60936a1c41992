"""Samples that come with a model or a form are the job's, whatever errors come between."""

import hashlib
import io
import re
from html import unescape

import numpy as np
import pytest

from tests.graphs import Graph
from tests.pages.test_forms import send, signed_in
from tests.uploads import npz, zipped

GRAPH = Graph()
MODEL = GRAPH.model(GRAPH.Relu(GRAPH.input("x", [2, 4], declared=["n", 4]), output="y"))
FILES = {
    "m.onnx": MODEL.SerializeToString(),
    "m.zip": zipped({"m.onnx": MODEL.SerializeToString()}),
    "x.npz": npz(x=np.ones((3, 4), np.float32)),
    "<i>é.NPZ": npz(x=np.zeros((3, 4), np.float32)),
    "y.npz": npz(y=np.ones((3, 4), np.float32)),
    "bad.npz": b"no zip",
    "._x.npz": b"attributes",
}


class Visit:
    """It sends the hidden fields of the page that it is on, as a browser does."""

    def __init__(self, store, *names):
        self.store, self.browser = store, signed_in(store)
        self._land(send(self.browser, "/models", file=[self._file(name) for name in names]))

    def submit(self, inputs="", outputs="", **fields):
        hidden = re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', self.page)
        data = {name: unescape(value) for name, value in hidden} | fields
        data |= {"inputs": self._file(inputs), "outputs": self._file(outputs)}
        route = re.search(r'action="(/models/\w+/jobs)"', self.page)[1]
        self._land(self.browser.post(route, data=data))
        return self

    @property
    def shown(self):
        return list(map(unescape, re.findall(r"Using <strong><bdi>([^<]*)</bdi>", self.page)))

    @property
    def error(self):
        return unescape("".join(re.findall(r'role="alert">(.*?)</p>', self.page)))

    @property
    def used(self):
        """The names of the job's samples, by their stored bytes."""
        job = self.store.jobs.get("p", self.place.removeprefix("/jobs/"))
        names = {hashlib.sha256(content).hexdigest(): name for name, content in FILES.items()}
        files = (
            self.store.samples.get("p", job.request.samples).files if job.request.samples else {}
        )
        return {role: names[blob.sha256] for role, blob in files.items()}

    def _file(self, name):
        return io.BytesIO(FILES.get(name, b"")), name

    def _land(self, answer):
        self.status, self.place = answer.status_code, answer.location
        self.page = (self.browser.get(self.place) if self.place else answer).text


@pytest.mark.parametrize("model", ["m.onnx", "m.zip"])
def test_an_npz_with_the_model_is_its_samples_and_fixes_its_shape(model, store):
    visit = Visit(store, "x.npz", model, "._x.npz")
    assert visit.shown == ["x.npz"] and "<details open>" in visit.page
    assert visit.submit().used == {"inputs": "x.npz"}
    assert Visit(store, model).shown == []


def test_the_form_keeps_sizes_open_and_the_jobs_page_shows_them(store):
    visit = Visit(store, "m.onnx", "x.npz").submit(open="on", target="cuda-sm80")
    assert "A GPU needs fixed sizes" in visit.error and "--" not in visit.error
    assert 'name="open" type="checkbox" checked' in visit.page
    assert "float32[n, 4]</code></td><td><code>[3, 4]" in visit.submit(open="on").page
    page = Visit(store, "m.onnx").submit(shape0="1,4\uff1b 2..8, 4; ").page
    assert "float32[1, 4]" in page and "float32[n=2..8, 4]</code></td><td><code>[2, 4]" in page


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["x.npz", "y.npz"], "Cannot tell which of 'x.npz', 'y.npz' holds the sample inputs"),
        (["bad.npz"], "'bad.npz' is not an .npz file"),
    ],
)
def test_several_or_bad_ones_are_named_and_the_model_is_kept(names, words, store):
    visit = Visit(store, "m.onnx", *names)
    assert (visit.status, visit.shown) == (422, []) and words in visit.error
    assert visit.submit("x.npz", "y.npz").used == {"inputs": "x.npz", "outputs": "y.npz"}
    assert "Add the model's files" in Visit(store, *names).error


def test_they_outlast_every_kind_of_error(open_store):
    store = open_store(TUNERY_MAX_QUEUED_JOBS="1")
    waiting = Visit(store, "m.onnx").submit(shape0="1,4").place
    visit = Visit(store, "m.onnx").submit("<i>é.NPZ", "y.npz", budget="soon")
    for fields, words in [
        ({"threads": "many"}, "no number"),
        ({"target": "mars"}, "no target"),
        ({"shape0": "5,4"}, "but the job asks for"),
        ({"outputs": "bad.npz"}, "'bad.npz' is not"),
        ({}, "queued jobs"),
    ]:
        assert words in visit.submit(**fields).error and visit.shown == ["<i>é.NPZ", "y.npz"]
    store.jobs.cancel("p", waiting.removeprefix("/jobs/"))
    assert visit.submit().used == {"inputs": "<i>é.NPZ", "outputs": "y.npz"}


def test_each_is_kept_replaced_or_removed_by_itself(store):
    visit = Visit(store, "m.onnx").submit("bad.npz", "y.npz")
    assert "'bad.npz'" in visit.error and visit.shown == ["y.npz"]
    assert "'y.npz' need the sample inputs" in visit.submit(shape0="3,4").error
    assert visit.submit("x.npz", budget="?").shown == ["x.npz", "y.npz"]
    both = visit.page
    for changes, used in [
        ({"inputs": "<i>é.NPZ"}, {"inputs": "<i>é.NPZ", "outputs": "y.npz"}),
        ({"remove_outputs": "on"}, {"inputs": "x.npz"}),
        ({"remove_outputs": "on", "remove_inputs": "on", "shape0": "1,4"}, {}),
    ]:
        visit.page = both
        assert visit.submit(**changes).used == used


def test_samples_that_are_gone_or_another_projects_stop_the_form(store):
    visit = Visit(store, "m.onnx", "x.npz")
    samples_id = re.search(r"samples=(\w+)", place := visit.place)[1]
    other = signed_in(store, "other")
    send(other, "/models", file=(io.BytesIO(FILES["m.onnx"]), "m.onnx"))
    assert "no longer has" in other.get(place).text

    store.samples.delete("p", samples_id)

    assert "no longer has 'x.npz'" in visit.submit(shape0="3,4").error
    assert (visit.status, visit.shown, store.jobs.count_queued("p")) == (422, [], 0)
