// The parts of the overview that no filter changes: warnings, totals, assets, videos and provenance.

function showSummary() {
  for (const warning of data.warnings) addElement(getElement("warnings"), "p", warning);
  getElement("totals").textContent = formatTotals();
  getElement("problems").hidden = !data.problems.length;
  const [summary, list] = getElement("problems").children;
  summary.textContent =
    `${formatCount(data.problems.length, "problem")}: some inputs were not inspected in full, or lack an output`;
  for (const { path, message } of data.problems) addElement(list, "li", `${path}: ${message}`);

  getElement("cameras").hidden = !data.watchedCameras.length;
  getElement("cameras").firstElementChild.textContent = formatCameraCount(data.watchedCameras);
  renderCameraCards(getElement("cameras").lastElementChild, data.watchedCameras);
  showAssetTable();
  getElement("videos").hidden = !data.videos.length;
  for (const { source, frameCount, seconds, findingCount } of data.videos) {
    const result = findingCount ? formatCount(findingCount, "finding") : "nothing found";
    const text = `${source}: ${formatCount(frameCount, "frame")} over ${formatTime(seconds)}, ${result}`;
    addElement(getElement("videos").lastElementChild, "li", text);
  }
  addFacts(getElement("facts"), data.facts);
}

function showAssetTable() {
  if (!data.hasAssetList) getElement("assets-title").textContent = "Stops and directories";
  const [tableBody] = getElement("assets").tBodies;
  // In print these states get one paragraph each, or 300 towers would fill eight pages.
  const namesByState = new Map([["not photographed", []], ["nothing found", []]]);
  for (const asset of data.assets) {
    const names = namesByState.get(asset.state);
    names?.push(asset.state === "nothing found" ? `${asset.asset} (${formatCoverage(asset)})` : asset.asset);
    const tableRow = addElement(tableBody, "tr", "", names ? { class: "screen-only" } : {});
    addElement(addElement(tableRow, "td"), "a", asset.asset, { class: "asset-link" });
    addElement(tableRow, "td", formatAssetResult(asset), { "data-state": asset.state });
    addElement(tableRow, "td", formatCoverage(asset));
    const orderUrl = `#${new URLSearchParams({ orders: "one", asset: asset.asset })}`;
    addElement(addElement(tableRow, "td", "", { class: "screen-only" }), "a", "Work order", { href: orderUrl });
  }
  addFacts(getElement("other-assets"), [...namesByState].map(([state, names]) => [state, names.join("; ")]));
  enableRovingTabIndex(tableBody);
  if (data.sharedImageCount) {
    getElement("shared-images").textContent = `${formatCount(data.imageCount, "image")} in all, ` +
      `${data.sharedImageCount} shared. A shared image shows several assets, and counts for each.`;
  }
}

/** Point each asset's link at the current filters, with that asset selected. */
function updateAssetLinks() {
  document.querySelectorAll(".asset-link").forEach((link, index) => (link.href = buildAssetUrl(data.assets[index])));
}

function formatTotals() {
  const defects = data.rows.filter(isOpenDefect);
  const countDefects = (predicate) => defects.filter(predicate).length;
  const carriedCount = countDefects(isCarried);
  const uncheckedCount = countDefects((row) => row.status === "unchecked");
  const conflictCount = countDefects((row) => row.conflict);
  const unphotographedCount = data.assets.filter((asset) => !asset.photos && !asset.videos && asset.isListed).length;
  const inspected = formatCoverage({ photos: data.imageCount, videos: data.videos.length });
  const closedCounts = countValues(data.rows.filter(isClosed), "status");
  const changeCounts = countValues(defects, "change");
  const formatCounts = (counts) => [...counts].map(([name, count]) => `${count} ${name}`).join(", ");
  const sentences = [
    `${formatCount(defects.length - carriedCount, "defect")} in ${inspected}.`,
    carriedCount && `${formatCount(carriedCount, "earlier defect")} still open.`,
    uncheckedCount && `No person has checked ${uncheckedCount === defects.length ? "" : `${uncheckedCount} of `}them.`,
    conflictCount && `Reviewers disagree on ${formatCount(conflictCount, "defect")}.`,
    closedCounts.size && `${formatCounts(closedCounts)}, and not counted.`,
    unphotographedCount && `${formatCount(unphotographedCount, "asset")} not photographed.`,
    changeCounts.size && `Since the earlier survey: ${formatCounts(changeCounts)}.`,
    data.equipment.length && `Equipment: ${formatCounts(data.equipment)}.`,
  ];
  return joinNonEmpty(sentences, " ");
}

function countValues(rows, key) {
  const counts = new Map();
  for (const row of rows) if (row[key]) counts.set(row[key], (counts.get(row[key]) ?? 0) + 1);
  return counts;
}
