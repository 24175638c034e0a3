// Selects among the drawing tools, and renders their buttons, hints and overlay.

import { renderOverlay } from "./overlay.js";
import { getElement } from "./panel.js";
import { PolygonTool } from "./polygon-tool.js";
import { ScaleTool } from "./scale-tool.js";
import { SegmentTool } from "./segment-tool.js";

const TOOL_NAMES = ["draw", "segment", "polygon", "scale"]; // also the ids of their buttons

export class Toolbox {
  polygon;
  segment;
  scale;
  /** By button id. */
  commands = {
    ...Object.fromEntries(TOOL_NAMES.map((name) => [name, () => this.#toggleTool(name)])),
    "download-model": () => this.segment.start(true),
    exclude: () => (this.segment.isExcluding = this.#state.tool === "segment" && !this.segment.isExcluding),
    "new-object": () => this.finishObject(),
    "close-ring": () => this.polygon.closeRing(),
    "delete-vertex": () => this.polygon.deleteVertex(),
    "clear-scale": () => this.scale.clearPoints(),
    "save-scale": () => this.scale.saveScale(["first-side", "second-side"].map((id) => getElement(id).valueAsNumber)),
    "remove-polygon": () => this.#review.setPolygons(this.#state.selection.key, [], "person"),
  };

  #review;
  #state;
  #viewer;
  #overlay = getElement("tool-overlay");

  constructor(review, viewer, onChange) {
    this.#review = review;
    this.#state = review.state;
    this.#viewer = viewer;
    this.polygon = new PolygonTool(review, viewer, onChange);
    this.segment = new SegmentTool(review, viewer, onChange);
    this.scale = new ScaleTool(review, viewer, onChange);
  }

  /** Handle a box that was dragged out in the viewer. */
  handleBox(xyxy) {
    if (this.#state.tool === "segment") this.segment.handleBox(xyxy);
    else this.#review.drawBox(xyxy);
  }

  /** Discard the unfinished ring, or else select no box. */
  finishObject() {
    if (this.polygon.hasDraft) return this.polygon.discardDraft();
    this.#state.selectBox(null);
    if (this.#state.tool === "segment") this.segment.finishObject();
  }

  render() {
    const { polygon, segment, scale } = this;
    const { tool: name, selectedBox, overview } = this.#state;
    for (const tool of [polygon, segment, scale]) tool.syncState();
    const tool = { polygon, segment, scale }[name] ?? null;
    this.#viewer.tool = tool;
    this.#viewer.drawing = name === "draw" || name === "segment";
    renderOverlay(this.#overlay, this.#viewer, tool?.shapes ?? {});

    for (const id of TOOL_NAMES) getElement(id).setAttribute("aria-pressed", id === name);
    for (const element of document.querySelectorAll("[data-tools]")) {
      element.hidden = !element.dataset.tools.split(" ").includes(name);
    }
    getElement("viewer").dataset.tool = name;
    getElement("tool-hint").textContent = tool?.hint ?? "";
    getElement("download-model").hidden = !(name === "segment" && segment.status === "not downloaded");
    getElement("exclude").setAttribute("aria-pressed", segment.isExcluding);
    getElement("close-ring").disabled = !polygon.canCloseRing;
    getElement("delete-vertex").disabled = !polygon.canDeleteVertex;
    getElement("remove-polygon").disabled = !selectedBox?.polygons.length;
    getElement("scale").hidden = overview?.kind !== "results";
    getElement("save-scale").disabled = !scale.isComplete;
    getElement("undo").disabled = !(polygon.hasDraft || this.#review.writer.undoStack.top);
  }

  #toggleTool(name) {
    this.#state.setTool(this.#state.tool === name ? "select" : name);
    if (this.#state.tool === "segment") this.segment.start();
    getElement("viewer").focus();
  }
}
