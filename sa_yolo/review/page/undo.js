// The undo stack. A step reverts one write of this tab, and only if no one else has changed the same state since.

const CHECK_KEY = Symbol("check");

/** Return the revisions of an image's checked mark and of its boxes with these keys. A missing box has 0. */
function getRevisions(image, keys) {
  const getBoxRevision = (key) => image.boxes.find((box) => box.key === key)?.revision ?? 0;
  return new Map(keys.map((key) => [key, key === CHECK_KEY ? image.checkRevision : getBoxRevision(key)]));
}

export class UndoStack {
  #steps = [];

  /** The next step to undo. It has the `location` of its write, and `hasConflict` once the server has refused it. */
  get top() {
    return this.#steps.at(-1);
  }

  /**
   * Record a write.
   * @param location Where it was made.
   * @param edit Its request.
   * @param before The image's state before it.
   * @param after The image's state after it.
   * @param group Consecutive writes of one group, such as the autosaves of a note, are one step.
   */
  pushStep(location, edit, before, after, group) {
    const keys = [CHECK_KEY, ...edit.boxes.map((box) => box.key)];
    const [previousRevisions, expectedRevisions] = [getRevisions(before, keys), getRevisions(after, keys)];
    // The mark is not part of the write, so a change to it in `after` is someone else's.
    if (edit.checked === undefined) expectedRevisions.set(CHECK_KEY, before.checkRevision);
    const top = this.top;
    if (
      group &&
      top?.group === group &&
      keys.every((key) => top.expectedRevisions.get(key) === previousRevisions.get(key))
    ) {
      top.expectedRevisions = expectedRevisions;
      return;
    }
    const findPreviousBox = (box) => before.boxes.find(({ key }) => key === box.key) ?? { ...box, status: "rejected" };
    const classes = before.overview.classes
      .map(({ name }) => name)
      .filter((name) => !before.uncheckedClasses.includes(name));
    const check = edit.checked === undefined ? {} : { checked: before.checked, classes };
    const boxes = edit.boxes.map(findPreviousBox);
    this.#steps.push({ location, group, boxes, check, previousRevisions, expectedRevisions, hasConflict: false });
  }

  /** Return the request that reverts the top step. The server refuses it if an expected revision is stale. */
  buildEdit() {
    const { boxes, check, expectedRevisions } = this.top;
    return {
      boxes: boxes.map((box) => ({ ...box, revision: expectedRevisions.get(box.key) })),
      checkRevision: expectedRevisions.get(CHECK_KEY),
      ...check,
    };
  }

  /** Remove the top step after its edit was saved. `image` has the earlier state again, under new revisions. */
  completeStep(image) {
    const { location, previousRevisions } = this.#steps.pop();
    const restoredRevisions = getRevisions(image, [...previousRevisions.keys()]);
    for (const step of this.#steps.filter((step) => step.location.imageIndex === location.imageIndex)) {
      for (const [key, revision] of previousRevisions) {
        // A step that expects another revision was followed by someone else's write, and must still conflict.
        if (step.expectedRevisions.get(key) === revision) step.expectedRevisions.set(key, restoredRevisions.get(key));
      }
    }
  }

  discardStep() {
    this.#steps.pop();
  }

  clearSteps() {
    this.#steps = [];
  }
}
