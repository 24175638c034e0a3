// What the page displays: the image, the selection, the tool and the boxes whose writes are pending. No I/O.

const NO_SELECTION = Object.freeze({ key: null, isClassTarget: false });

/** A near miss needs no decision: it is background unless accepted. */
export function isUndecided(box) {
  return box.status === "unchecked" && box.origin !== "near miss";
}

/** Return the status that checking the image gives an undecided box, or null if it needs an explicit decision. */
export function getImpliedStatus(box) {
  return box.defect ? box.defect.impliedStatus : "accepted";
}

export class ReviewState {
  overview = null;
  imageIndex = null;
  image = null; // as the server last returned it
  isImageLoaded = false;
  hasViewedFullImage = false;
  showsNearMisses = false;
  /** `isClassTarget` is whether choosing a class relabels the box, and not only the boxes that are drawn next. */
  selection = NO_SELECTION;
  /** "select", "draw", "segment", "polygon" or "scale". */
  tool = "select";
  /** The highlighted class, which a new box gets. */
  activeClass = null;
  /** By key, the drawn or moved boxes that the server has not confirmed yet. */
  pendingBoxes = new Map();
  /** Increases when the page, not the reviewer, changes the selection. Earlier input was meant for another box. */
  presentationId = 0;
  message = { text: "", isError: false };

  get classNames() {
    return this.overview.classes.map(({ name }) => name);
  }

  get selectedBox() {
    return this.pendingBoxes.get(this.selection.key) ?? this.findBox(this.selection.key);
  }

  get undecidedBoxes() {
    return (this.image?.boxes ?? []).filter(isUndecided);
  }

  /** Whether the image is checked, for every class. */
  get isFullyChecked() {
    return Boolean(this.image?.checked) && !this.image.uncheckedClasses.length;
  }

  get visibleBoxes() {
    const boxes = new Map([...(this.image?.boxes ?? []).map((box) => [box.key, box]), ...this.pendingBoxes]);
    return [...boxes.values()].filter((box) => {
      if (box.origin === "drawn") return box.status !== "rejected";
      if (box.origin !== "near miss" || box.status === "accepted") return true;
      return this.showsNearMisses || box.key === this.selection.key;
    });
  }

  /** Return the saved state of a box. */
  findBox(key) {
    return this.image?.boxes.find((box) => box.key === key);
  }

  /** Return the smallest undecided box, since a large one is usually equipment. */
  findNextUndecided() {
    const getArea = ({ xyxy: [x1, y1, x2, y2] }) => (x2 - x1) * (y2 - y1);
    return this.undecidedBoxes.sort((a, b) => getArea(a) - getArea(b))[0];
  }

  setMessage(text, isError = false) {
    this.message = { text, isError };
  }

  setOverview(overview) {
    this.overview = overview;
    if (!this.classNames.includes(this.activeClass)) this.activeClass = this.classNames[0] ?? null;
  }

  /** Replace the displayed image's state with the server's latest. */
  updateImage(image) {
    this.image = image;
    this.setOverview(image.overview);
    this.clearHiddenSelection();
  }

  /** Select a box at the reviewer's request, or none with null. */
  selectBox(key) {
    this.#setSelection(key, true);
  }

  /** Select a box on the page's own initiative. While drawing, a class is chosen for the next box instead. */
  presentBox(key) {
    this.presentationId += 1;
    this.#setSelection(key, this.tool === "select");
  }

  /** Select a box that was just drawn or segmented, to adjust and annotate it. A class is chosen for the next box. */
  selectDrawnBox(key) {
    this.#setSelection(key, false);
  }

  clearHiddenSelection() {
    if (!this.visibleBoxes.includes(this.selectedBox)) this.selection = NO_SELECTION;
  }

  setTool(tool) {
    this.tool = tool;
    if (tool !== "select") this.selection = { ...this.selection, isClassTarget: false };
  }

  /** Highlight the selected box's class, if choosing a class would change it. */
  syncActiveClass() {
    if (this.selection.isClassTarget) this.activeClass = this.selectedBox.class;
  }

  #setSelection(key, isClassTarget) {
    this.selection = { key, isClassTarget };
    this.clearHiddenSelection();
    this.syncActiveClass();
  }
}
