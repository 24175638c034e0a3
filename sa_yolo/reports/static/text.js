// Formats findings and assets as text.

const numberFormat = new Intl.NumberFormat("en");
const formatCount = (count, noun) => `${numberFormat.format(count)} ${noun}${count === 1 ? "" : "s"}`;
const joinNonEmpty = (parts, separator = ", ") => parts.filter(Boolean).join(separator);
const getFileName = (source) => source.split(/[\\/]/).pop();

/** Keep the 4 decimals of findings.csv, which the minimum score is compared with: 0.4986 must not read 0.50. */
const formatScore = (score) => (score == null ? "added by a person" : `score ${score.toFixed(4).replace(/00?$/, "")}`);
const formatTitle = (row) => `${row.defect_id}: ${row.class}`;
const formatDate = (isoTime) => isoTime?.slice(0, 10);
const formatCoordinates = ({ latitude, longitude }) => `${latitude.toFixed(6)}, ${longitude.toFixed(6)}`;

function formatTime(seconds) {
  const tenths = Math.round(seconds * 10);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

function formatTimeSpan(row) {
  if (row.frame === undefined) return "";
  return `${formatTime(row.first_seconds)} to ${formatTime(row.last_seconds)}, best at ${formatTime(row.seconds)}`;
}

function formatPosition(row) {
  if (row.latitude === undefined) return "none";
  const coordinates = formatCoordinates(row);
  if (row.position_kind === "camera") return `${coordinates} (the camera's)`;
  return `${coordinates} ± ${Math.ceil(row.uncertainty_m)} m`;
}

function formatSize(row) {
  const pixels = `${Math.round(row.x2 - row.x1)} × ${Math.round(row.y2 - row.y1)} px`;
  if (row.width_m === undefined) return pixels;
  const size = `${row.width_m.toFixed(2)} × ${row.height_m.toFixed(2)} m`;
  return `${size} ± ${row.size_uncertainty_m.toFixed(2)} m (${pixels})`;
}

const areaFormat = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const formatArea = (value) => areaFormat.format(value);

function formatInterval(low, high) {
  if (low !== undefined && high !== undefined) return ` (${formatArea(low)} to ${formatArea(high)})`;
  return low === undefined ? "" : ` (at least ${formatArea(low)})`;
}

function formatFindingArea(row) {
  const [key, unit] = row.area_m2 === undefined ? ["area_px", "px"] : ["area_m2", "m²"];
  return joinNonEmpty([
    `${formatArea(row[key])} ${unit}${formatInterval(row[`${key}_low`], row[`${key}_high`])}`,
    row.area_kind.endsWith("box") && "of the box, which overstates it",
    row.area_kind.startsWith("partial") && "cut by the image's border",
  ]);
}

const formatSource = (row) => joinNonEmpty([row.source, row.page && `page ${row.page}`]);
const formatChange = (row) =>
  joinNonEmpty([row.change, row.size_change, row.area_ratio && `area ×${row.area_ratio.toFixed(1)}`]);
const formatPriority = (row) => joinNonEmpty([row.priority, row.priority_reason], ": ");

function formatStatus(row) {
  const isDecided = row.reviewed_by && row.status !== "unchecked";
  const attribution = isDecided && `by ${row.reviewed_by} on ${formatDate(row.reviewed_at)}`;
  return joinNonEmpty([joinNonEmpty([row.status, attribution], " "), row.severity && `${row.severity} severity`]);
}

/** Return the text of a finding's card below its title, which search also indexes. */
function getCardText(row) {
  return {
    tags: [formatChange(row), row.status, row.severity].filter(Boolean),
    priority: row.priority ? `Priority ${formatPriority(row)}` : "",
    evidence: `No. ${row.id}, ${formatScore(row.score)}, seen ${formatCount(row.sightings, "time")}`,
    asset: joinNonEmpty([row.asset, row.piece && `on ${row.piece}`]),
    area: row.area_kind.endsWith("mask") ? `Area: ${formatFindingArea(row)}` : "",
    source: joinNonEmpty([formatSource(row), formatTimeSpan(row)]),
    position: `Position: ${formatPosition(row)}`,
    note: row.note ? `Note: ${row.note}` : "",
  };
}

const formatConflict = (row) => row.conflict && `Reviewers disagree: ${row.conflict}`;

function listFacts(row) {
  return [
    ["Asset", row.asset],
    ["On", row.piece],
    ["Priority", formatPriority(row)],
    ["Status", formatStatus(row)],
    ["Note", row.note],
    ["Change", formatChange(row) + formatInterval(row.area_ratio_low, row.area_ratio_high)],
    ["Position", formatPosition(row)],
    ["Size", formatSize(row)],
    ["Area", joinNonEmpty([formatFindingArea(row), row.scale_kind && `scale: ${row.scale_kind}`], "; ")],
    [isCarried(row) ? "Earlier image" : "Best view", `${formatSource(row)}, ${formatScore(row.score)}`],
    ["In the video", formatTimeSpan(row)],
    ["Taken", row.time?.replace("T", " ")],
    ["Seen", `${formatSeenDates(row)}; ${formatCount(row.sightings, "time")} in that survey`],
    ["Number", joinNonEmpty([row.id, row.earlier_id && `(${row.earlier_id} in the earlier report)`], " ")],
    ["Former ids", row.merged_ids],
  ];
}

function formatSeenDates(row) {
  const [first, last] = [row.first_seen, row.last_seen].map(formatDate);
  return first && (first === last ? `on ${first}` : `first on ${first}, last on ${last}`);
}

function formatAssetResult(asset) {
  const parts = asset.classes.map(([name, count]) => `${count} ${name}`);
  if (!asset.defects && asset.state !== "earlier defects") parts.push(asset.state);
  return joinNonEmpty([...parts, asset.earlier_defects && formatCount(asset.earlier_defects, "earlier defect")]);
}

function formatCoverage({ photos, sharedImageCount, videos, pieces, candidates }) {
  if (candidates?.length) return "see each asset";
  const sharedText = sharedImageCount ? ` (${sharedImageCount}\u00a0shared)` : "";
  const parts = [photos && formatCount(photos, "image") + sharedText, videos && formatCount(videos, "video")];
  return joinNonEmpty([...parts, pieces && `${formatCount(pieces, "piece")} of equipment`]) || "no images";
}
