// The report's data, with its indices and images. page.py concatenates the scripts into one module.

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent); // data.rows is sorted by priority
const assetsByName = new Map(data.assets.map((asset) => [asset.asset, asset]));
const colours = new Map(data.colours);
const getClassColour = (className) => colours.get(className) ?? "#ffb000";

const isClosed = (row) => row.priority === undefined; // rejected or repaired
const isOpenDefect = (row) => !isClosed(row);
/** Return whether `row` was observed by an earlier survey only. */
const isCarried = (row) => ["joined another", "not seen again", "not photographed"].includes(row.change);
/** Return what this survey shows in the `coveringView` of `row`. */
const getCoverageText = (row) => (row.change === "joined another" ? "part of another defect" : "not detected");

/** Return whether `row` is at the asset `name`, or at one of several candidates that include it. */
const isAtAsset = (row, name) => row.asset === name || assetsByName.get(row.asset).candidates.includes(name);

/** Return the views that show `row`, and the one that shows its location if it was not seen again. */
const listViews = (row) => [...row.views, row.coveringView].filter(Boolean);
const listImages = (row) => listViews(row).map((view) => data.images[view.image]);

const normalizeId = (id) => String(id).toUpperCase().replace(/^\s*(NO\.|#)|[\s-]/g, "");
const listIds = (row) => [row.defect_id, row.id, ...(row.merged_ids?.split(" ") ?? [])];
let rowsById;

/** Return the row whose defect id, former defect id or number is `id`, if there is one. */
function findRow(id) {
  if (!id) return undefined;
  rowsById ??= new Map(data.rows.flatMap((row) => listIds(row).map((rowId) => [normalizeId(rowId), row])));
  return rowsById.get(normalizeId(id));
}

/** Return a data URL for an embedded crop, or else its relative path. A data URL loads in time for `beforeprint`. */
function getCropUrl(path) {
  const embedded = getElement(path);
  return embedded ? `data:image/jpeg;base64,${embedded.textContent}` : path;
}

/** Return an object URL for the embedded view of `image`, which its findings share, or else its relative path. */
function getViewUrl(image) {
  const embedded = getElement(image.viewPath);
  if (embedded && !image.objectUrl) {
    const binary = atob(embedded.textContent);
    const bytes = new Uint8Array(binary.length).map((_, index) => binary.charCodeAt(index));
    image.objectUrl = URL.createObjectURL(new Blob([bytes], { type: "image/jpeg" }));
  }
  return image.objectUrl ?? image.viewPath;
}
