"""The pages in headless Chromium, against a real service and its worker."""

import hashlib
import os
import re
import secrets
import shutil
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.service import running_service
from tests.commands import wait_for
from tests.devices import Lab
from tests.graphs import Graph
from tests.programs import needs
from tests.stored import HARDWARE, new_job
from tests.uploads import npz
from tunery_common.settings import Settings
from tunery_storage.store import Store

DESKTOP, PHONE = {"width": 1200, "height": 800}, {"width": 360, "height": 700}
MARKUP = '"><img src=x onerror=alert(1)></title>{{7*7}}'
FILE_NAME = f"<b onclick=alert(1)>{'long' * 15}.onnx"
# What the tests bring about. The last is the report's sandbox, which stops Playwright's listeners.
REFUSED = "status of (403|404|422|502)|ERR_INTERNET_DISCONNECTED|Blocked script .*/report'"

pytestmark = needs("chromium")
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNERY_HOME", str(tmp_path_factory.mktemp("service") / "home"))
        store = Store(Settings.from_environment())
    yield store
    store.database.close()


@pytest.fixture(scope="module")
def service(store, shared_tracker, tmp_path_factory):
    store.tokens.create("another", "reader")
    with Lab(tmp_path_factory.mktemp("lab"), shared_tracker) as lab:
        lab.device()
        settings = {"TUNERY_TARGETS": str(lab.targets_file()), "TUNERY_MAX_UPLOAD_BYTES": "1MiB"}
        with running_service(store.settings.home, settings) as own:
            yield own


@pytest.fixture(scope="module")
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def project():
    """The tests share a service, so each has its own."""
    return f"vision-{secrets.token_hex(2)}"


@pytest.fixture
def token(store, project):
    return store.tokens.create(project, "writer", MARKUP)[1]


@pytest.fixture
def page(request, service, chromium):
    """It fails the test on any dialog, error in the console, or request to another host."""
    complaints, options = [], getattr(request, "param", {})
    with chromium.new_context(viewport=DESKTOP, base_url=service.url, **options) as context:
        page = context.new_page()
        page.on("dialog", complaints.append)
        page.on("pageerror", complaints.append)
        page.on(
            "console", lambda said: re.search(REFUSED, said.text) or complaints.append(said.text)
        )
        page.on("request", lambda sent: sent.url.startswith(service.url) or complaints.append(sent))
        yield page
    assert complaints == []


def sign_in(page, token):
    page.goto("/sign-in")
    page.get_by_label("API token").fill(token)
    press(page, "Sign in")


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name).click()


def small_model():
    graph = Graph()
    x = graph.input("x", [1, 8, 6, 6])
    return graph.model(graph.Relu(graph.Conv(x, graph.weights(16, 8, 3, 3))))


def drop_folder(page, folder):
    """As the desktop does it, since a script cannot make a folder's entry."""
    page.wait_for_load_state()
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(folder)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 20, "y": 300, "data": data})


def look_over(page, name):
    """What must hold of every page."""
    page.wait_for_load_state()
    assert (
        page.locator("h1").count() == 1
        and page.locator("main img, body script, [onclick]").count() == 0
    )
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
    tab_to(page, page.get_by_label(label, exact=True))
    page.keyboard.press("Control+A")
    page.keyboard.press("Delete")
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
        assert f'<a href="{page.url}">' in bundle.extractfile("report.html").read().decode()
    digest = hashlib.sha256(download.value.path().read_bytes()).hexdigest()
    expect(page.get_by_role("row", name="bundle.tar.gz")).to_contain_text(digest)
    expect(page.locator("#verification")).to_contain_text("Checked againstONNX Runtime")
    figures = re.findall(r"[\d.]+(?: ms|\u00d7)", page.locator(".figures").inner_text())

    job = page.url
    follow(page, "fraud@1")
    expect(page.locator("main")).to_contain_text("no earlier version")
    page.goto(job)
    follow(page, "Compile again")
    expect(page.get_by_label(f"Shape of {MARKUP}")).to_have_value("2..8,16")
    type_into(page, "Highest latency", "")
    type_into(page, "Release", "")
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
    assert len(figures) == 5 and all(each in page.inner_text("main") for each in figures)
    look_over(page, "report")
    follow(page, "Job ")
    expect(page).to_have_url(job)

    page.goto("/jobs")
    lists = {
        "Compile": FILE_NAME,
        "Models": "fraud@1",
        "Jobs": FILE_NAME,
        "Releases": FILE_NAME,
        "Targets": "free 127.0.0.1",
        "Records": "16 to 8 channels",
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
    sign_in(page, token)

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
    expect(page.locator("#verification")).to_contain_text("sample outputs")
    look_over(page, "failed")


def test_a_folder_is_dropped_and_its_job_is_cancelled_started_again_and_followed(
    page, token, tmp_path
):
    (folder := tmp_path / "export").mkdir()
    sign_in(page, token)
    drop_folder(page, folder)
    expect(page.get_by_role("alert")).to_have_text("The folder is empty.")
    page.set_input_files("#files", {"name": "m.onnx", "mimeType": "", "buffer": bytes(2**21)})
    page.get_by_role("button", name="Upload").click()
    expect(page.get_by_role("alert")).to_contain_text("larger than the limit of 1 MiB")

    for name in ("weights", ".git", "notes"):
        (folder / name).mkdir()
    onnx.save(small_model(), folder / "net.onnx", save_as_external_data=True, location="weights/w")
    (folder / ".git/large").write_bytes(bytes(2**21))
    for number in range(120):  # More than a browser lists at once.
        (folder / f"{number}.txt").touch()
    (folder / "notes/w").write_text("It has the weights' name.")
    (folder / "x.npz").write_bytes(npz(x=np.ones((1, 8, 6, 6), np.float32)))
    with page.expect_navigation():
        drop_folder(page, folder)
    expect(page.locator("h1")).to_have_text("net.onnx")
    expect(page.get_by_text("Using x.npz")).to_be_visible()

    page.get_by_label("Target").select_option("lab")
    page.get_by_label("Tuning budget").fill("1s")
    page.get_by_label("Threads").fill("0")
    press(page, "Compile")
    expect(page.get_by_label("Threads")).to_be_focused()
    expect(page.get_by_label("Threads")).to_have_accessible_description(re.compile("from 1 to"))
    look_over(page, "wrong-value")
    page.get_by_label("Threads").fill("1")
    press(page, "Compile")
    cancelled = page.url
    press(page, "Cancel")
    expect(page).to_have_title(re.compile("^cancelled"))
    while page.url == cancelled:
        page.go_back()
    expect(page.get_by_label("Target")).to_have_value("lab")
    expect(page.get_by_label("Threads")).to_have_value("1")
    press(page, "Compile")
    assert "/jobs/" in page.url and page.url != cancelled

    connection = page.locator("#connection")
    page.route("**/jobs/*", lambda route: route.fulfill(status=502, body="Bad Gateway"))
    expect(connection).to_contain_text("unreachable")
    page.context.set_offline(True)
    page.unroute("**/jobs/*")
    with page.expect_event("requestfailed"):
        look_over(page, "unreachable")
    expect(connection).to_contain_text("unreachable")
    page.context.set_offline(False)
    expect(connection).to_be_empty()
    expect(page).to_have_title(re.compile("^succeeded"))
    expect(page.locator("#verification")).to_contain_text("passed, on the device at 127.0.0.1")


def test_a_live_page_and_a_list_follow_a_job_in_place(page, token, store, project):
    job = new_job(store, project=project)  # No worker listens to its queue.
    sign_in(page, token)
    other = page.context.new_page()
    other.goto("/jobs")
    other.get_by_label("Name").fill("half typed")
    page.goto(f"/jobs/{job}")
    expect(page).to_have_title(re.compile("^queued"))

    lease = store.leases.claim(job, HARDWARE)
    lease.report(stage="tuning")

    expect(page).to_have_title(re.compile("^running"))
    store.jobs.cancel(project, job)
    expect(other.get_by_role("region", name="Jobs")).to_contain_text("cancelled")
    expect(other.get_by_label("Name")).to_have_value("half typed")
    press(other, "Sign out")
    sign_in(other, store.tokens.create(project, "reader")[1])
    page.goto("/nowhere")
    look_over(page, "not-found")
    press(other, "Sign out")
    press(page, "Sign out")
    expect(page.get_by_label("API token")).to_be_visible()


@pytest.mark.parametrize("page", [{"java_script_enabled": False}], indirect=True)
def test_with_no_scripts_a_target_with_no_device_says_what_is_checked(page, token, store, project):
    sign_in(page, token)
    content = small_model().SerializeToString()
    page.set_input_files("#files", {"name": "net.onnx", "mimeType": "", "buffer": content})
    press(page, "Upload")
    notice = page.get_by_text("This target has no device")
    expect(notice).to_be_hidden()
    page.get_by_label("Target").select_option("graviton")
    expect(notice).to_be_visible()
    look_over(page, "no-device-form")
    press(page, "Compile")

    job = page.url.rpartition("/")[2]
    wait_for(lambda: store.jobs.get(project, job).finished_at)
    checked = page.locator("#verification")
    expect(checked).to_contain_text("passed, on the worker's CPU")
    expect(checked).to_contain_text("Its code for graviton has not been run")
    look_over(page, "no-device")

    page.goto("/jobs")
    page.get_by_label("Name").fill("NET")
    page.get_by_label("Target").fill("graviton")
    page.get_by_label("State").select_option("succeeded")
    press(page, "Search")
    expect(page.get_by_role("link", name="net.onnx")).to_have_attribute("href", f"/jobs/{job}")
