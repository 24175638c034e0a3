// The reviewer's commands. One that changes the selection or the tool applies at once. One that needs the server is
// queued, bound to the box that was displayed at the time of the input.

import { RequestError, postJson } from "./api.js";
import { getBounds } from "./geometry.js";
import { QueueNavigator } from "./navigator.js";
import { ReviewState, getImpliedStatus } from "./state.js";
import { TaskQueue } from "./tasks.js";
import { EditWriter } from "./writer.js";

export class ReviewController {
  state = new ReviewState();
  queue;
  writer;
  tasks;

  #viewer;
  #onChange;

  constructor(viewer, imageLoader, onChange) {
    this.#viewer = viewer;
    this.#onChange = onChange;
    this.queue = new QueueNavigator(this.state, viewer, imageLoader);
    this.writer = new EditWriter(this.state, this.queue);
    this.tasks = new TaskQueue(onChange, (error) => this.#reportError(error));
  }

  /** Queue an action that is independent of the displayed box. Like every task, it first saves the note drafts. */
  enqueueAction(action, { isWrite = false } = {}) {
    if (!this.tasks.isBusy) this.state.setMessage("");
    const runAction = async () => {
      await this.writer.saveNotes();
      await action();
    };
    return this.tasks.enqueueTask(runAction, { isWrite: isWrite || this.writer.notes.unsavedDrafts.length > 0 });
  }

  /** Resolve to whether the note drafts and the pending writes were saved. */
  saveNotes() {
    return this.enqueueAction(() => {});
  }

  // Selection and tool

  selectNextBox() {
    const boxes = this.state.visibleBoxes;
    this.state.selectBox(boxes[(boxes.indexOf(this.state.selectedBox) + 1) % boxes.length]?.key ?? null);
    this.zoomToSelected();
  }

  zoomToSelected() {
    if (this.state.selectedBox) this.#viewer.zoomTo(this.state.selectedBox.xyxy);
  }

  selectClass(name) {
    this.state.activeClass = name;
    if (this.state.selection.isClassTarget) this.#editSelected(() => ({ class: name }));
  }

  // Boxes

  decideSelected(status) {
    const { state, queue } = this;
    if (!state.selectedBox) return;
    this.#enqueueWrite(async (location) => {
      await this.#saveBox(location, { status });
      state.presentationId += 1;
      queue.rememberLocation(location);
      if (location.key === location.entryKey) await queue.advanceQueue();
      else queue.presentBox(location.entryKey ?? state.findNextUndecided()?.key ?? null);
    });
  }

  toggleSeverity(severity) {
    this.#editSelected((box) => ({ severity: box.severity === severity ? null : severity }));
  }

  cycleSeverity() {
    const levels = [null, ...this.state.overview.severities];
    this.#editSelected((box) => ({ severity: levels[(levels.indexOf(box.severity) + 1) % levels.length] }));
  }

  moveSelected(xyxy) {
    const box = this.state.selectedBox;
    this.#showWhilePending(
      { ...box, xyxy, polygonFrame: box.polygonFrame ?? box.xyxy },
      this.#editSelected(() => ({ xyxy })),
    );
  }

  /**
   * Replace a box's polygons, and fit the box to them. With none, the box keeps its corners.
   * @param key The box's key, or null for a new box.
   * @param polygonsMadeBy "model" or "person".
   */
  setPolygons(key, polygons, polygonsMadeBy) {
    const { state } = this;
    if (key === null) return this.drawBox(getBounds(polygons), { polygons, polygonsMadeBy });
    const box = state.visibleBoxes.find((candidate) => candidate.key === key);
    if (!box) return;
    const changes = { polygons, polygonsMadeBy, xyxy: polygons.length ? getBounds(polygons) : box.xyxy };
    if (key !== state.selection.key) state.selectDrawnBox(key);
    const write = this.#enqueueWrite((location) => this.#saveBox(location, changes));
    return this.#showWhilePending({ ...box, ...changes, polygonFrame: undefined }, write);
  }

  drawBox(xyxy, shape = { polygons: [] }) {
    const { state, writer } = this;
    if (!state.image) return;
    if (!state.activeClass) return state.setMessage("Add a class first.", true);
    const key = `drawn ${crypto.randomUUID()}`;
    const box = { key, revision: 0, status: "accepted", class: state.activeClass, xyxy, origin: "drawn", note: "" };
    Object.assign(box, shape);
    const write = this.#enqueueWrite((location) => writer.saveEdit(location, state.image, { boxes: [box] }));
    const saved = this.#showWhilePending(box, write);
    state.selectDrawnBox(key);
    return saved;
  }

  /** Mark the image as checked for the displayed classes, which decides its undecided boxes, or remove the mark. */
  toggleCheck() {
    const { state, queue, writer } = this;
    if (!state.image) return;
    const { isFullyChecked, hasViewedFullImage, classNames } = state;
    if (!classNames.length) return state.setMessage("Add a class first.", true);
    this.#enqueueWrite(async (location) => {
      if (isFullyChecked && !state.image.checked) return; // an earlier input has removed the mark
      if (isFullyChecked) return writer.saveEdit(location, state.image, { boxes: [], checked: false });
      if (!state.isImageLoaded) throw new RequestError("An image that cannot be shown cannot be checked.");
      const disputedBox = state.undecidedBoxes.find((box) => !getImpliedStatus(box));
      if (disputedBox) {
        queue.presentBox(disputedBox.key);
        return state.setMessage("The other views of this defect disagree. Accept or reject it first.", true);
      }
      if (!hasViewedFullImage) {
        this.#viewer.fitImage();
        return state.setMessage("Look over the whole image, and draw any defect that has no box. Then mark it again.");
      }
      const boxes = state.undecidedBoxes.map((box) => ({ ...box, status: getImpliedStatus(box) }));
      await writer.saveEdit(location, state.image, { boxes, checked: true, classes: classNames });
      state.presentationId += 1;
      queue.rememberLocation(location);
      await queue.advanceQueue();
    });
  }

  undoEdit() {
    this.enqueueAction(() => this.writer.undoEdit(), { isWrite: true });
  }

  // Classes. Each method resolves to whether it succeeded.

  addClass(name) {
    return this.#changeClasses("classes", { name }, (storedName) => (this.state.activeClass = storedName));
  }

  /** Rename a class, or remove it if `newName` is null. Undo steps may name the class, so they are cleared. */
  replaceClass(name, newName) {
    const wasActive = this.state.activeClass === name;
    return this.#changeClasses(`classes/${newName === null ? "remove" : "rename"}`, { name, newName }, (storedName) => {
      if (wasActive && storedName) this.state.activeClass = storedName;
      this.writer.undoStack.clearSteps();
    });
  }

  #changeClasses(url, content, onSaved) {
    const changeClasses = async () => {
      const { name, overview } = await postJson(url, content);
      this.state.setOverview(overview);
      onSaved(name);
      await Promise.all([this.queue.reloadImage(), this.queue.reloadDoneFlags()]);
    };
    return this.enqueueAction(changeClasses, { isWrite: true });
  }

  /** Queue a write to the current location. It is refused if the page has presented something else by its turn. */
  #enqueueWrite(write) {
    const { location } = this.queue;
    const { presentationId } = this.state;
    const writeIfCurrent = () => {
      if (presentationId === this.state.presentationId) return write(location);
      this.state.setMessage("Input that you gave while the page was busy was ignored. Look at this, then repeat it.");
    };
    return this.enqueueAction(writeIfCurrent, { isWrite: true });
  }

  #editSelected(getChanges) {
    if (!this.state.selectedBox) return;
    return this.#enqueueWrite((location) => this.#saveBox(location, getChanges(this.state.findBox(location.key))));
  }

  async #saveBox(location, changes) {
    const box = this.state.findBox(location.key);
    if (Object.entries(changes).every(([name, value]) => box[name] === value)) return;
    await this.writer.saveEdit(location, this.state.image, { boxes: [{ ...box, ...changes }] });
  }

  async #showWhilePending(box, write) {
    this.state.pendingBoxes.set(box.key, box);
    await write;
    if (this.state.pendingBoxes.get(box.key) === box) this.state.pendingBoxes.delete(box.key);
    this.state.clearHiddenSelection();
    this.#onChange();
  }

  async #reportError(error) {
    if (!((error.cause ?? error) instanceof RequestError)) console.error(error);
    await this.queue.reloadImage().catch(() => {}); // the message describes the first failure
    this.state.syncActiveClass();
    this.state.setMessage(error.message, true);
  }
}
