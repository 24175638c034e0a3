// Binds the page's buttons, fields and keyboard shortcuts to the ReviewController.

import { bindCameraDialog } from "./camera-dialog.js";
import { bindClassDialog, bindExportDialog } from "./dialogs.js";
import { ImageLoader } from "./images.js";
import { getShortcut, isFieldExit } from "./keyboard.js";
import { getElement, renderPage } from "./panel.js";
import { ReviewController } from "./review.js";
import { Toolbox } from "./toolbox.js";
import { Viewer } from "./viewer.js";

const NOTE_DEBOUNCE_MS = 700;
const DOUBLE_CLICK_MS = 400;
const TYPING_INTERVAL_MS = 350;
const DECISION_BUTTON_IDS = ["accept", "reject", "check"];

const viewerCallbacks = {
  onSelect: (key) => runCommand(() => state.selectBox(key)),
  onDeselect: () => runCommand(() => state.selectBox(null)),
  onChange: (key, xyxy) => runCommand(() => key === state.selection.key && review.moveSelected(xyxy)),
  onDraw: (xyxy) => runCommand(() => toolbox.handleBox(xyxy)),
  onView: () => {
    imageLoader.schedulePatchUpdate();
    queue.recordViewCoverage();
    toolbox.render();
  },
};
const viewer = new Viewer(getElement("viewer"), viewerCallbacks, getElement("status-bar"));
const imageLoader = new ImageLoader(viewer, getElement("viewer"));
const review = new ReviewController(viewer, imageLoader, updatePage);
const { state, queue, writer } = review;
const toolbox = new Toolbox(review, viewer, updatePage);

function updatePage() {
  toolbox.render();
  renderPage(review, viewer);
  const fragment = `#${queue.queueName}/${queue.entryIndex + 1}`;
  if (queue.entry && location.hash !== fragment) history.replaceState(null, "", fragment);
}

/** Run a command, which ends the input of a note, and display its immediate effects. */
function runCommand(command) {
  if (!state.overview) return;
  if (document.activeElement === getElement("note")) getElement("viewer").focus();
  if (!review.tasks.isBusy && !writer.notes.hasFailure) state.setMessage("");
  command();
  updatePage();
}

async function addClass() {
  const field = getElement("new-class");
  const name = field.value;
  getElement("viewer").focus();
  if ((await review.addClass(name)) && field.value === name) field.value = "";
}

/** The field is focused even with no box selected, so that the text that follows does not run as shortcuts. */
function focusNote() {
  getElement("note").focus();
  if (!state.selectedBox) state.setMessage("A note needs a box. Press Esc, and then select or draw one.", true);
}

// Buttons

const COMMANDS = {
  accept: () => review.decideSelected("accepted"),
  reject: () => review.decideSelected("rejected"),
  back: () => review.enqueueAction(() => queue.goBack()),
  skip: () => review.enqueueAction(() => queue.skipEntry()),
  undo: () => (toolbox.polygon.hasDraft ? toolbox.polygon.deleteVertex() : review.undoEdit()),
  ...toolbox.commands,
  "next-box": () => review.selectNextBox(),
  "near-misses": () => (state.showsNearMisses = !state.showsNearMisses),
  check: () => review.toggleCheck(),
  "add-class": addClass,
  "save-note": () => {
    writer.notes.acceptConflicts();
    review.saveNotes();
  },
  "discard-note": () => {
    writer.notes.discardFailedDrafts();
    state.setMessage("");
  },
  "discard-undo": () => writer.undoStack.discardStep(),
};

function findButtonCommand({ id, value, dataset, parentElement }) {
  if (dataset.queue) return () => review.enqueueAction(() => queue.openQueue(dataset.queue));
  if (parentElement?.id === "classes") return () => review.selectClass(value);
  if (parentElement?.id === "severities") return () => review.toggleSeverity(value);
  return COMMANDS[id];
}

/** Return whether a click is the first of a double click. `detail` misses some taps, so the button is also disabled. */
function acceptSingleClick(event, button) {
  if (event.detail > 1 || button.ariaDisabled) return false;
  button.ariaDisabled = "true";
  setTimeout(() => (button.ariaDisabled = null), DOUBLE_CLICK_MS);
  return true;
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  const command = button && findButtonCommand(button);
  if (command && (!DECISION_BUTTON_IDS.includes(button.id) || acceptSingleClick(event, button))) runCommand(command);
});
bindExportDialog(review);
bindClassDialog(review);
bindCameraDialog(review);

// Fields

let noteTimer = null;
getElement("note").addEventListener("input", (event) => {
  writer.notes.recordInput(event.target.value, queue.location, state.selectedBox);
  clearTimeout(noteTimer);
  noteTimer = setTimeout(saveUnsavedNotes, NOTE_DEBOUNCE_MS);
});
getElement("note").addEventListener("blur", () => {
  writer.notes.closeActiveDraft();
  if (!writer.notes.hasFailure) saveUnsavedNotes();
  updatePage();
});

function saveUnsavedNotes() {
  clearTimeout(noteTimer);
  if (writer.notes.unsavedDrafts.length) review.saveNotes();
}

window.addEventListener("pagehide", () => writer.flushNotes());
window.addEventListener("beforeunload", (event) => {
  if (writer.notes.hasFailure || review.tasks.hasPendingWrite) event.preventDefault();
});
getElement("place").addEventListener("change", (event) => {
  const entryIndex = Math.round(Number(event.target.value)) - 1;
  review.enqueueAction(() => queue.goToEntry(entryIndex));
});

// Keys

const KEY_COMMANDS = new Map([
  ["v", () => review.cycleSeverity()],
  ["n", focusNote],
  ["z", () => review.zoomToSelected()],
  ["0", () => viewer.fitImage()],
  ["delete", () => (state.tool === "polygon" ? toolbox.polygon.deleteVertex() : COMMANDS.reject())],
  ["backspace", () => toolbox.polygon.deleteVertex()],
  ["enter", () => toolbox.polygon.closeRing()],
  ["escape", () => toolbox.finishObject()],
]);

// Enter ends a note, but a reviewer may expect a new line, whose letters must not run as shortcuts. So the first key
// after it is deferred: `null` while none is expected, and otherwise an object that gets that key's `event`.
let deferredKey = null;
document.addEventListener("pointerdown", () => (deferredKey = null));

/** Return whether `event` follows the Enter that ended a note, and was deferred or continues the note. */
function interceptKeyAfterNote(event) {
  if (!deferredKey || event.key === "Shift") return false;
  const deferred = deferredKey;
  const isCharacter = [...event.key].length === 1 && !event.ctrlKey && !event.metaKey;
  if (!isCharacter) {
    if (!deferred.event) deferredKey = null;
    return false;
  }
  if (deferred.event) {
    deferredKey = null;
    const field = getElement("note");
    field.focus();
    field.value += `\n${deferred.event.key}`;
    field.dispatchEvent(new Event("input")); // the browser then inserts this event's character
    return true;
  }
  deferred.event = event;
  review.enqueueAction(() => new Promise((resolve) => setTimeout(resolve, TYPING_INTERVAL_MS))).then(() => {
    if (deferredKey !== deferred) return;
    deferredKey = null;
    runShortcut(event);
  });
  return true;
}

function handleFieldKey(event) {
  if (!isFieldExit(event)) return;
  event.preventDefault();
  getElement("viewer").focus();
  if (event.key !== "Enter") return;
  if (event.target.id === "note" && state.selectedBox) deferredKey = {};
  if (event.target.id === "new-class") addClass();
  else if (writer.notes.hasFailure) saveUnsavedNotes();
}

function findKeyCommand(event) {
  const shortcut = getShortcut(event);
  if (event.ctrlKey || event.metaKey) return shortcut === "z" && !event.shiftKey ? COMMANDS.undo : null;
  const button = [...document.querySelectorAll("[data-key]")].find(({ dataset }) => dataset.key === shortcut);
  return button ? findButtonCommand(button) : KEY_COMMANDS.get(shortcut);
}

document.addEventListener("keydown", (event) => {
  if (document.querySelector("dialog[open]")) return;
  if (event.target.matches("input, textarea")) return handleFieldKey(event);
  if (event.repeat ? deferredKey : interceptKeyAfterNote(event)) return;
  runShortcut(event);
});

function runShortcut(event) {
  // Auto-repeat is ignored, because it would decide findings that the reviewer has not seen.
  if (event.key === "Enter" && event.target.matches("button")) return event.repeat && event.preventDefault();
  if (event.defaultPrevented || viewer.handleKey(event) || event.repeat || event.altKey) return;
  const command = findKeyCommand(event);
  if (!command) return;
  event.preventDefault();
  runCommand(command);
}

const [, queueName, entryNumber] = location.hash.match(/^#(findings|near|next|photos)\/(\d+)$/) ?? [];
// "Label next" is ranked again each time that it opens, so a stored index into it is meaningless.
review.enqueueAction(() => queue.openInitialQueue(queueName, queueName === "next" ? -1 : entryNumber - 1));
