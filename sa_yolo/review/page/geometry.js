// Geometry of polygons, which are lists of rings of [x, y] in image pixels.

const HIT_RADIUS = { touch: 18, pen: 10, mouse: 8 }; // screen pixels

export const getDistance = ([x1, y1], [x2, y2]) => Math.hypot(x2 - x1, y2 - y1);
export const containsPoint = ([x1, y1, x2, y2], [x, y]) => x >= x1 && x <= x2 && y >= y1 && y <= y2;
/** Round as the server does, so that a saved polygon equals the one that was sent. */
export const roundPoint = (point) => point.map((value) => Math.round(value * 100) / 100);

/** Return how near, in image pixels, a pointer event must be to hit a vertex or an edge. */
export function getHitRadius(event, viewer) {
  return (HIT_RADIUS[event.pointerType] ?? HIT_RADIUS.mouse) / viewer.scale;
}

export function getBounds(polygons) {
  const extendBounds = ([x1, y1, x2, y2], [x, y]) => [Math.min(x1, x), Math.min(y1, y), Math.max(x2, x), Math.max(y2, y)];
  return polygons.flat().reduce(extendBounds, [Infinity, Infinity, -Infinity, -Infinity]);
}

/** Return the { ringIndex, index } of the vertex nearest to `point`, if one is within `radius`. */
export function findVertex(polygons, point, radius) {
  return findNearest(polygons, point, radius, (vertex) => vertex);
}

/** Return the { ringIndex, index } of the vertex that starts the edge nearest to `point`, if one is within `radius`. */
export function findEdge(polygons, point, radius) {
  return findNearest(polygons, point, radius, ([x1, y1], [x2, y2]) => {
    const [deltaX, deltaY] = [x2 - x1, y2 - y1];
    const projection = ((point[0] - x1) * deltaX + (point[1] - y1) * deltaY) / (deltaX ** 2 + deltaY ** 2 || 1);
    const fraction = Math.min(Math.max(projection, 0), 1);
    return [x1 + fraction * deltaX, y1 + fraction * deltaY];
  });
}

/** Return a copy with `Array.toSpliced` applied to one ring. A ring with fewer than three vertices is dropped. */
export function spliceRing(polygons, { ringIndex, index }, deleteCount, ...vertices) {
  const ring = polygons[ringIndex].toSpliced(index, deleteCount, ...vertices);
  return polygons.with(ringIndex, ring).filter(({ length }) => length >= 3);
}

function findNearest(polygons, point, radius, getCandidate) {
  let nearest = null;
  let minDistance = radius;
  polygons.forEach((ring, ringIndex) =>
    ring.forEach((vertex, index) => {
      const distance = getDistance(getCandidate(vertex, ring[(index + 1) % ring.length]), point);
      if (distance <= minDistance) [nearest, minDistance] = [{ ringIndex, index }, distance];
    }),
  );
  return nearest;
}
