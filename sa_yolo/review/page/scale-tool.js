// The Scale tool: marks the four corners of a rectangle of known size, which gives a fixed view's areas in square metres.

import { postJson } from "./api.js";
import { findVertex, getHitRadius, roundPoint } from "./geometry.js";

const CORNER_COUNT = 4;

export class ScaleTool {
  #review;
  #viewer;
  #onChange;
  #points = [];
  #imageIndex = null;

  constructor(review, viewer, onChange) {
    this.#review = review;
    this.#viewer = viewer;
    this.#onChange = onChange;
  }

  get isComplete() {
    return this.#points.length === CORNER_COUNT;
  }

  get hint() {
    if (this.isComplete) return "Drag a corner to adjust it. Enter the lengths of the blue side and of the green one.";
    return `Click corner ${this.#points.length + 1} of a rectangle of known size, on the surface that has the defects.`;
  }

  get shapes() {
    const points = this.#points;
    const outline = this.isComplete ? [...points, points[0]] : points;
    return {
      lines: points.length ? [outline] : [],
      firstSide: points.length > 1 ? [points.slice(0, 2)] : [],
      secondSide: points.length > 2 ? [points.slice(1, 3)] : [],
      corner: points,
    };
  }

  syncState() {
    if (this.#review.state.imageIndex !== this.#imageIndex) this.clearPoints();
    this.#imageIndex = this.#review.state.imageIndex;
  }

  clearPoints() {
    this.#points = [];
  }

  handleClick(point) {
    if (!this.isComplete) this.#points.push(roundPoint(point));
    this.#onChange();
  }

  startDrag(start, event) {
    const vertex = findVertex([this.#points], start, getHitRadius(event, this.#viewer));
    const points = this.#points;
    const move = (point) => {
      points[vertex.index] = roundPoint(point);
      this.#onChange();
    };
    return vertex && { move, end: () => {} };
  }

  /** @param lengths In metres, of the first side and of the second. */
  saveScale(lengths) {
    const { state } = this.#review;
    if (!lengths.every((length) => length > 0)) return state.setMessage("Enter both lengths, in metres.", true);
    const [url, content] = [`images/${this.#imageIndex}/scale`, { points: [...this.#points], size_m: lengths }];
    this.#review.enqueueAction(async () => state.setMessage((await postJson(url, content)).message), { isWrite: true });
  }
}
