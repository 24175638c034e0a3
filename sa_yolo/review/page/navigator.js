// The open queue, the position in it, and the history that Back follows.
// A location is { queueName, imageIndex, entryKey, key }, where `key` is that of the selected box.

import { RequestError, getJson } from "./api.js";

const MIN_COVERAGE_FRACTION = 0.98; // of an image's area; with this much visible, the full image counts as viewed
const PREFETCH_WINDOW = 1000; // entries

export class QueueNavigator {
  queueName = "";
  entries = []; // each has imageIndex, a box's key or null, and isDone
  entryIndex = -1;

  #state;
  #viewer;
  #imageLoader;
  #history = [];

  constructor(state, viewer, imageLoader) {
    this.#state = state;
    this.#viewer = viewer;
    this.#imageLoader = imageLoader;
  }

  get entry() {
    return this.entries[this.entryIndex];
  }

  get location() {
    const { imageIndex, selection } = this.#state;
    return { queueName: this.queueName, imageIndex, entryKey: this.entry?.key, key: selection.key };
  }

  get canGoBack() {
    return this.#history.length > 0 || this.entryIndex > 0;
  }

  /** Return the pending entries that follow the current one. */
  listNextEntries() {
    return this.entries.slice(this.entryIndex + 1, this.entryIndex + PREFETCH_WINDOW).filter((entry) => !entry.isDone);
  }

  /** Open the queue and the entry from the URL fragment, which survives a reload, or else the default queue. */
  async openInitialQueue(name, entryIndex) {
    const state = this.#state;
    state.setOverview(await getJson("overview"));
    state.setTool(state.overview.kind === "photos" ? "draw" : "select");
    await this.openQueue(name || (state.overview.kind === "photos" ? "next" : "findings"), entryIndex);
    if (!name && !this.entries.length) {
      await this.openQueue("next");
      state.setMessage("There are no findings to go through, so these are the images to label first.");
    }
    if (!state.classNames.length) state.setMessage("Add a class, and then draw a box round each such defect.");
  }

  /** Show a queue's entry at `entryIndex`, or by default its first pending one. */
  async openQueue(name, entryIndex = -1) {
    const entries = await fetchEntries(name);
    if (!entries.length) this.#state.setMessage("This list is empty.");
    const firstPendingIndex = entries.findIndex((entry) => !entry.isDone);
    await this.#showEntry(name, entries, entries[entryIndex] ? entryIndex : Math.max(firstPendingIndex, 0));
  }

  async goToEntry(entryIndex) {
    await this.#showEntry(this.queueName, this.entries, Math.min(Math.max(entryIndex, 0), this.entries.length - 1));
  }

  async goToLocation({ queueName, imageIndex, entryKey, key }) {
    const entries = queueName === this.queueName ? this.entries : await fetchEntries(queueName);
    const entryIndex = entries.findIndex((entry) => entry.imageIndex === imageIndex && entry.key === entryKey);
    if (entryIndex < 0) throw new RequestError("That image is no longer in this list.");
    if (entries[entryIndex] !== this.entry) await this.#showEntry(queueName, entries, entryIndex);
    this.presentBox(key);
  }

  /** Return to the last decision or skip. If there is none, go to the previous entry. */
  async goBack() {
    this.forgetLocation(this.location);
    if (!this.#history.length) return this.goToEntry(this.entryIndex - 1);
    await this.goToLocation(this.#history.at(-1));
    this.#history.pop();
  }

  /** From a completed entry, as when browsing earlier decisions, advance by exactly one. */
  async skipEntry() {
    if (!this.entry) return;
    this.rememberLocation(this.location);
    if (this.entry.isDone && this.entryIndex + 1 < this.entries.length) await this.goToEntry(this.entryIndex + 1);
    else await this.advanceQueue();
  }

  /** Go to the next pending entry, wrapping around to the skipped ones. */
  async advanceQueue() {
    if (await this.#showNextPendingEntry()) return;
    await this.reloadDoneFlags(); // they are provisional while the server is still identifying images
    if (await this.#showNextPendingEntry()) return;
    const hint = this.entry?.key ? " To train on images, mark them as wholly checked under Label next." : "";
    this.#state.setMessage(`Everything in this list is done.${hint}`);
  }

  rememberLocation(location) {
    this.forgetLocation(location);
    this.#history.push(location);
  }

  /** Remove `location` from the history if it is the latest. */
  forgetLocation(location) {
    const latest = this.#history.at(-1);
    if (latest && Object.keys(location).every((name) => latest[name] === location[name])) this.#history.pop();
  }

  /** Select a box of the current image, or none with null, and bring it into view. */
  presentBox(key) {
    this.#state.presentBox(key);
    const xyxy = this.#state.selectedBox?.xyxy;
    if (!xyxy) return;
    const [left, top, right, bottom] = this.#viewer.region;
    const [x, y] = [(xyxy[0] + xyxy[2]) / 2, (xyxy[1] + xyxy[3]) / 2];
    if (x < left || x > right || y < top || y > bottom) this.#viewer.zoomTo(xyxy);
  }

  /** Record the server's latest state of an image. */
  updateImage(imageIndex, image) {
    if (imageIndex === this.#state.imageIndex) this.#state.updateImage(image);
    const decidedKeys = new Set(image.boxes.filter((box) => box.status !== "unchecked").map((box) => box.key));
    for (const entry of this.entries) {
      if (entry.imageIndex !== imageIndex) continue;
      entry.isDone = entry.key
        ? image.checked || decidedKeys.has(entry.key)
        : image.checked && !image.uncheckedClasses.length;
    }
  }

  async reloadImage() {
    const { imageIndex } = this.#state;
    if (imageIndex !== null) this.updateImage(imageIndex, await getJson(`images/${imageIndex}`));
  }

  /** Update every entry's isDone, and keep the order. Entries that `watch` has added since are appended. */
  async reloadDoneFlags() {
    const getId = ({ imageIndex, key }) => `${imageIndex} ${key}`;
    const latestEntries = await fetchEntries(this.queueName === "next" ? "photos" : this.queueName);
    const doneIds = new Set(latestEntries.filter((entry) => entry.isDone).map(getId));
    for (const entry of this.entries) entry.isDone = doneIds.has(getId(entry));
    const knownIds = new Set(this.entries.map(getId));
    if (this.queueName !== "next") this.entries.push(...latestEntries.filter((entry) => !knownIds.has(getId(entry))));
  }

  /** Call this whenever the view changes. */
  recordViewCoverage() {
    const [x1, y1, x2, y2] = this.#viewer.region;
    const { image } = this.#state;
    if (image && (x2 - x1) * (y2 - y1) >= MIN_COVERAGE_FRACTION * image.width * image.height) {
      this.#state.hasViewedFullImage = true;
    }
  }

  async #showNextPendingEntry() {
    for (let step = 1; step <= this.entries.length; step += 1) {
      const entryIndex = (this.entryIndex + step) % this.entries.length;
      const entry = this.entries[entryIndex];
      if (entry.isDone) continue;
      const image = await getJson(`images/${entry.imageIndex}`);
      this.updateImage(entry.imageIndex, image); // another tab may have decided it
      if (entry.isDone) continue;
      if (entryIndex <= this.entryIndex) {
        this.#state.setMessage("That was the end of the list. These are the ones that you skipped.");
      }
      await this.#showEntry(this.queueName, this.entries, entryIndex, image);
      return true;
    }
    return false;
  }

  /** Load an entry, and then change the position, the state and the viewer together. */
  async #showEntry(queueName, entries, entryIndex, loadedImage) {
    const state = this.#state;
    const entry = entries[entryIndex];
    if (!entry) {
      Object.assign(this, { queueName, entries, entryIndex: -1 });
      Object.assign(state, { imageIndex: null, image: null });
      state.presentBox(null);
      return this.#viewer.show(null, 1, 1);
    }
    const image = loadedImage ?? (await getJson(`images/${entry.imageIndex}`));
    const xyxy = image.boxes.find((box) => box.key === entry.key)?.xyxy;
    const { showImage, errorMessage } = await this.#imageLoader.loadImage(entry.imageIndex, image, xyxy);

    showImage();
    if (errorMessage) state.setMessage(errorMessage, true);
    Object.assign(this, { queueName, entries, entryIndex });
    Object.assign(state, { imageIndex: entry.imageIndex, isImageLoaded: !errorMessage, hasViewedFullImage: false });
    state.pendingBoxes.clear();
    this.updateImage(entry.imageIndex, image);
    state.presentBox(entry.key ?? state.findNextUndecided()?.key ?? null);
    this.recordViewCoverage();
    this.#imageLoader.prefetchImages(this.listNextEntries());
  }
}

async function fetchEntries(queueName) {
  return (await getJson(`queues/${queueName}`)).map(([imageIndex, key, isDone]) => ({ imageIndex, key, isDone }));
}
