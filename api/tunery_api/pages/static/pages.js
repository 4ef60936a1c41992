// Every page works without this. It adds dropping files, and following a job in place.
"use strict";

const POLL_MS = 1000;

function acceptDrops(form, fieldFor, onDropped) {
  const hover = (isOver) => form.classList.toggle("hovered", isOver);
  // On the whole page, since a drop beside the form would make the browser open the file.
  document.addEventListener("dragover", (event) => {
    event.preventDefault();
    hover(true);
  });
  document.addEventListener("dragleave", () => hover(false));
  document.addEventListener("drop", (event) => {
    event.preventDefault();
    hover(false);
    if (event.dataTransfer.files.length) {
      // One that is aimed at another file field goes there.
      const field = event.target.type === "file" ? event.target : fieldFor(event.dataTransfer.files);
      field.files = event.dataTransfer.files;
      onDropped(field);
    }
  });
}

// Only the parts that have changed are replaced, so that focus stays where it is.
async function follow() {
  try {
    const response = await fetch(location.href);
    if (response.status < 429) {
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (!page.getElementById("running")) return location.reload();
      for (const part of document.querySelectorAll("[data-live]")) {
        const fresh = page.getElementById(part.id);
        if (!part.isEqualNode(fresh)) part.replaceChildren(...fresh.childNodes);
      }
    }
  } catch {
    // The server may be restarting.
  }
  setTimeout(follow, POLL_MS);
}

for (const status of document.querySelectorAll("[data-busy]")) {
  status.closest("form").addEventListener("submit", () => (status.textContent = status.dataset.busy));
  addEventListener("pageshow", () => (status.textContent = ""));
}
const upload = document.getElementById("upload");
if (upload) acceptDrops(upload, () => upload.elements.file, () => upload.requestSubmit());
const samples = document.getElementById("inputs");
if (samples) {
  // Samples are at most two files, and no archive.
  const isCalibration = (files) => files.length > 2 || /\.(zip|tar|tgz|gz|bz2|xz)$/i.test(files[0].name);
  const fieldFor = (files) => (isCalibration(files) ? document.getElementById("calibration") : samples);
  acceptDrops(samples.form, fieldFor, (field) => (field.closest("details").open = true));
}
if (document.getElementById("running")) setTimeout(follow, POLL_MS);
