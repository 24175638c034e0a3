// Draws a tool's lines and markers over the viewer, at a constant size on the screen.

import { getDistance } from "./geometry.js";

const LINE_CLASSES = ["lines", "firstSide", "secondSide"];
const MIN_VERTEX_SPACING = 7; // screen pixels; closer vertices appear when the view is zoomed in

/**
 * @param element An <svg> in the viewer.
 * @param shapes By CSS class, a list of polylines if it is one of LINE_CLASSES, and otherwise the points to mark.
 */
export function renderOverlay(element, viewer, shapes) {
  const toScreen = (points) => points.map((point) => viewer.getScreenPoint(point));
  const paths = Object.entries(shapes).flatMap(([className, items = []]) => {
    if (LINE_CLASSES.includes(className)) {
      return createPath(`line ${className}`, items.map((line) => `M${toScreen(line).join("L")}`).join(""));
    }
    const centres = className === "vertex" ? dropCrowdedPoints(toScreen(items)) : toScreen(items);
    const data = centres.map((centre) => `M${centre}h0`).join("");
    return [createPath(`marker-border ${className}-border`, data), createPath(`marker ${className}`, data)];
  });
  element.replaceChildren(...paths);
}

function dropCrowdedPoints(points) {
  let previous = [-Infinity, 0];
  return points.filter((point) => getDistance(point, previous) >= MIN_VERTEX_SPACING && (previous = point));
}

function createPath(className, data) {
  const path = document.createElementNS("http://www.w3.org/2000/svg", "path");
  path.setAttribute("class", className);
  path.setAttribute("d", data);
  return path;
}
