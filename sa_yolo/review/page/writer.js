// Sends edits, notes and undo steps to the server, and records its responses.

import { ConflictError, RequestError, getJson, postJson } from "./api.js";
import { NoteDrafts } from "./notes.js";
import { UndoStack } from "./undo.js";

export class EditWriter {
  undoStack = new UndoStack();
  notes = new NoteDrafts();

  #state;
  #queue;

  constructor(state, queue) {
    this.#state = state;
    this.#queue = queue;
  }

  /** Save an edit of `image`, which is at `location`, and push its undo step. */
  async saveEdit(location, image, edit, undoGroup) {
    this.undoStack.pushStep(location, edit, image, await this.#postEdit(location, image, edit), undoGroup);
  }

  /** Revert this tab's latest write. If that fails, the step stays, so that a retry cannot revert an earlier one. */
  async undoEdit() {
    const step = this.undoStack.top;
    if (!step) return;
    await this.#queue.goToLocation(step.location);
    try {
      this.undoStack.completeStep(await this.#postEdit(step.location, this.#state.image, this.undoStack.buildEdit()));
    } catch (error) {
      step.hasConflict = error instanceof ConflictError;
      throw error;
    }
    this.#queue.forgetLocation(step.location);
    this.#queue.presentBox(step.location.key); // the undo may have restored it
    if (!this.#state.selectedBox) this.#queue.presentBox(step.location.entryKey);
  }

  /** Save every note draft. One that fails stays in the note field. */
  async saveNotes() {
    for (const draft of this.notes.unsavedDrafts) {
      const { key } = draft.location;
      if (this.#state.pendingBoxes.has(key) && !this.#state.findBox(key)) continue; // a later task saves the box
      try {
        await this.#saveNote(draft);
        draft.hasFailed = false;
      } catch (error) {
        draft.hasFailed = true;
        throw new RequestError(`Your note is not saved yet. ${error.message}`, { cause: error });
      }
    }
  }

  /** Send the drafts without awaiting the responses, because the page is closing. */
  flushNotes() {
    for (const { location, box, text, hasFailed } of this.notes.unsavedDrafts) {
      const latestBox = (location.imageIndex === this.#state.imageIndex && this.#state.findBox(box.key)) || box;
      const boxes = [{ ...latestBox, note: text, polygons: undefined }];
      if (!hasFailed) postJson(`images/${location.imageIndex}`, { boxes }, { keepalive: true });
    }
  }

  async #saveNote(draft) {
    const { location, text } = draft;
    const isDisplayed = location.imageIndex === this.#state.imageIndex;
    const image = isDisplayed ? this.#state.image : await getJson(`images/${location.imageIndex}`);
    const box = image.boxes.find(({ key }) => key === location.key);
    if (!box) throw new RequestError("Its box was not saved.");
    if (![draft.savedText, draft.sentText].includes(box.note)) {
      draft.conflictingText = box.note;
      throw new ConflictError(`${box.who} changed this box's note in another tab, to: \u201c${box.note}\u201d`);
    }
    Object.assign(draft, { savedText: box.note, sentText: text, conflictingText: null });
    await this.saveEdit(location, image, { boxes: [{ ...box, note: text }] }, draft);
    draft.savedText = text;
  }

  /** Unedited polygons are omitted. The server keeps them, and maps them to the box's new corners. */
  async #postEdit({ imageIndex }, image, edit) {
    const savedPolygons = new Set(image.boxes.map((box) => box.polygons));
    const boxes = edit.boxes.map((box) => (savedPolygons.has(box.polygons) ? { ...box, polygons: undefined } : box));
    const savedImage = await postJson(`images/${imageIndex}`, { ...edit, boxes, revision: image.revision });
    this.#queue.updateImage(imageIndex, savedImage);
    return savedImage;
  }
}
