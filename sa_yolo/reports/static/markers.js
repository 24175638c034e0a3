// The map's symbols, its legend, and the markers that are drawn with them.

// Each has an SVG path around (0, 0) and a legend label. A later symbol is drawn over an earlier one.
const SYMBOLS = {
  asset: { path: "M-4-4h8v8h-8z", label: "asset" },
  "not-photographed": { path: "M0-8.5 8.5 0 0 8.5-8.5 0z", label: "earlier defect, not photographed" },
  "not-seen-again": { path: "M0-9 9 7H-9z", label: "earlier defect, not seen again" },
  "joined-another": { path: "M0 9 9-7H-9z", label: "earlier defect, now part of another" },
  "at-camera": {
    path: "M-6.5 0a6.5 6.5 0 1 0 13 0a6.5 6.5 0 1 0-13 0M-2.5 0a2.5 2.5 0 1 1 5 0a2.5 2.5 0 1 1-5 0",
    label: "finding, at its camera's position",
  },
  located: { path: "M-5.5 0a5.5 5.5 0 1 0 11 0a5.5 5.5 0 1 0-11 0", label: "finding" },
};
const SYMBOL_SIZE = 20;
const MAX_POPUP_LINK_COUNT = 50;

function getSymbolName(row) {
  if (isCarried(row)) return row.change.replaceAll(" ", "-");
  return row.position_kind === "camera" ? "at-camera" : "located";
}

function addSymbol(parent, name, attributes = {}) {
  const viewBox = [-SYMBOL_SIZE / 2, -SYMBOL_SIZE / 2, SYMBOL_SIZE, SYMBOL_SIZE].join(" ");
  const svg = addElement(parent, "svg", "", { class: "symbol", viewBox, "data-symbol": name, ...attributes });
  addElement(svg, "path", "", { d: SYMBOLS[name].path });
  return svg;
}

function showLegend(names) {
  for (const name of Object.keys(SYMBOLS).reverse().filter((name) => names.has(name))) {
    const entry = addElement(getElement("legend"), "span");
    addSymbol(entry, name);
    entry.append(SYMBOLS[name].label);
  }
}

function createMarker(latLng, symbolName, attributes, options) {
  const html = document.createElement("div");
  addSymbol(html, symbolName, attributes);
  const icon = L.divIcon({ html, className: "", iconSize: [SYMBOL_SIZE, SYMBOL_SIZE] });
  const zIndexOffset = 1000 * Object.keys(SYMBOLS).indexOf(symbolName);
  return L.marker(latLng, { icon, zIndexOffset, keyboard: false, ...options });
}

function createAssetMarker(latLng, asset, isLabelled) {
  const title = `${asset.asset}: ${formatAssetResult(asset)}`;
  const marker = createMarker(latLng, "asset", { "data-state": asset.state }, { title });
  if (isLabelled) addElement(marker.options.icon.options.html, "span", asset.asset, { class: "asset-label" });
  return marker.on("click", () => (location.hash = buildAssetUrl(asset)));
}

/** Return the marker of `row`, whose click opens it, or lists `cellRows` if it overlaps others. */
function createFindingMarker(latLng, row, cellRows, map) {
  const title = cellRows.length > 1 ? formatCount(cellRows.length, "finding") : formatTitle(row);
  const attributes = { class: "symbol finding", style: `color: ${getClassColour(row.class)}` };
  return createMarker(latLng, getSymbolName(row), attributes, { title }).on("click", () => {
    if (cellRows.length === 1) return (location.hash = buildFindingUrl(row));
    const content = document.createElement("div");
    addElement(content, "strong", title);
    for (const cellRow of cellRows.slice(0, MAX_POPUP_LINK_COUNT)) {
      addElement(content, "a", formatTitle(cellRow), { href: buildFindingUrl(cellRow) });
    }
    if (cellRows.length > MAX_POPUP_LINK_COUNT) addElement(content, "span", "Zoom in or filter for the rest.");
    map.openPopup(content, latLng, { maxHeight: 160 });
  });
}
