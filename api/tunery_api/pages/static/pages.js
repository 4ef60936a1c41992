// Every page works without this. It adds dropping files and folders, and following jobs in place.
"use strict";

const JOB_POLL_MS = 1000, LIST_POLL_MS = 3000, PATIENCE_MS = 5000;

// Beside the field, as the service shows its own errors.
function complain(field, message) {
  document.getElementById(`${field.id}-error`)?.remove();
  field.ariaInvalid = message ? "true" : null;
  if (!message) return;
  const error = Object.assign(document.createElement("p"), { id: `${field.id}-error`, className: "error", textContent: message });
  error.setAttribute("role", "alert");
  (field.closest(".row") ?? field).after(error);
  field.closest("details")?.setAttribute("open", "");
  field.focus();
}

// Each is named by its path, since a model may have its external data in folders of its own.
async function filesIn(folder) {
  const files = [], reader = folder.createReader();
  // A reader gives a large folder in several batches.
  for (let batch; (batch = await new Promise((...settle) => reader.readEntries(...settle))).length; ) {
    for (const entry of batch.filter(({ name }) => !name.startsWith(".") && name !== "__MACOSX")) {
      if (entry.isDirectory) files.push(...(await filesIn(entry)));
      else files.push(new File([await new Promise((...settle) => entry.file(...settle))], entry.fullPath.slice(1)));
    }
  }
  return files;
}

async function droppedFiles(transfer) {
  // The items are gone after the first wait, so all are taken before it.
  const dropped = [...transfer.items].filter((item) => item.kind === "file").map((item) => {
    const entry = item.webkitGetAsEntry();
    return entry?.isDirectory ? filesIn(entry) : item.getAsFile();
  });
  return (await Promise.all(dropped)).flat();
}

function acceptDrops(form, fieldFor, onDropped) {
  const hover = (isOver) => form.classList.toggle("hovered", isOver);
  // On the whole page, since a drop beside the form would make the browser open the file.
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    hover(true);
  });
  document.addEventListener("dragleave", () => hover(false));
  document.addEventListener("drop", async (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    hover(false);
    const files = await droppedFiles(event.dataTransfer).catch(() => null);
    // One that is aimed at another file field goes there.
    const field = event.target.type === "file" ? event.target : fieldFor(files ?? []);
    if (!files) return complain(field, "The folder could not be read. Choose its files instead.");
    if (!files.length) return complain(field, "The folder is empty.");
    const chosen = new DataTransfer();
    for (const file of files) chosen.items.add(file);
    field.files = chosen.files;
    complain(field, null);
    onDropped(field);
  });
}

// The service would refuse such a form unread, and so could not give its fields back.
function refuseTooMuch(event) {
  const form = event.target, sizeOf = (field) => [...field.files].reduce((sum, file) => sum + file.size, 0);
  const fields = [...form.querySelectorAll("[type=file]")].sort((one, other) => sizeOf(other) - sizeOf(one));
  if (fields.reduce((sum, field) => sum + sizeOf(field), 0) <= Number(form.dataset.mostBytes)) return;
  event.preventDefault();
  complain(fields[0], `The upload is larger than the limit of ${form.dataset.most}. The operator can raise it.`);
}

// Only the nodes that have changed are replaced, so that focus stays where it is.
function update(shown, fresh) {
  if (!shown.cloneNode().isEqualNode(fresh.cloneNode())) return shown.replaceWith(fresh.cloneNode(true));
  const before = [...shown.childNodes], after = [...fresh.childNodes];
  after.forEach((node, n) => (before[n] ? update(before[n], node) : shown.append(node.cloneNode(true))));
  before.slice(after.length).forEach((node) => node.remove());
}

// Null for no answer in time, for a passing fault, and for a proxy's own error page.
async function fetchPage() {
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.status >= 429 || !page.getElementById("connection")) return null;
    return { page, isSame: response.ok && !response.redirected };
  } catch {
    return null;
  }
}

async function follow() {
  const answer = await fetchPage(), connection = document.getElementById("connection");
  const trouble = answer ? "" : "The service is unreachable, so this page may be out of date. Trying again…";
  if (connection.textContent !== trouble) connection.textContent = trouble;
  if (answer) {
    const { page, isSame } = answer, hasEnded = document.getElementById("running") && !page.getElementById("running");
    // A form is left as it is, since it may hold what has been typed.
    if (!isSame && document.querySelector("[data-busy]")) return;
    if (!isSame || hasEnded) return location.reload();
    if (document.getElementById("running")) document.title = page.title;
    for (const part of document.querySelectorAll("[data-live]")) {
      const fresh = page.getElementById(part.id);
      if (fresh) update(part, fresh);
    }
  }
  followLater();
}

function followLater() {
  if (document.getElementById("running")) setTimeout(follow, JOB_POLL_MS);
  else if (document.querySelector("[data-unfinished]")) setTimeout(follow, LIST_POLL_MS);
}

// A refused form has an address of its own, so Back and Reload need not send it again.
if (document.body.dataset.address) history.replaceState(null, "", document.body.dataset.address);
for (const form of document.querySelectorAll("[data-most-bytes]")) form.addEventListener("submit", refuseTooMuch);
for (const status of document.querySelectorAll("[data-busy]")) {
  status.closest("form").addEventListener("submit", (event) => {
    status.textContent = event.defaultPrevented ? "" : status.dataset.busy;
  });
  addEventListener("pageshow", () => (status.textContent = ""));
}
const upload = document.getElementById("upload");
if (upload) acceptDrops(upload, () => upload.elements.file, () => upload.requestSubmit());
const samples = document.getElementById("inputs");
if (samples) {
  // Samples are at most two files, and no archive.
  const isCalibration = (files) => files.length > 2 || /\.(zip|tar|tgz|gz|bz2|xz)$/i.test(files[0]?.name);
  const fieldFor = (files) => (isCalibration(files) ? document.getElementById("calibration") : samples);
  acceptDrops(samples.form, fieldFor, (field) => (field.closest("details").open = true));
}
followLater();
