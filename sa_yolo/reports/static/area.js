// Renders a finding's growth: its earlier polygon over the new image, and its area against time.

const EARLIER_COLOUR = "#00e5ff";
const PLOT = { width: 340, height: 150, left: 52, right: 14, top: 8, bottom: 22 };
const MAX_MARKER_COUNT = 24; // a longer series has a band instead of error bars

function addOverlayFigure(parent, row) {
  const view = row.views.find((candidate) => candidate.earlier);
  if (!view) return;
  const caption = `Dashed: ${formatSampleTime(view.earlier.time) || "earlier"}.${view.polygons ? " Solid: latest." : ""}`;
  addFigure(parent, caption, (figure) => addOverlay(figure, row, view));
}

function addPlotFigure(parent, row) {
  if (!row.series) return;
  const unit = row.area_m2 === undefined ? "pixels of the best view" : "m²";
  const parts = [`${row.area_kind.endsWith("box") ? "Box area" : "Area"} in ${unit}, with 95% intervals that omit the error common to all points.`];
  if (row.series.some(({ high }) => high === null)) parts.push("▲ Cut by the image's border.");
  if (!hasTimeAxis(row.series)) parts.push("Images are spaced evenly.");
  addFigure(parent, parts.join(" "), (figure) => addAreaPlot(figure, row));
}

/** Return the xyxy bounds of polygon rings. */
function getBounds(rings) {
  const axes = [0, 1].map((axis) => rings.flat().map((point) => point[axis]));
  return [Math.min, Math.max].flatMap((select) => axes.map((values) => values.reduce((a, b) => select(a, b))));
}

function addOverlay(parent, row, view) {
  const region = getBounds([...view.earlier.polygons, [view.box.slice(0, 2), view.box.slice(2)]]);
  const svg = addImageRegion(parent, view, region, `The earlier and the latest extent of ${formatTitle(row)}`);
  if (!svg) return;
  const addPolygons = (rings, name, stroke) => {
    const d = rings.map((ring) => `M${ring.join(" ")}z`).join("");
    addElement(svg, "path", "", { d, class: "halo" });
    addElement(svg, "path", "", { d, class: name, stroke });
  };
  if (view.polygons) addPolygons(view.polygons, "latest-polygon", getClassColour(row.class));
  addPolygons(view.earlier.polygons, "earlier-polygon", EARLIER_COLOUR);
}

const formatSampleTime = (time) => time?.slice(0, 16).replace("T", " ");

/** Images without their own capture times share their survey's. */
const hasTimeAxis = (series) =>
  series.every(({ time }, index) => !index || Date.parse(time) > Date.parse(series[index - 1].time));

function addAreaPlot(parent, row) {
  const { series } = row;
  const { width, height, left, right, top, bottom } = PLOT;
  const svg = addElement(parent, "svg", "", { class: "area-plot", viewBox: `0 0 ${width} ${height}`, role: "img" });
  const [first, last] = [series[0], series.at(-1)];
  const describeSample = ({ time, source, value }) => `${formatArea(value)} at ${formatSampleTime(time)} in ${source}`;
  addElement(svg, "title", `Area against time, from ${describeSample(first)} to ${describeSample(last)}`);

  const maxArea = Math.max(...series.map(({ value, high }) => high ?? value));
  const magnitude = 10 ** Math.floor(Math.log10(maxArea / 4));
  const step = magnitude * [1, 2, 5, 10].find((factor) => 4 * factor * magnitude >= maxArea);
  const stepCount = Math.ceil(maxArea / step);
  const getY = (area) => height - bottom - ((height - bottom - top) * area) / (step * stepCount);
  for (let index = 0; index <= stepCount; index++) {
    const y = getY(index * step);
    addElement(svg, "path", "", { class: "grid", d: `M${left} ${y}H${width}` });
    addElement(svg, "text", formatArea(index * step), { x: left - 5, y: y + 4, "text-anchor": "end" });
  }

  const hasTimes = hasTimeAxis(series);
  const positions = series.map(({ time }, index) => (hasTimes ? Date.parse(time) - Date.parse(first.time) : index));
  const getX = (index) => left + right + ((width - left - 2 * right) * positions[index]) / positions.at(-1);
  const getLabel = ({ time, source }) => (first.time === last.time ? source.slice(-22) : formatSampleTime(time));
  addElement(svg, "text", getLabel(first), { x: left, y: height - 5 });
  addElement(svg, "text", getLabel(last), { x: width, y: height - 5, "text-anchor": "end" });

  const listPoints = (getArea) => series.map((sample, index) => [getX(index), getY(getArea(sample))]);
  const [lows, values, highs] = ["low", "value", "high"].map((key) => listPoints((item) => item[key] ?? item.value));
  const isDense = series.length > MAX_MARKER_COUNT;
  if (isDense) addElement(svg, "polygon", "", { class: "band", points: [...lows, ...highs.reverse()].join(" ") });
  addElement(svg, "polyline", "", { class: "trend", points: values.join(" ") });
  series.forEach((sample, index) => {
    if (isDense && sample.high !== null) return;
    const [x, y] = values[index];
    if (!isDense) addElement(svg, "path", "", { class: "interval", d: `M${lows[index]}L${highs[index]}` });
    const shape = sample.high === null ? `M${x} ${y - 5}l5 8h-10z` : `M${x - 3} ${y}a3 3 0 1 0 6 0a3 3 0 1 0-6 0`;
    addElement(addElement(svg, "path", "", { class: "sample", d: shape }), "title", describeSample(sample));
  });
}
