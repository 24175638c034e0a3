// Renders a finding's images: its crop, regions of its views, and its history.

const MISSING_IMAGE_TEXT = "Image not included";

function addCrop(parent, path, description) {
  const image = addElement(parent, "img", "", { src: getCropUrl(path), alt: description });
  image.addEventListener("error", () => image.replaceWith(MISSING_IMAGE_TEXT));
}

/** Add a figure, whose content `addContent(figure)` adds. */
function addFigure(parent, caption, addContent) {
  const figure = addElement(parent, "figure");
  addContent(figure);
  addElement(figure, "figcaption", caption);
}

/** Add a square of the image of `view`, centred on an xyxy box. Return its SVG element, unless the image is missing. */
function addImageRegion(parent, view, [x1, y1, x2, y2], title) {
  const image = data.images[view.image];
  if (!image.viewPath) return parent.append(MISSING_IMAGE_TEXT);
  const { width, height } = image;
  const side = 1.2 * Math.max(x2 - x1, y2 - y1);
  const size = [Math.min(width, side), Math.min(height, side)];
  const left = Math.max(0, Math.min((x1 + x2 - side) / 2, width - side));
  const top = Math.max(0, Math.min((y1 + y2 - side) / 2, height - side));
  const svg = addElement(parent, "svg", "", { viewBox: [left, top, ...size].join(" "), role: "img" });
  addElement(svg, "title", title);
  addElement(svg, "image", "", { href: getViewUrl(image), width, height, preserveAspectRatio: "none" })
    .addEventListener("error", () => svg.replaceWith(MISSING_IMAGE_TEXT));
  return svg;
}

/** Add the xyxy `region` of the image of `view`, with a circle around `view.box`. */
function addViewRegion(parent, row, view, region) {
  const svg = addImageRegion(parent, view, region, `The location of ${formatTitle(row)}`);
  if (!svg) return;
  const side = Math.max(svg.viewBox.baseVal.width, svg.viewBox.baseVal.height);
  const [boxLeft, boxTop, boxRight, boxBottom] = view.box;
  const radius = Math.hypot(boxRight - boxLeft, boxBottom - boxTop) / 2 + side / 50;
  const circle = { cx: (boxLeft + boxRight) / 2, cy: (boxTop + boxBottom) / 2, r: radius, fill: "none" };
  addElement(svg, "circle", "", { ...circle, stroke: "#fff", "stroke-width": side / 50 });
  addElement(svg, "circle", "", { ...circle, stroke: getClassColour(row.class), "stroke-width": side / 100 });
}

/** Add the crop of `row` and, if it was not seen again, the same location in this survey. */
function addCloseUps(parent, row) {
  if (row.crop) {
    const caption = isCarried(row) ? "Earlier survey" : "Close-up";
    addFigure(parent, caption, (figure) => addCrop(figure, row.crop, `A close-up of ${formatTitle(row)}`));
  }
  if (row.coveringView) {
    const region = Viewer.getZoomRegion(row.coveringView.box);
    const caption = `This survey: ${getCoverageText(row)}`;
    addFigure(parent, caption, (figure) => addViewRegion(figure, row, row.coveringView, region));
  }
}

/** Add the defect in context: on its equipment, or else in the full image. */
function addContextFigure(parent, row) {
  const view = row.views.find((candidate) => candidate.equipmentBox) ?? row.views[0];
  const { width, height } = data.images[view.image];
  const caption = isCarried(row) ? "Location, in the earlier survey" : "Location";
  addFigure(parent, caption, (figure) => addViewRegion(figure, row, view, view.equipmentBox ?? [0, 0, width, height]));
}

function addHistory(parent, events) {
  const list = addElement(parent, "ol", "", { class: "history" });
  for (const { time, text, crop } of events) {
    const item = addElement(list, "li");
    if (crop) addCrop(item, crop, "The defect at that time");
    addElement(item, "p", joinNonEmpty([formatDate(time), text], ": "));
  }
}

function addConflict(parent, row) {
  if (row.conflict) addElement(parent, "p", formatConflict(row), { class: "conflict" });
}
