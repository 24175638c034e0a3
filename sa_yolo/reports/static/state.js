// The URL fragment holds all UI state, so Back, a reload and a copied link restore the same page.

const readState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** Return the URL fragment of the current state with `changes` applied. An empty value removes its key. */
function buildHashUrl(changes) {
  const entries = Object.entries({ ...readState(), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(entries)}`;
}

const buildFindingUrl = (row) => buildHashUrl({ finding: row.defect_id });
const buildAssetUrl = (asset) => buildHashUrl({ asset: asset.asset, page: "", finding: "" });

const collator = new Intl.Collator(undefined, { numeric: true });
const SEVERITIES = ["low", "medium", "high"];
const getScore = (row) => row.score ?? 1; // a box that a reviewer added has no score
const COMPARATORS = new Map([
  ["priority", () => 0], // the order of data.rows, which also breaks the ties of the others
  ["score", (a, b) => getScore(b) - getScore(a)],
  ["severity", (a, b) => SEVERITIES.indexOf(b.severity) - SEVERITIES.indexOf(a.severity)],
  ["number", (a, b) => a.id - b.id],
  ["asset", (a, b) => collator.compare(a.asset, b.asset)],
  ["class", (a, b) => collator.compare(a.class, b.class)],
  ["file", (a, b) => collator.compare(a.source, b.source) || (a.seconds ?? 0) - (b.seconds ?? 0)],
  ["time", (a, b) => collator.compare(a.time ?? "9999", b.time ?? "9999")],
  ["size", (a, b) => (b.width_m * b.height_m || 0) - (a.width_m * a.height_m || 0)],
  ["sightings", (a, b) => b.sightings - a.sightings],
]);

// The label of each filter, by its key in the URL fragment.
const FILTER_LABELS = {
  asset: "asset",
  directory: "directory",
  class: "class",
  status: "status",
  change: "change",
  least: "minimum score",
  search: "search",
};

const listActiveFilters = (state) => Object.keys(FILTER_LABELS).filter((key) => state[key]);

/** Return the rows that pass the filters of `state`. A row whose id is the query comes first, even if it is closed. */
function selectRows(state) {
  const terms = parseQuery(state.search ?? "");
  const identifiedRow = findRow(state.search);
  const minScore = Number(state.least) || 0;
  const rows = data.rows.filter((row) =>
    (!state.asset || isAtAsset(row, state.asset)) &&
    (!state.directory || listImages(row).some((image) => image.directory === state.directory)) &&
    ["class", "status", "change"].every((key) => !state[key] || row[key] === state[key]) &&
    getScore(row) >= minScore &&
    (row === identifiedRow || ((state.status || !isClosed(row)) && terms.every((term) => containsTerm(row, term)))));
  const compare = COMPARATORS.get(state.order) ?? COMPARATORS.get("priority");
  return rows.sort((a, b) => (b === identifiedRow) - (a === identifiedRow) || compare(a, b));
}

function formatFilters(state) {
  const parts = listActiveFilters(state).map((key) => `${FILTER_LABELS[key]} ${state[key]}`);
  return `Filter: ${joinNonEmpty([...parts, !state.status && "not rejected or repaired"], "; ")}.`;
}

/** Return the page of `rows` that `state.page` selects, with its index, its first row's index and the page count. */
function paginateRows(rows, state, pageSize) {
  const pageCount = Math.max(1, Math.ceil(rows.length / pageSize));
  const pageIndex = Math.min(Math.max(parseInt(state.page) || 0, 0), pageCount - 1);
  const start = pageIndex * pageSize;
  return { pageRows: rows.slice(start, start + pageSize), pageIndex, pageCount, start };
}

function updatePageButtons(previousButton, nextButton, { pageIndex, pageCount }) {
  for (const [button, targetIndex] of [[previousButton, pageIndex - 1], [nextButton, pageIndex + 1]]) {
    button.hidden = pageCount === 1;
    button.disabled = targetIndex < 0 || targetIndex >= pageCount;
    button.onclick = () => (location.hash = buildHashUrl({ page: targetIndex }));
  }
}
