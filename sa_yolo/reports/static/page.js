// Builds the page, and synchronizes it with the URL fragment.

const REPORT_TITLE = document.title;
const filters = getElement("filters");
const map = SurveyMap.create(getElement("map"));
const detail = new DetailDialog();
const printMedia = matchMedia("print");
let renderedKey = null; // the serialized state of the rendered list or work orders
let mappedKey = null; // the serialized filters of the map's findings
let viewTitle = REPORT_TITLE;
let isPrintJobActive = false;
let hasOpenedDetail = false; // through a link, so closing it navigates back

function showOverview(state, isPrinting) {
  const rows = selectRows(state);
  showList(rows, state, isPrinting);
  updateAssetLinks();
  getElement("overview-link").href = buildHashUrl({ finding: "" });

  const activeFilters = listActiveFilters(state);
  const key = JSON.stringify(activeFilters.map((name) => [name, state[name]]));
  if (key !== mappedKey) {
    mappedKey = key;
    map?.show(rows, data.assets.filter((asset) => !activeFilters.length || asset.asset === state.asset));
  }
  map?.updateSize();
  return REPORT_TITLE;
}

function render() {
  const { finding, ...state } = readState();
  // Chromium leaves the print media between its layout passes, so the media query alone would restore the paging.
  const isPrinting = !state.orders && (isPrintJobActive || printMedia.matches);
  document.body.classList.toggle("printing", isPrinting);
  getElement("problems").open ||= isPrinting;
  getElement("orders").hidden = !state.orders;
  getElement("overview").hidden = Boolean(state.orders);
  for (const field of filters.elements) {
    // Assigning to a field during typing would drop the decimal point of "0."
    if (field.value !== (state[field.name] ?? "")) field.value = state[field.name] ?? "";
  }
  const key = JSON.stringify([state, isPrinting]);
  if (key !== renderedKey) {
    renderedKey = key;
    viewTitle = state.orders ? showOrders(state) : showOverview(state, isPrinting);
  }
  const row = findRow(finding);
  detail.show(row);
  getElement("unknown-finding").textContent = finding && !row ? `This report has no finding "${finding}".` : "";
  document.title = row && !isPrinting ? `${formatTitle(row)} | ${viewTitle}` : viewTitle;
}

/** Render, and scroll to the top of the list if it changed. */
function navigate() {
  const previousKey = renderedKey;
  render();
  const state = readState();
  if (renderedKey === previousKey) return;
  if (state.orders) scrollTo(0, 0);
  else if (state.asset || getElement("list").getBoundingClientRect().top < 0) getElement("list").scrollIntoView();
}

function closeDetail() {
  if (hasOpenedDetail) return history.back();
  history.replaceState(null, "", buildHashUrl({ finding: "" }));
  render();
}

function setPrintJobActive(isActive) {
  isPrintJobActive = isActive;
  render();
}

filters.addEventListener("input", ({ target }) => {
  // Otherwise each keystroke would add a history entry.
  const isTyping = target instanceof HTMLInputElement && history.state === target.name;
  history[isTyping ? "replaceState" : "pushState"](
    target.name, "", buildHashUrl({ [target.name]: target.value, page: "", finding: "" }),
  );
  navigate();
});
filters.addEventListener("submit", (event) => event.preventDefault());
addEventListener("hashchange", () => {
  hasOpenedDetail = Boolean(readState().finding);
  navigate();
});
addEventListener("pageshow", render);
addEventListener("beforeprint", () => setPrintJobActive(true));
addEventListener("afterprint", () => setPrintJobActive(false));
printMedia.addEventListener("change", render);
getElement("detail").addEventListener("cancel", (event) => {
  event.preventDefault();
  closeDetail();
});
const CLICK_HANDLERS = {
  close: closeDetail,
  print: () => print(),
  skip: () => (document.querySelector(".crop") ?? filters.elements.search).focus(),
  "map-in": () => map.zoomBy(1),
  "map-out": () => map.zoomBy(-1),
  "map-all": () => map.fit(),
};
for (const [id, handler] of Object.entries(CLICK_HANDLERS)) getElement(id).addEventListener("click", handler);

getElement("map-section").hidden = !map;
showSummary();
fillFilters();
render();
