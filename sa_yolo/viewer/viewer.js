// An image viewer with boxes, polygons, zoom and pan, by mouse, keyboard or touch. Boxes are [x1, y1, x2, y2] in the
// pixels of the EXIF-transposed original, whatever the size of the displayed bitmap.
//
//   const viewer = new Viewer(element, { onSelect: (id) => viewer.select(id) });
//   viewer.show(image, 4000, 3000);  // a loaded <img> or an ImageBitmap
//   viewer.setBoxes([{ id: 7, xyxy: [10, 20, 90, 60], caption: "broken 0.85", colour: "#ffb000" }]);
//   viewer.select(7);
//   viewer.zoomTo([10, 20, 90, 60]);

export class Viewer {
  static MAX_SCALE = 24; // screen pixels per image pixel
  static ZOOM_STEP = 1.5;
  static DRAG_THRESHOLD_PIXELS = 5; // a shorter movement is a click
  static PAN_PIXELS = 80;
  static NUDGE_PIXELS = 3;
  static HANDLE_MARGIN = 14; // screen pixels beyond the image's edge, for the handles of a box that touches it
  static OVERVIEW_WIDTH = 320;
  static OVERVIEW_MARGIN = 8;
  static ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
  // For each corner, the indices of its x and y in xyxy.
  static CORNERS = ["0,1", "2,1", "0,3", "2,3"];
  static #paths = new WeakMap(); // SVG path data by polygons, so that panning does not format it again

  /**
   * An object that takes over the pointer from box editing, or null. Points are in image pixels.
   * handleClick(point, event, id) gets each click, with the id of the box there. The optional startDrag(point, event)
   * returns { move(point), end(isCancelled) } to handle a drag, or null to leave it to the viewer.
   */
  tool = null;

  #element;
  #callbacks;
  #canvas;
  #overview;
  #boxLayer;
  #image = { bitmap: null, width: 1, height: 1 };
  #patch = null;
  #boxes = [];
  #selectedId = null;
  #view = { scale: 1, left: 0, top: 0 }; // left and top are the image coordinates of the element's corner
  #requestedRegion = null; // the argument of the last fitRegion, until the user moves the view
  #size = { width: 1, height: 1 };
  #pointers = new Map();
  #gesture = null;
  #isPaintScheduled = false;

  /**
   * @param element The container element.
   * @param callbacks Any of onSelect(id), onDeselect(), onView(), onChange(id, xyxy) and onDraw(xyxy).
   *     Without onChange boxes cannot be moved, and without onDraw none can be drawn.
   * @param toolbarParent The element that gets the zoom buttons. By default they overlay the image.
   */
  constructor(element, callbacks = {}, toolbarParent = element) {
    this.#element = element;
    this.#callbacks = callbacks;
    element.classList.add("viewer");
    element.classList.toggle("editable", Boolean(callbacks.onChange));
    element.tabIndex = 0;
    element.setAttribute("role", "group");
    element.setAttribute("aria-label", "Image. Plus and minus zoom, the arrows pan, and 0 shows all of it.");
    this.#canvas = Viewer.#createChild(element, "canvas", "viewer-photo");
    this.#boxLayer = Viewer.#createChild(element, "div", "viewer-boxes");
    this.#overview = Viewer.#createChild(element, "canvas", "viewer-overview");
    this.#overview.addEventListener("click", () => this.fitImage());
    this.#addButtons(toolbarParent);

    element.addEventListener("pointerdown", (event) => this.#onPointerDown(event));
    element.addEventListener("pointermove", (event) => this.#onPointerMove(event));
    element.addEventListener("pointerup", (event) => this.#onPointerUp(event));
    element.addEventListener("pointercancel", (event) => this.#onPointerUp(event));
    element.addEventListener("wheel", (event) => this.#onWheel(event), { passive: false });
    element.addEventListener("keydown", (event) => this.handleKey(event));
    new ResizeObserver(() => this.#onResize()).observe(element);
  }

  /** Show an image of this original size, with no boxes. `bitmap` may be downscaled, or null for a blank view. */
  show(bitmap, width, height) {
    this.#image = { bitmap, width, height };
    this.#patch = null;
    this.#boxes = [];
    this.#selectedId = null;
    this.#gesture?.drag?.end(true);
    this.#gesture = null;
    this.fitImage();
  }

  /** Overlay a higher-resolution bitmap on the region `xyxy`. */
  setPatch(bitmap, xyxy) {
    this.#patch = { bitmap, xyxy };
    this.#schedulePaint();
  }

  /**
   * Replace the boxes. Each has an id and xyxy, and optionally a caption, a colour, the flags dashed and faint, and
   * polygons: rings of [x, y], filled by the even-odd rule. They are scaled from the box `polygonFrame` to xyxy.
   */
  setBoxes(boxes) {
    this.#boxes = boxes.map((box) => ({ ...box, polygonFrame: box.polygonFrame ?? box.xyxy }));
    this.#renderBoxes();
    this.#positionOverview();
  }

  /** Select the box with this id, or none with null. */
  select(id) {
    this.#selectedId = id;
    this.#renderBoxes();
  }

  /** Whether a drag draws a new box. Otherwise it does so only with Shift. */
  get drawing() {
    return this.#element.classList.contains("drawing");
  }

  set drawing(isEnabled) {
    this.#element.classList.toggle("drawing", isEnabled);
  }

  /** Screen pixels per image pixel. */
  get scale() {
    return this.#view.scale;
  }

  /** The visible region, as xyxy in image pixels. */
  get region() {
    return this.#clipBox([...this.#toImage([0, 0]), ...this.#toImage([this.#size.width, this.#size.height])]);
  }

  /** Convert a point in image pixels to screen pixels within the element. */
  getScreenPoint([x, y]) {
    return this.#toScreen([x, y, x, y]).slice(0, 2);
  }

  fitImage() {
    this.fitRegion([0, 0, this.#image.width, this.#image.height]);
  }

  /** Zoom to a box, with a margin for context. */
  zoomTo(xyxy) {
    this.fitRegion(Viewer.getZoomRegion(xyxy));
  }

  /** Return the region that zoomTo shows. It may extend beyond the image. */
  static getZoomRegion([x1, y1, x2, y2]) {
    const margin = Math.max(60, 0.8 * Math.max(x2 - x1, y2 - y1));
    return [x1 - margin, y1 - margin, x2 + margin, y2 + margin];
  }

  /** Zoom and pan so that the region `xyxy` fits the viewport. */
  fitRegion(xyxy) {
    this.#measureSize();
    const [x1, y1, x2, y2] = xyxy;
    const scale = this.#getScaleToFit(x2 - x1, y2 - y1);
    this.#setView(scale, [(x1 + x2) / 2, (y1 + y2) / 2], this.#getCentre());
    this.#requestedRegion = xyxy;
  }

  zoomBy(factor, point = this.#getCentre()) {
    this.#setView(this.#view.scale * factor, this.#toImage(point), point);
  }

  /** Handle a keyboard event, and return whether it was consumed. A page may forward events from other elements. */
  handleKey(event) {
    if (event.defaultPrevented || event.ctrlKey || event.metaKey) return false;
    const arrow = Viewer.ARROWS[event.key];
    if (arrow && event.shiftKey) this.#nudgeSelectedBox(arrow, event.altKey);
    else if (event.altKey) return false;
    else if (arrow) this.#panBy(-arrow[0] * Viewer.PAN_PIXELS, -arrow[1] * Viewer.PAN_PIXELS);
    else if (event.key === "+" || event.key === "=") this.zoomBy(Viewer.ZOOM_STEP);
    else if (event.key === "-") this.zoomBy(1 / Viewer.ZOOM_STEP);
    else if (event.key === "0") this.fitImage();
    else if (event.key === "Enter" && this.drawing) this.#drawAtCentre();
    else return false;
    event.preventDefault();
    return true;
  }

  static #createChild(parent, tag, className) {
    const child = parent.appendChild(document.createElement(tag));
    child.className = className;
    return child;
  }

  #addButtons(parent) {
    const toolbar = Viewer.#createChild(parent, "div", "viewer-buttons");
    const buttons = [
      ["+", "Zoom in", () => this.zoomBy(Viewer.ZOOM_STEP)],
      ["\u2212", "Zoom out", () => this.zoomBy(1 / Viewer.ZOOM_STEP)],
      ["Whole", "Whole image", () => this.fitImage()],
    ];
    for (const [text, name, action] of buttons) {
      const button = Viewer.#createChild(toolbar, "button", "");
      button.type = "button";
      button.textContent = text;
      button.setAttribute("aria-label", name);
      button.addEventListener("click", action);
    }
  }

  // View transform

  #measureSize() {
    this.#size = { width: this.#element.clientWidth || 1, height: this.#element.clientHeight || 1 };
  }

  #onResize() {
    this.fitRegion(this.#requestedRegion ?? this.region);
  }

  #getCentre() {
    return [this.#size.width / 2, this.#size.height / 2];
  }

  #getMinScale() {
    return this.#getScaleToFit(this.#image.width, this.#image.height);
  }

  #getScaleToFit(width, height) {
    const getUsableLength = (side) => Math.max(side - 2 * this.#getEdgeMargin(), 1);
    return Math.min(getUsableLength(this.#size.width) / width, getUsableLength(this.#size.height) / height);
  }

  #getEdgeMargin() {
    return this.#callbacks.onChange ? Viewer.HANDLE_MARGIN : 0;
  }

  #toImage([x, y]) {
    const { scale, left, top } = this.#view;
    return [left + x / scale, top + y / scale];
  }

  /** Convert xyxy in image pixels to [left, top, width, height] in screen pixels. */
  #toScreen([x1, y1, x2, y2]) {
    const { scale, left, top } = this.#view;
    return [(x1 - left) * scale, (y1 - top) * scale, (x2 - x1) * scale, (y2 - y1) * scale];
  }

  #clipBox(xyxy) {
    const limits = [this.#image.width, this.#image.height];
    return xyxy.map((value, index) => Math.min(Math.max(value, 0), limits[index % 2]));
  }

  /** Align `imagePoint` with `screenPoint`, clamped so that the image stays in the viewport. */
  #setView(requestedScale, imagePoint, screenPoint) {
    const scale = Math.max(Math.min(requestedScale, Viewer.MAX_SCALE), this.#getMinScale());
    const getOffset = (axis, imageSide, screenSide) => {
      const overflow = imageSide - screenSide / scale;
      const edge = this.#getEdgeMargin() / scale;
      if (overflow <= -2 * edge) return overflow / 2;
      return Math.min(Math.max(imagePoint[axis] - screenPoint[axis] / scale, -edge), overflow + edge);
    };
    const left = getOffset(0, this.#image.width, this.#size.width);
    const top = getOffset(1, this.#image.height, this.#size.height);
    this.#view = { scale, left, top };
    this.#requestedRegion = null;
    this.#schedulePaint();
    this.#renderBoxes();
    this.#callbacks.onView?.();
  }

  #panBy(x, y) {
    this.#setView(this.#view.scale, this.#toImage([0, 0]), [x, y]);
  }

  // Painting

  /** Coalesce paints, because showing a finding changes the image, the view and the patch in succession. */
  #schedulePaint() {
    if (!this.#isPaintScheduled) queueMicrotask(() => this.#paintCanvas());
    this.#isPaintScheduled = true;
  }

  #paintCanvas() {
    this.#isPaintScheduled = false;
    const { bitmap, width, height } = this.#image;
    const pixelRatio = window.devicePixelRatio;
    this.#canvas.width = Math.round(this.#size.width * pixelRatio);
    this.#canvas.height = Math.round(this.#size.height * pixelRatio);
    const context = this.#canvas.getContext("2d");
    context.scale(pixelRatio, pixelRatio);
    if (bitmap && !this.#doesPatchFillView()) context.drawImage(bitmap, ...this.#toScreen([0, 0, width, height]));
    if (this.#patch) context.drawImage(this.#patch.bitmap, ...this.#toScreen(this.#patch.xyxy));
    this.#paintOverview();
  }

  #doesPatchFillView() {
    if (!this.#patch) return false;
    const [left, top, right, bottom] = this.#patch.xyxy;
    const [x1, y1, x2, y2] = this.region;
    return left <= x1 && top <= y1 && right >= x2 && bottom >= y2;
  }

  /** While zoomed in, draw a thumbnail of the image with the visible region outlined. */
  #paintOverview() {
    const { bitmap, width, height } = this.#image;
    this.#positionOverview();
    if (!this.#isZoomedIn()) return;
    const factor = Viewer.OVERVIEW_WIDTH / Math.max(width, height);
    this.#overview.width = Math.ceil(width * factor);
    this.#overview.height = Math.ceil(height * factor);
    const context = this.#overview.getContext("2d");
    context.drawImage(bitmap, 0, 0, width * factor, height * factor);
    const [x1, y1, x2, y2] = this.region.map((value) => value * factor);
    for (const [colour, lineWidth] of [["#000", 5], ["#fff", 2.5]]) {
      context.strokeStyle = colour;
      context.lineWidth = lineWidth;
      context.strokeRect(x1, y1, x2 - x1, y2 - y1);
    }
  }

  #isZoomedIn() {
    return Boolean(this.#image.bitmap) && this.#view.scale >= 1.05 * this.#getMinScale();
  }

  /** Put the thumbnail in the first corner where it occludes no box's outline. If there is none, hide it. */
  #positionOverview() {
    const aspectRatio = this.#image.width / this.#image.height;
    const width = Math.min(0.22 * this.#size.width, 0.4 * this.#size.height * aspectRatio);
    const height = width / aspectRatio;
    const margin = Viewer.OVERVIEW_MARGIN;
    const [right, bottom] = [this.#size.width - width - margin, this.#size.height - height - margin];
    const screenBoxes = this.#boxes.map((box) => this.#toScreen(box.xyxy));
    const isFree = ([x, y]) =>
      screenBoxes.every(([left, top, boxWidth, boxHeight]) => {
        const insets = [x - left, y - top, left + boxWidth - x - width, top + boxHeight - y - height];
        const isInside = insets.every((inset) => inset > margin);
        return isInside || insets.some((inset, index) => inset < -margin - [width, height][index % 2]);
      });
    const corner = this.#isZoomedIn() && [[right, bottom], [margin, bottom], [margin, margin]].find(isFree);
    this.#overview.hidden = !corner;
    if (!corner) return;
    const [left, top] = corner.map((value) => `${value}px`);
    Object.assign(this.#overview.style, { left, top, width: `${width}px`, height: `${height}px` });
  }

  #renderBoxes() {
    const gesture = this.#gesture;
    const isDragged = (box) => gesture?.xyxy && box.id === gesture.id;
    const visibleBoxes = this.#boxes.map((box) => (isDragged(box) ? { ...box, xyxy: gesture.xyxy } : box));
    if (gesture?.kind === "draw" && gesture.xyxy) {
      visibleBoxes.push({ xyxy: gesture.xyxy, colour: "#fff", dashed: true });
    }
    this.#boxLayer.replaceChildren(...visibleBoxes.map((box) => this.#createBoxElement(box)));
  }

  #createBoxElement(box) {
    const element = document.createElement("div");
    const [left, top, width, height] = this.#toScreen(box.xyxy);
    const isSelected = box.id === this.#selectedId;
    element.className = "viewer-box";
    element.classList.toggle("selected", isSelected);
    element.classList.toggle("dashed", Boolean(box.dashed));
    element.classList.toggle("faint", Boolean(box.faint));
    element.classList.toggle("at-top", top < 40);
    element.classList.toggle("at-right", left > this.#size.width - 200);
    element.style.setProperty("--colour", box.colour ?? "#ffb000");
    Object.assign(element.style, { left: `${left}px`, top: `${top}px`, width: `${width}px`, height: `${height}px` });
    if (box.polygons?.length) element.append(Viewer.#createPolygonElement(box));
    if (box.caption) Viewer.#createChild(element, "span", "viewer-caption").textContent = box.caption;
    if (isSelected && this.#callbacks.onChange && !this.tool) {
      for (const corner of Viewer.CORNERS) {
        Viewer.#createChild(element, "span", "viewer-handle").dataset.corner = corner;
      }
    }
    return element;
  }

  /** The element fills its box, so the polygons follow every move and resize of it. */
  static #createPolygonElement({ polygons, polygonFrame: [x1, y1, x2, y2] }) {
    const namespace = "http://www.w3.org/2000/svg";
    const element = document.createElementNS(namespace, "svg");
    element.setAttribute("class", "viewer-polygons");
    element.setAttribute("viewBox", [x1, y1, x2 - x1, y2 - y1].join(" "));
    element.setAttribute("preserveAspectRatio", "none");
    if (!Viewer.#paths.has(polygons)) Viewer.#paths.set(polygons, polygons.map((ring) => `M${ring.join("L")}Z`).join(""));
    element.appendChild(document.createElementNS(namespace, "path")).setAttribute("d", Viewer.#paths.get(polygons));
    return element;
  }

  // Mouse and touch

  #getEventPoint(event) {
    const bounds = this.#element.getBoundingClientRect();
    return [event.clientX - bounds.left, event.clientY - bounds.top];
  }

  /** Return the smallest box at a screen point, so that a defect takes precedence over the equipment around it. */
  #findBoxAt(point) {
    const [x, y] = this.#toImage(point);
    const tolerance = Viewer.DRAG_THRESHOLD_PIXELS / this.#view.scale;
    const containsPoint = ([x1, y1, x2, y2]) =>
      x >= x1 - tolerance && x <= x2 + tolerance && y >= y1 - tolerance && y <= y2 + tolerance;
    const getArea = ([x1, y1, x2, y2]) => (x2 - x1) * (y2 - y1);
    return this.#boxes.filter((box) => containsPoint(box.xyxy)).sort((a, b) => getArea(a.xyxy) - getArea(b.xyxy))[0];
  }

  #getToolPoint(screenPoint) {
    return this.#clipBox(this.#toImage(screenPoint));
  }

  #onWheel(event) {
    event.preventDefault();
    const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? event.deltaY : 33 * event.deltaY;
    this.zoomBy(Math.exp(-pixels / 400), this.#getEventPoint(event));
  }

  #onPointerDown(event) {
    if (event.target.closest("button, .viewer-overview") || event.button > 1) return;
    const point = this.#getEventPoint(event);
    this.#element.setPointerCapture(event.pointerId);
    this.#pointers.set(event.pointerId, point);
    // A second pointer replaces the current gesture with a pinch.
    this.#gesture?.drag?.end(true);
    this.#gesture = this.#pointers.size > 1 ? { kind: "pinch" } : this.#createGesture(point, event);
  }

  #createGesture(start, event) {
    const selected = this.#boxes.find((box) => box.id === this.#selectedId);
    const corner = event.target.dataset.corner;
    if (event.button === 1) return { kind: "pan", start };
    const drag = this.tool?.startDrag?.(this.#getToolPoint(start), event);
    if (drag) return { kind: "tool", start, drag };
    const isEditable = selected && this.#callbacks.onChange && !this.tool;
    const edit = isEditable && { start, id: selected.id, original: selected.xyxy };
    if (edit && corner) return { ...edit, kind: "resize", coordinateIndices: corner.split(",").map(Number) };
    if (this.#callbacks.onDraw && (this.drawing || event.shiftKey)) return { kind: "draw", start };
    const isMove = edit && this.#findBoxAt(start) === selected && this.#isMovable(selected.xyxy);
    return isMove ? { ...edit, kind: "move" } : { kind: "pan", start };
  }

  /** A drag inside a box pans instead if the box extends beyond the viewport, or fills most of a zoomed view. */
  #isMovable(xyxy) {
    const [left, top, width, height] = this.#toScreen(this.#clipBox(xyxy));
    const isVisible = left >= 0 && top >= 0 && left + width <= this.#size.width && top + height <= this.#size.height;
    return isVisible && !(this.#isZoomedIn() && width * height > (this.#size.width * this.#size.height) / 2);
  }

  #onPointerMove(event) {
    const previousPoint = this.#pointers.get(event.pointerId);
    const gesture = this.#gesture;
    if (!previousPoint || !gesture) return;
    const point = this.#getEventPoint(event);
    if (gesture.kind === "pinch") {
      this.#applyPinch(event.pointerId, previousPoint, point);
    } else {
      const [x, y] = [point[0] - gesture.start[0], point[1] - gesture.start[1]];
      gesture.hasMoved ||= Math.hypot(x, y) > Viewer.DRAG_THRESHOLD_PIXELS;
      if (!gesture.hasMoved) return;
      if (gesture.kind === "pan") this.#panBy(point[0] - previousPoint[0], point[1] - previousPoint[1]);
      else if (gesture.drag) gesture.drag.move(this.#getToolPoint(point));
      else this.#applyDrag(gesture, x / this.#view.scale, y / this.#view.scale);
    }
    this.#pointers.set(event.pointerId, point);
  }

  #applyPinch(pointerId, previousPoint, point) {
    const other = [...this.#pointers].find(([id]) => id !== pointerId)?.[1];
    if (!other) return;
    const getDistance = ([x, y]) => Math.max(Math.hypot(x - other[0], y - other[1]), 1);
    const getMidpoint = ([x, y]) => [(x + other[0]) / 2, (y + other[1]) / 2];
    const scale = (this.#view.scale * getDistance(point)) / getDistance(previousPoint);
    this.#setView(scale, this.#toImage(getMidpoint(previousPoint)), getMidpoint(point));
  }

  #applyDrag(gesture, x, y) {
    if (gesture.kind === "move") {
      gesture.xyxy = this.#translateBox(gesture.original, x, y);
    } else if (gesture.kind === "resize") {
      gesture.xyxy = this.#resizeBox(gesture.original, gesture.coordinateIndices, x, y);
    } else {
      const start = this.#toImage(gesture.start);
      gesture.xyxy = this.#resizeBox([...start, ...start], [2, 3], x, y);
    }
    this.#renderBoxes();
  }

  #onPointerUp(event) {
    if (!this.#pointers.delete(event.pointerId)) return;
    const gesture = this.#gesture;
    this.#gesture = null;
    this.#renderBoxes();
    if (gesture?.drag) return gesture.drag.end(event.type === "pointercancel");
    if (!gesture || gesture.kind === "pinch" || event.type === "pointercancel") return;
    if (gesture.xyxy) this.#commitBox(gesture.id, gesture.xyxy);
    if (gesture.hasMoved || gesture.kind === "resize") return;
    const clicked = this.#findBoxAt(gesture.start);
    if (this.tool) this.tool.handleClick(this.#getToolPoint(gesture.start), event, clicked?.id);
    else if (clicked) this.#callbacks.onSelect?.(clicked.id);
    else this.#callbacks.onDeselect?.();
  }

  // Editing

  /** Translate a box by (x, y), clamped to the image. */
  #translateBox([x1, y1, x2, y2], x, y) {
    const deltaX = Math.min(Math.max(x, -x1), this.#image.width - x2);
    const deltaY = Math.min(Math.max(y, -y1), this.#image.height - y2);
    return [x1 + deltaX, y1 + deltaY, x2 + deltaX, y2 + deltaY];
  }

  /** Move one corner by (x, y). It may cross the opposite corner. */
  #resizeBox(xyxy, [xIndex, yIndex], x, y) {
    const moved = [...xyxy];
    moved[xIndex] += x;
    moved[yIndex] += y;
    const [x1, y1, x2, y2] = this.#clipBox(moved);
    return [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
  }

  #nudgeSelectedBox([right, down], isResize) {
    const box = this.#boxes.find((candidate) => candidate.id === this.#selectedId);
    if (!box || !this.#callbacks.onChange) return;
    const step = Viewer.NUDGE_PIXELS / this.#view.scale;
    const [x, y] = [right * step, down * step];
    this.#commitBox(box.id, isResize ? this.#resizeBox(box.xyxy, [2, 3], x, y) : this.#translateBox(box.xyxy, x, y));
  }

  #drawAtCentre() {
    const [x, y] = this.#toImage(this.#getCentre());
    const half = 40 / this.#view.scale;
    this.#commitBox(undefined, this.#clipBox([x - half, y - half, x + half, y + half]));
  }

  /** Call onChange for an edited box, or onDraw if `id` is undefined. */
  #commitBox(id, xyxy) {
    const [x1, y1, x2, y2] = xyxy;
    if (x2 - x1 < 1 || y2 - y1 < 1) return;
    if (id === undefined) this.#callbacks.onDraw?.(xyxy);
    else this.#callbacks.onChange(id, xyxy);
  }
}
