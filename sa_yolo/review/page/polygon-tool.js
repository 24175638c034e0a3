// The Polygon tool: draws rings by hand, and moves, inserts and deletes the vertices of the selected box's polygons.

import { containsPoint, findEdge, findVertex, getDistance, getHitRadius, roundPoint, spliceRing } from "./geometry.js";

export class PolygonTool {
  #review;
  #viewer;
  #onChange;
  #draft = []; // the vertices of the ring that is being drawn
  #draftImageIndex = null;
  #preview = null; // the polygons during a drag
  #activeVertex = null; // { key, point }. It is identified by position, because an undo shifts the indices

  constructor(review, viewer, onChange) {
    this.#review = review;
    this.#viewer = viewer;
    this.#onChange = onChange;
  }

  get hasDraft() {
    return this.#draft.length > 0;
  }

  get canCloseRing() {
    return this.#draft.length >= 3;
  }

  get canDeleteVertex() {
    return this.hasDraft || Boolean(this.#findActiveVertex());
  }

  get hint() {
    if (this.hasDraft) return "Click each vertex, and then the first one again.";
    if (!this.#polygons.length) return "Click the first vertex. A ring in the selected box belongs to it.";
    return "Drag a vertex to move it, or an edge to add one. A new ring in the box is a hole or another part.";
  }

  get shapes() {
    if (this.hasDraft) return { lines: [this.#draft], vertex: this.#draft, active: [this.#draft[0]] };
    return {
      lines: this.#preview?.map((ring) => [...ring, ring[0]]),
      vertex: (this.#preview ?? this.#polygons).flat(),
      active: this.#findActiveVertex() ? [this.#activeVertex.point] : [],
    };
  }

  get #polygons() {
    const box = this.#review.state.selectedBox;
    return box && !box.polygonFrame ? box.polygons : []; // the server is still mapping those of a moved box
  }

  /** Discard a draft that belongs to another image, or to a tool that is no longer selected. */
  syncState() {
    const { tool, imageIndex } = this.#review.state;
    if (tool !== "polygon" || imageIndex !== this.#draftImageIndex) this.#draft = [];
    if (tool !== "polygon") this.#activeVertex = null;
    this.#draftImageIndex = imageIndex;
  }

  /** Start to move a vertex, or a new one on an edge. Without a movement, this selects or inserts the vertex. */
  startDrag(start, event) {
    if (this.hasDraft) return null;
    const radius = getHitRadius(event, this.#viewer);
    const vertex = findVertex(this.#polygons, start, radius);
    const edge = vertex ? null : findEdge(this.#polygons, start, radius);
    if (!vertex && !edge) return null;
    const { key } = this.#review.state.selection;
    const position = vertex ?? { ...edge, index: edge.index + 1 };
    const polygons = vertex ? this.#polygons : spliceRing(this.#polygons, position, 0, roundPoint(start));
    this.#activeVertex = { key, point: polygons[position.ringIndex][position.index] };
    let result = vertex ? null : polygons;
    return {
      move: (point) => {
        this.#activeVertex = { key, point: roundPoint(point) };
        this.#preview = result = spliceRing(polygons, position, 1, this.#activeVertex.point);
        this.#onChange();
      },
      end: (isCancelled) => {
        this.#preview = null;
        if (result && !isCancelled) this.#review.setPolygons(key, result, "person");
        this.#onChange();
      },
    };
  }

  /** Extend or close the draft. Without one, a click in another box selects that box. */
  handleClick(point, event, clickedKey) {
    const { state } = this.#review;
    const isInSelected = state.selectedBox && containsPoint(state.selectedBox.xyxy, point);
    const isNear = (vertex) => getDistance(vertex, point) <= getHitRadius(event, this.#viewer);
    if (!this.hasDraft && !isInSelected && state.findBox(clickedKey)?.polygons.length) state.selectBox(clickedKey);
    else if (this.canCloseRing && isNear(this.#draft[0])) this.closeRing();
    else this.#draft.push(roundPoint(point));
    this.#onChange();
  }

  closeRing() {
    if (!this.canCloseRing) return;
    const ring = this.#draft;
    const { state } = this.#review;
    const box = state.selectedBox;
    const isInSelected = box && ring.some((vertex) => containsPoint(box.xyxy, vertex));
    if (!isInSelected && !state.activeClass) return state.setMessage("Add a class first.", true);
    this.#draft = [];
    this.#review.setPolygons(isInSelected ? box.key : null, isInSelected ? [...this.#polygons, ring] : [ring], "person");
  }

  discardDraft() {
    this.#draft = [];
  }

  /** Delete the draft's last vertex, or else the selected one. The previous vertex is selected next. */
  deleteVertex() {
    if (this.hasDraft) return this.#draft.pop();
    const position = this.#findActiveVertex();
    if (!position) return;
    const polygons = this.#polygons;
    this.#activeVertex.point = polygons[position.ringIndex].at(position.index - 1);
    this.#review.setPolygons(this.#activeVertex.key, spliceRing(polygons, position, 1), "person");
  }

  #findActiveVertex() {
    if (!this.#activeVertex || this.#activeVertex.key !== this.#review.state.selection.key) return null;
    return findVertex(this.#preview ?? this.#polygons, this.#activeVertex.point, 0);
  }
}
