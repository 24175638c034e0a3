// Notes that were typed and are not saved yet. A draft belongs to the box that was selected at its first character,
// and it is kept until it is saved or the reviewer discards it.

export class NoteDrafts {
  #drafts = [];
  /** The draft in the note field, until the field loses the focus. */
  active = null;

  get unsavedDrafts() {
    return this.#drafts.filter((draft) => draft.text !== draft.savedText);
  }

  get hasFailure() {
    return this.unsavedDrafts.some((draft) => draft.hasFailed);
  }

  /** Return the draft that the note field shows while a box is selected, if any. */
  findDisplayedDraft(imageIndex, key) {
    return (
      this.active ??
      this.unsavedDrafts.find(({ location }) => location.imageIndex === imageIndex && location.key === key)
    );
  }

  /** Record the note field's text. `box`, at `location`, is the selected box. */
  recordInput(text, location, box) {
    // `savedText` is the stored note that the draft replaces. `sentText` may be stored, if a response was lost.
    this.active = this.findDisplayedDraft(location.imageIndex, location.key) ?? { location, box, savedText: box.note };
    this.active.text = text;
    this.#drafts = [...new Set([...this.unsavedDrafts, this.active])];
  }

  closeActiveDraft() {
    this.active = null;
  }

  /** Let the failed drafts replace the notes that they conflicted with. */
  acceptConflicts() {
    for (const draft of this.unsavedDrafts) draft.savedText = draft.conflictingText ?? draft.savedText;
  }

  discardFailedDrafts() {
    this.#drafts = this.#drafts.filter((draft) => !draft.hasFailed);
    this.active = null;
  }
}
