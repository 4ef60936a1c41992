"""The pages in headless Chromium, against a real service and its worker."""

import os
import shutil
import tarfile
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.service import running_service
from tests.graphs import Graph
from tests.programs import needs
from tests.uploads import npz

DESKTOP, PHONE = {"width": 1200, "height": 800}, {"width": 360, "height": 700}
MARKUP = '"><img src=x onerror=alert(1)></title>{{7*7}}'
FILE_NAME = f"<b onclick=alert(1)>{'long' * 15}.onnx"

pytestmark = needs("chromium")
expect.set_options(timeout=120_000)


@pytest.fixture
def token(store):
    return store.tokens.create("vision", "writer", MARKUP)[1]


@pytest.fixture
def service(store, token, lab):
    lab.device()
    with running_service(store.settings.home, {"TUNERY_TARGETS": str(lab.targets_file())}) as own:
        yield own


@pytest.fixture
def page(service):
    """It fails the test on any dialog, error in the console, or request to another host."""
    complaints = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport=DESKTOP, base_url=service.url)
        page.on("dialog", complaints.append)
        page.on("pageerror", complaints.append)
        page.on("console", lambda said: "422" in said.text or complaints.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(service.url) or complaints.append(sent))
        yield page
    assert complaints == []


def look_over(page, name):
    """What must hold of every page."""
    page.wait_for_load_state()
    assert page.locator("h1").count() == 1 and page.locator("main img, [onclick]").count() == 0
    unlabelled = "all => all.filter(each => !each.labels.length).length"
    assert page.locator("input:not([type=hidden], [hidden]), select").evaluate_all(unlabelled) == 0
    for screen, size in {"phone": PHONE, "desktop": DESKTOP}.items():
        page.set_viewport_size(size)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], name
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{screen}.png"), full_page=True)


def tab_to(page, element):
    for _ in range(40):
        if element.evaluate("own => own === document.activeElement"):
            assert element.evaluate("own => getComputedStyle(own).outlineStyle") != "none"
            return
        page.keyboard.press("Tab")
    pytest.fail(f"The keyboard does not reach {element}.")


def follow(page, name):
    tab_to(
        page, page.get_by_role("link", name=name).or_(page.get_by_role("button", name=name)).first
    )
    with page.expect_navigation():
        page.keyboard.press("Enter")


def type_into(page, label, text):
    tab_to(page, page.get_by_label(label))
    page.keyboard.press("Control+A")
    page.keyboard.type(text)


def drop(page, files):
    script = """files => {
        const dataTransfer = new DataTransfer();
        for (const [name, bytes] of files) {
            dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        }
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
    }"""
    page.wait_for_load_state()
    page.evaluate(script, [[name, list(content)] for name, content in files.items()])


def upload(page, files):
    with page.expect_navigation():
        drop(page, files)


def test_a_model_with_markup_for_names_goes_from_a_drop_to_its_bundle_by_keyboard(page, token):
    graph = Graph()
    x = graph.input(MARKUP, [4, 16], declared=[MARKUP, 16])
    model = graph.model(graph.MatMul(x, graph.weights(16, 8), name=f"node{MARKUP}"))

    page.goto("/")
    look_over(page, "sign-in")
    type_into(page, "API token", token)
    follow(page, "Sign in")
    upload(page, {"notes.onnx": b"no model"})
    expect(page.get_by_role("alert")).to_contain_text("'notes.onnx' is not an ONNX model")
    upload(page, {FILE_NAME: model.SerializeToString()})

    expect(page.locator("h1")).to_have_text(FILE_NAME)
    expect(page.get_by_role("list", name="Inputs")).to_contain_text(
        f"{MARKUP} float32[{MARKUP}, 16]"
    )
    look_over(page, "model")
    type_into(page, f"Shape of {MARKUP}", "2..8,16")
    type_into(page, "Tuning budget", "2s")
    tab_to(page, page.get_by_text("Release it"))
    page.keyboard.press("Enter")
    tab_to(page, page.get_by_role("textbox", name="Release"))
    page.keyboard.type("fraud")
    type_into(page, "Highest latency", "60s")
    look_over(page, "model-with-release")
    tab_to(page, page.get_by_role("button", name="Compile"))
    with page.expect_navigation():
        page.keyboard.press("Enter")

    tab_to(page, cancel := page.get_by_role("button", name="Cancel"))
    look_over(page, "running")
    expect(page.locator("#log")).to_contain_text("Importing.")
    expect(cancel).to_be_focused(timeout=1000)  # So the page has changed in place.
    expect(page.locator("#state")).to_have_text("succeeded")
    expect(page.get_by_role("region", name="Inputs")).to_contain_text(f"[{MARKUP}=2..8, 16]")
    look_over(page, "job")
    tab_to(page, page.get_by_role("link", name="Download the bundle"))
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    with tarfile.open(download.value.path()) as bundle:
        assert "run.py" in bundle.getnames()

    job = page.url
    follow(page, "fraud@1")
    expect(page.locator("main")).to_contain_text("no earlier version")
    page.goto(job)
    follow(page, "Compile this model again")
    type_into(page, f"Shape of {MARKUP}", "2..8,16")
    type_into(page, "Tuning budget", "0")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.locator("#state")).to_have_text("succeeded")
    type_into(page, "Make it the next version of", "fraud")
    follow(page, "Promote")
    follow(page, "Return to version 1")
    expect(page.get_by_role("region", name="History")).to_contain_text("Rolled back from 2")
    look_over(page, "release")

    page.goto(job)
    follow(page, "Read the report")
    expect(page.locator("#kernels")).to_contain_text(f"node{MARKUP}")
    expect(page.locator("#latency")).to_contain_text("ONNX Runtime")
    look_over(page, "report")

    page.goto("/jobs")
    lists = {
        "Compile": FILE_NAME,
        "Jobs": FILE_NAME,
        "Releases": FILE_NAME,
        "Targets": "free 127.0.0.1",
        "Records": "depth 16",
    }
    for name, words in lists.items():
        follow(page, name)
        expect(page.locator("main")).to_contain_text(words)
        look_over(page, name.lower())
    follow(page, "Sign out")
    expect(page.get_by_label("API token")).to_be_visible()


def test_dropped_and_chosen_samples_outlast_an_error_and_decide_the_job(page, token):
    graph, name = Graph(), f"{FILE_NAME}.npz"
    y = graph.Relu(graph.input("x", [3, 16], declared=["n", 16]))
    model, inputs = graph.model(y).SerializeToString(), npz(**graph.values)
    wrong = {"name": "y.npz", "mimeType": "", "buffer": npz(**{y: graph.values["x"] - 5})}
    page.goto("/")
    type_into(page, "API token", token)
    follow(page, "Sign in")

    def submit(budget):
        type_into(page, "Tuning budget", budget)
        with page.expect_navigation():
            page.get_by_role("button", name="Compile").click()

    upload(page, {"m.onnx": model, name: inputs})
    expect(page.get_by_text(f"Using {name}")).to_be_visible()
    page.get_by_label("The outputs that they must give").set_input_files(wrong)
    submit("soon")
    expect(page.get_by_role("alert")).to_contain_text("no duration")
    for kept in (name, "y.npz"):
        expect(page.get_by_text(f"Using {kept}")).to_be_visible()
    look_over(page, "samples")
    drop(page, {f"{n}.npz": inputs for n in range(8)})
    assert page.get_by_label("Calibration data").evaluate("own => own.files.length") == 8
    page.get_by_label("Calibration data").set_input_files([])
    drop(page, {"other.npz": inputs})
    submit("later")
    expect(page.get_by_text("Using other.npz")).to_be_visible()
    submit("0")

    expect(page.locator("#state")).to_have_text("failed")
    expect(page.locator("main")).to_contain_text("disagrees with sample outputs")
