// Renders the review's state. Names and notes are inserted only as text, never as HTML.

import { getImpliedStatus, isUndecided } from "./state.js";

const ORIGINS = { finding: "Found by the model", "near miss": "A near miss", drawn: "Drawn", label: "A label" };
const STATUS_NAMES = { accepted: "Accepted", rejected: "Rejected", unchecked: "Annotated" };
const REJECTED_COLOUR = "#9aa3ab";
const MAX_CLASS_SHORTCUTS = 9;

export const getElement = (id) => document.getElementById(id);
export const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
const formatCount = (number) => number.toLocaleString("en");

export function renderPage(review, viewer) {
  const { state } = review;
  renderStatus(review);
  if (!state.overview) return;
  renderHeader(state.overview, review.queue);
  renderSelected(review);
  renderNote(state, review.writer.notes);
  renderDefect(state.selectedBox?.defect);
  renderChoices(state);
  renderImagePanel(state);
  renderBoxes(state, viewer);
}

function renderStatus({ state, tasks, writer }) {
  getElement("message").textContent = state.message.text;
  getElement("message").classList.toggle("error", state.message.isError);
  getElement("pending").hidden = !tasks.isBusy;
  getElement("pending").textContent = tasks.hasPendingWrite ? "Saving\u2026" : "Loading\u2026";
  document.querySelector("aside").setAttribute("aria-busy", tasks.isBusy);
  for (const id of ["save-note", "discard-note"]) getElement(id).hidden = !writer.notes.hasFailure;
  getElement("discard-undo").hidden = !(writer.undoStack.top?.hasConflict && state.message.isError);
}

function renderHeader(overview, { queueName, entries, entryIndex }) {
  const queuesByKind = { results: ["findings", "near", "next"], labels: ["findings"], photos: ["next"] };
  for (const tab of document.querySelectorAll("[data-queue]")) {
    tab.hidden = ![...queuesByKind[overview.kind], "photos"].includes(tab.dataset.queue);
    tab.setAttribute("aria-pressed", tab.dataset.queue === queueName);
  }
  if (overview.kind === "labels") document.querySelector("[data-queue=findings]").textContent = "Likely mistakes";
  document.querySelector("[data-post=report]").hidden = overview.kind !== "results";
  const pendingCount = entries.reduce((sum, entry) => sum + (entry.isDone ? 0 : 1), 0);
  // Assigning the same value again would discard a number that is being typed.
  if (getElement("place").defaultValue !== `${entryIndex + 1}` || document.activeElement !== getElement("place")) {
    Object.assign(getElement("place"), { defaultValue: entryIndex + 1, value: entryIndex + 1 });
  }
  getElement("progress").textContent = `of ${formatCount(entries.length)}, with ${formatCount(pendingCount)} left`;
  getElement("checked-count").textContent =
    `${formatCount(overview.checkedCount)} of ${formatCount(overview.imageCount)} images checked`;
  document.title = `Review of ${overview.directory}`;
}

function renderSelected({ state, queue }) {
  const box = state.selectedBox;
  getElement("box-title").textContent = box ? formatCaption(box) : "No box is selected";
  getElement("box-details").textContent = box ? formatDetails(box, state) : "Tap a box, or draw one.";
  for (const id of ["accept", "reject"]) getElement(id).disabled = !box;
  getElement("back").disabled = !queue.canGoBack;
}

/** The field is never disabled, because it would lose the focus and the rest of the note would run as shortcuts. */
function renderNote(state, notes) {
  const box = state.selectedBox;
  const draft = notes.findDisplayedDraft(state.imageIndex, state.selection.key);
  const field = getElement("note");
  const text = draft?.text ?? box?.note ?? "";
  if (field.value !== text) field.value = text;
  field.maxLength = state.overview.maxNoteLength;
  field.readOnly = !box && !draft;
  field.placeholder = field.readOnly ? "Select a box to write a note" : "Enter ends the note, and Shift+Enter starts a line";
  const isForOtherBox = draft && (draft.location.imageIndex !== state.imageIndex || draft.location.key !== box?.key);
  getElement("note-target").textContent = isForOtherBox
    ? `This note is for the earlier ${formatCaption(draft.box)}.`
    : "";
}

function renderDefect(defect) {
  getElement("defect").hidden = !defect;
  if (!defect) return;
  const name = defect.id ? `Defect ${defect.id}` : `Finding ${defect.findingId}`;
  getElement("defect-title").textContent = `${name}, in ${formatCount(defect.viewCount)} view(s)`;
  const lines = defect.otherDecisions.map(({ title, status, who, severity, note }) =>
    [`${STATUS_NAMES[status]} by ${who} in ${title}`, severity && `${severity} severity`, note]
      .filter(Boolean)
      .join("; "),
  );
  if (defect.inheritedStatus) lines.push(`The report already has this defect as ${defect.inheritedStatus}`);
  getElement("defect-decisions").replaceChildren(...lines.map((textContent) => createElement("li", { textContent })));
}

function formatCaption(box) {
  const score = box.madeBy === "model" && box.score != null ? ` ${box.score.toFixed(2)}` : "";
  return `${box.class}${score}${{ accepted: " \u2713", rejected: " \u2717" }[box.status] ?? ""}`;
}

function formatDetails(box, state) {
  if (state.pendingBoxes.has(box.key)) return "Not saved yet.";
  const isEdited = box.madeBy === "person" && box.score != null;
  const polygonNote = box.polygonsMadeBy === "model" && box.origin !== "finding" ? " Model-labelled polygon." : "";
  const origin = (box.reason || `${ORIGINS[box.origin]}${isEdited ? ", and edited" : ""}.`) + polygonNote;
  if (box.status === "unchecked") return `${origin} Not decided yet.`;
  return `${origin} ${STATUS_NAMES[box.status]} by ${box.who}, ${new Date(box.time).toLocaleString()}.`;
}

function renderChoices(state) {
  const { classes, severities } = state.overview;
  const box = state.selectedBox;
  const isRelabelling = state.selection.isClassTarget;
  getElement("class-heading").textContent = isRelabelling ? "Class of this box and of new boxes" : "Class of new boxes";
  getElement("edit-classes").hidden = !classes.some(({ isEditable }) => isEditable);
  renderChoiceButtons("classes", state.classNames, state.activeClass).forEach((button, index) => {
    button.style.setProperty("--colour", classes[index].colour);
    if (index >= MAX_CLASS_SHORTCUTS || button.dataset.key) return;
    button.dataset.key = index + 1;
    button.append(" ", createElement("kbd", { textContent: index + 1 }));
  });
  for (const button of renderChoiceButtons("severities", severities, box?.severity)) button.disabled = !box;
}

/** Render a button per value. While the values are unchanged, the buttons are reused and keep the focus. */
function renderChoiceButtons(id, values, selectedValue) {
  const row = getElement(id);
  if (row.children.length !== values.length || values.some((value, index) => row.children[index].value !== value)) {
    row.replaceChildren(...values.map((value) => createElement("button", { value, textContent: value })));
  }
  for (const button of row.children) button.setAttribute("aria-pressed", button.value === selectedValue);
  return [...row.children];
}

function renderImagePanel(state) {
  const boxes = state.image?.boxes ?? [];
  const nearMissCount = boxes.filter((box) => box.origin === "near miss" && box.status !== "accepted").length;
  getElement("image-title").textContent = state.image?.title ?? "";
  getElement("near-misses").hidden = state.overview.kind !== "results";
  getElement("near-misses").firstChild.textContent = `Show near misses (${nearMissCount})`;
  getElement("near-misses").setAttribute("aria-pressed", state.showsNearMisses);
  getElement("check").disabled = !state.image;
  getElement("check").firstChild.textContent = formatCheckLabel(state, boxes);
  getElement("check").setAttribute("aria-pressed", state.isFullyChecked);
}

function formatCheckLabel(state, boxes) {
  if (state.isFullyChecked) return "Wholly checked \u2713";
  if (state.image?.checked) return `Mark the image as checked for ${state.image.uncheckedClasses.join(", ")} too`;
  const countBoxes = (status) => state.undecidedBoxes.filter((box) => getImpliedStatus(box) === status).length;
  const steps = [
    countBoxes("accepted") && `accept the ${countBoxes("accepted")} undecided`,
    countBoxes("rejected") && `reject the ${countBoxes("rejected")} rejected elsewhere`,
  ].filter(Boolean);
  const text = steps.join(", ");
  if (text) return `${text[0].toUpperCase()}${text.slice(1)}, and mark the image as wholly checked`;
  if (boxes.some((box) => box.status === "accepted" || isUndecided(box))) return "Mark the image as wholly checked";
  return "Mark the image as wholly checked, with nothing in it";
}

function renderBoxes(state, viewer) {
  const colours = new Map(state.overview.classes.map(({ name, colour }) => [name, colour]));
  const boxes = state.visibleBoxes.map((box) => {
    const isRejected = box.status === "rejected";
    const isRejectedElsewhere = isUndecided(box) && getImpliedStatus(box) === "rejected";
    return {
      id: box.key,
      xyxy: box.xyxy,
      polygons: box.polygons,
      polygonFrame: box.polygonFrame,
      caption: [formatCaption(box), box.defect?.id, isRejectedElsewhere && "rejected elsewhere"]
        .filter(Boolean)
        .join(", "),
      colour: isRejected || isRejectedElsewhere ? REJECTED_COLOUR : colours.get(box.class),
      dashed: isRejected || (box.status === "unchecked" && box.origin !== "label"),
      faint: isRejected || (box.status === "unchecked" && box.origin === "near miss"),
    };
  });
  viewer.setBoxes(boxes);
  viewer.select(state.selection.key);
}
