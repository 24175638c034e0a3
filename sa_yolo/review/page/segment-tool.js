// The Segment tool: turns clicks and rough boxes into polygons, and tells the server which embeddings to compute ahead.
// Its requests bypass the task queue, so that the page stays usable while an embedding is pending.

import { RequestError, getJson, postJson } from "./api.js";
import { containsPoint, getBounds } from "./geometry.js";
import { Viewer } from "./viewer.js";

const PREFETCH_DEBOUNCE_MS = 250;
const PREFETCH_ENTRY_COUNT = 2;
const PREFETCH_BOX_COUNT = 4;
const HINTS = {
  stopped: "",
  "not downloaded": "This tool needs SAM 2.1, which is not on this computer yet.",
  loading: "Loading the model\u2026 You can click already.",
  encoding: "Analysing the image\u2026 You can click already.",
  ready: "Click an object, or drag a rough box round it. Further clicks refine it, and Shift and a click excludes.",
};

export class SegmentTool {
  /** A key of HINTS. */
  status = "stopped";
  isExcluding = false;

  #review;
  #viewer;
  #onChange;
  #chain = Promise.resolve();
  #pendingPrompts = new Set();
  /** By polygons, the { target, prompt } that gave them. So an undo also restores the earlier prompt. */
  #requests = new Map();
  #imageIndex = null;
  #prefetch = { signature: "", timer: null, controller: null };

  constructor(review, viewer, onChange) {
    this.#review = review;
    this.#viewer = viewer;
    this.#onChange = onChange;
  }

  get hint() {
    return this.#pendingPrompts.size && this.status === "ready" ? "Segmenting\u2026" : HINTS[this.status];
  }

  get shapes() {
    const pendingPrompts = [...this.#pendingPrompts];
    const prompts = [...pendingPrompts, this.#findRequest(this.#review.state.selectedBox)?.prompt];
    const points = prompts.flatMap((prompt) => prompt?.points ?? []);
    const getOutline = ([x1, y1, x2, y2]) => [[x1, y1], [x2, y1], [x2, y2], [x1, y2], [x1, y1]];
    return {
      lines: pendingPrompts.filter(({ box }) => box).map(({ box }) => getOutline(box)),
      included: points.filter(([, , isPositive]) => isPositive),
      excluded: points.filter(([, , isPositive]) => !isPositive),
    };
  }

  /** Have the server load the model. If it cannot, say why, and select the Polygon tool instead. */
  start(allowDownload = false) {
    if (!["stopped", "not downloaded"].includes(this.status)) return;
    const { state } = this.#review;
    this.status = "loading";
    this.#chain = this.#chain.then(async () => {
      try {
        const { status } = await postJson("segmenter/start", { allowDownload });
        this.status = status === "ready" ? "encoding" : status;
      } catch (error) {
        this.status = "stopped";
        if (state.tool === "segment") state.setTool("polygon");
        state.setMessage(`${error.message} The Polygon tool draws by hand.`, true);
      }
      this.#onChange();
    });
  }

  /** Call this whenever the state or the view changes. */
  syncState() {
    const { tool, imageIndex, selection } = this.#review.state;
    if (imageIndex !== this.#imageIndex) {
      this.#requests.clear();
      this.#pendingPrompts.clear();
      this.isExcluding = false;
      if (this.status === "ready") this.status = "encoding";
    }
    this.#imageIndex = imageIndex;
    const signature = `${tool} ${imageIndex} ${selection.key} ${this.#viewer.region} ${this.#isStarted}`;
    if (signature === this.#prefetch.signature) return;
    this.#prefetch.signature = signature;
    clearTimeout(this.#prefetch.timer);
    if (tool !== "segment" || !this.#isStarted || imageIndex === null) return;
    this.#prefetch.timer = setTimeout(() => this.#prefetchEmbeddings(), PREFETCH_DEBOUNCE_MS);
  }

  /** Refine the selected object if the click is near it. Otherwise segment the clicked box, or a new object. */
  handleClick(point, event, clickedKey) {
    const { state } = this.#review;
    const isPositive = !(this.isExcluding || event.shiftKey || event.altKey);
    const click = [...point, isPositive];
    this.#enqueuePrompt({ box: null, points: [click] }, () => {
      const selected = state.selectedBox;
      const clicked = state.findBox(clickedKey);
      const isNear = selected && containsPoint(Viewer.getZoomRegion(selected.xyxy), point);
      const isInSelected = selected && containsPoint(selected.xyxy, point);
      if (!isPositive || (isNear && (isInSelected || !this.#isSameKind(clicked)))) return selected ?? clicked;
      return this.#isSameKind(clicked) ? clicked : null;
    });
  }

  /** Segment a new object. */
  handleBox(xyxy) {
    this.#enqueuePrompt({ box: xyxy, points: [] }, () => null);
  }

  /** Deselect after the pending prompts, so that the next click starts a new object. */
  finishObject() {
    this.isExcluding = false;
    this.#chain = this.#chain.then(() => {
      this.#review.state.selectBox(null);
      this.#onChange();
    });
  }

  get #isStarted() {
    return ["encoding", "ready"].includes(this.status);
  }

  /** A click inside a box of another class, such as equipment, is meant for a new object on it. */
  #isSameKind(box) {
    return box?.class === this.#review.state.activeClass && box.status !== "rejected";
  }

  #findRequest(box) {
    return box && this.#requests.get(JSON.stringify(box.polygons));
  }

  /** Return the request that refining `box` extends, or with no box, the one that starts a new object. */
  #getBaseRequest(box) {
    const target = { imageIndex: this.#imageIndex, region: box?.xyxy ?? this.#viewer.region, isObject: Boolean(box) };
    return this.#findRequest(box) ?? { target, prompt: { box: box?.xyxy ?? null, points: [] } };
  }

  /** Prompts run in order, and `findBox` is called only then, so that a quick second click refines the first. */
  #enqueuePrompt(input, findBox) {
    const { state } = this.#review;
    if (!state.image) return;
    const { presentationId } = state;
    const newObjectRequest = this.#getBaseRequest(null);
    const requireCurrent = () => {
      if (presentationId === state.presentationId && this.#pendingPrompts.has(input)) return;
      throw new RequestError("A click was not applied, because the page moved on before its polygon was ready.");
    };
    const runPrompt = async () => {
      if (!this.#isStarted) return;
      requireCurrent();
      const box = findBox();
      if (!box && input.points[0]?.[2] === false) throw new RequestError("Click the object first, and then exclude.");
      const { target, prompt } = box ? this.#getBaseRequest(box) : newObjectRequest;
      const request = { target, prompt: extendPrompt(prompt, input) };
      const { polygons } = await postJson("segmenter/prompt", request);
      requireCurrent();
      if (!polygons.length) throw new RequestError("Nothing was found there. Click elsewhere, or draw by hand.");
      this.#requests.set(JSON.stringify(polygons), request);
      await this.#review.setPolygons(box?.key ?? null, polygons, "model");
    };
    this.#pendingPrompts.add(input);
    this.#chain = this.#chain
      .then(runPrompt)
      .catch((error) => state.setMessage(error.message, true))
      .then(() => {
        this.#pendingPrompts.delete(input);
        this.#prefetch.signature = ""; // the prompt may have displaced the server's queue
        this.#onChange();
      });
    this.#onChange();
  }

  /** Send the regions in which a click is likely, most likely first. The server responds when the first is ready. */
  async #prefetchEmbeddings() {
    const { state, queue } = this.#review;
    this.#prefetch.controller?.abort();
    const { signal } = (this.#prefetch.controller = new AbortController());
    const getTarget = (box) => this.#getBaseRequest(box).target;
    const currentTargets = [state.selectedBox, null].map(getTarget);
    const otherBoxes = state.visibleBoxes.filter((box) => this.#isSameKind(box) && !box.polygons.length);
    const otherTargets = otherBoxes.slice(0, PREFETCH_BOX_COUNT).map(getTarget);
    const nextEntries = queue.listNextEntries().slice(0, PREFETCH_ENTRY_COUNT);
    try {
      const [nextTarget, ...laterTargets] = await Promise.all(nextEntries.map(fetchEntryTarget));
      const targets = [...currentTargets, nextTarget, ...otherTargets, ...laterTargets].filter(Boolean);
      await postJson("segmenter/targets", { targets }, { signal });
      this.status = "ready";
      this.#onChange();
    } catch {
      // A later call replaced this one, or the next click shows the error.
    }
  }
}

/** Add `input` to a prompt. Its box grows to contain an included point, because the model stays inside the box. */
function extendPrompt(prompt, input) {
  const points = [...prompt.points, ...input.points];
  const box = input.box ?? prompt.box;
  const includedPoints = points.filter(([, , isPositive]) => isPositive);
  return { box: box && getBounds([[box.slice(0, 2), box.slice(2)], includedPoints]), points };
}

async function fetchEntryTarget({ imageIndex, key }) {
  const image = await getJson(`images/${imageIndex}`);
  const box = image.boxes.find((candidate) => candidate.key === key);
  return { imageIndex, region: box?.xyxy ?? [0, 0, image.width, image.height], isObject: Boolean(box) };
}
