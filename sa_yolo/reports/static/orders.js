// Printable work orders, one per asset.

const WORK_ITEMS_PER_PART = 1000; // about 300 printed pages

/** Render the work orders that `state` requests, and return their document title. */
function showOrders(state) {
  const isAll = state.orders === "all";
  const rowsByAsset = new Map(isAll || !assetsByName.has(state.asset) ? [] : [[state.asset, []]]);
  for (const row of data.rows.filter((row) => isOpenDefect(row) && (isAll || isAtAsset(row, state.asset)))) {
    const name = isAll ? row.asset : state.asset;
    if (!rowsByAsset.has(name)) rowsByAsset.set(name, []);
    rowsByAsset.get(name).push(row);
  }
  const rows = [...rowsByAsset.values()].flat();
  const part = paginateRows(rows, state, WORK_ITEMS_PER_PART);
  const partRows = new Set(part.pageRows);
  const partLabel = part.pageCount > 1 ? `, part ${part.pageIndex + 1} of ${part.pageCount}` : "";
  updatePageButtons(getElement("previous-part"), getElement("next-part"), part);
  getElement("part-text").textContent =
    partLabel && `Defects ${part.start + 1} to ${part.start + partRows.size} of ${rows.length}. Print each part.`;

  const container = getElement("work-orders");
  container.replaceChildren();
  for (const [name, assetRows] of rowsByAsset) {
    const displayedRows = assetRows.filter((row) => partRows.has(row));
    if (assetRows.length && !displayedRows.length) continue;
    const title = `Work order: ${name}${displayedRows.length < assetRows.length ? partLabel : ""}`;
    addWorkOrder(container, title, assetsByName.get(name), displayedRows);
  }
  if (!rowsByAsset.size) {
    addElement(container, "p", isAll ? "No asset has an open defect." : `This report has no asset "${state.asset}".`);
  }
  return `${isAll ? "All work orders" : `Work order: ${state.asset}`}${partLabel}`;
}

function addWorkOrder(parent, title, asset, rows) {
  const workOrder = addElement(parent, "article", "", { class: "work-order" });
  // A named page repeats the title in each printed page's margin. In Firefox it would only append a blank page.
  if ("CSSMarginRule" in window) {
    const pageName = `order-${parent.childElementCount}`;
    workOrder.style.page = pageName;
    addElement(workOrder, "style", `@page ${pageName} { @top-left { content: "${CSS.escape(title)}"; } }`);
  }
  addElement(workOrder, "h1", title);
  for (const warning of data.warnings) addElement(workOrder, "p", warning, { class: "warning" });
  const ambiguousCount = rows.filter((row) => row.asset !== asset.asset).length;
  addFacts(addElement(workOrder, "dl"), [
    ["Result", formatAssetResult(asset)],
    ["Also listed", ambiguousCount && `${formatCount(ambiguousCount, "defect")} that may be at a neighbouring asset`],
    ["Position", asset.latitude === null ? "none" : formatCoordinates(asset)],
    ["Inspected", formatCoverage(asset)],
    ["After a repair", rows.length && "sa-yolo defects REPORT_DIRECTORY DEFECT_ID --repaired"],
  ]);
  for (const row of rows) addWorkItem(workOrder, row);
}

function addWorkItem(parent, row) {
  const workItem = addElement(parent, "section", "", { class: "work-item" });
  addElement(workItem, "h3", `${row.asset}, ${formatTitle(row)}`);
  addConflict(workItem, row);
  const columns = addElement(workItem, "div", "", { class: "columns" });
  const figures = addElement(columns, "div", "", { class: "figures" });
  addCloseUps(figures, row);
  addContextFigure(figures, row);
  addFacts(addElement(columns, "dl"), listFacts(row).filter(([name]) => name !== "Asset"));
  const growthFigures = addElement(workItem, "div", "", { class: "figures" });
  addOverlayFigure(growthFigures, row);
  addPlotFigure(growthFigures, row);
  const [firstEvent, ...laterEvents] = row.history.filter((event) => event.crop);
  if (laterEvents.length) addHistory(workItem, [firstEvent, ...laterEvents.slice(-2)]);
  addElement(workItem, "p", "☐ Repaired    ☐ No defect    ☐ Watch    Name and date: ______________________", {
    class: "signature",
  });
}
