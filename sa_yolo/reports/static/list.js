// The filters, and the paginated list of cards.

const ROWS_PER_PAGE = 100;

function fillFilters() {
  const fillSelect = (name, defaultLabel, values, minValueCount = 1) => {
    const select = getElement("filters").elements[name];
    addElement(select, "option", defaultLabel, { value: "" });
    for (const value of values) addElement(select, "option", value, { value });
    select.parentElement.hidden = values.length < minValueCount;
  };
  const listValues = (key) => [...new Set(data.rows.map((row) => row[key]))].filter(Boolean);
  fillSelect("asset", "All", [...assetsByName.keys()].sort(collator.compare));
  fillSelect("directory", "All", data.directories.sort(collator.compare), 2);
  fillSelect("class", "All", listValues("class"));
  fillSelect("status", "Open", listValues("status"));
  fillSelect("change", "All", listValues("change"));
  fillSelect("order", "priority", [...COMPARATORS.keys()].slice(1));
}

/** Render one page of `rows`, or all of them if `isPrinting`. */
function showList(rows, state, isPrinting) {
  const page = paginateRows(rows, state, isPrinting ? rows.length || 1 : ROWS_PER_PAGE);
  const cards = document.createDocumentFragment();
  for (const row of page.pageRows) addCard(cards, row);
  getElement("rows").replaceChildren(cards);

  const emptyMessage = data.rows.length ? "No finding matches" : "Nothing was found";
  getElement("count").textContent =
    rows.length ? `${page.start + 1} to ${page.start + page.pageRows.length} of ${rows.length}` : emptyMessage;
  getElement("filter-text").textContent = formatFilters(state);
  updatePageButtons(getElement("back"), getElement("next"), page);
}

function addCard(list, row) {
  const card = addElement(list, "li", "", { class: "card", "data-id": row.id });
  const link = addElement(card, "a", row.crop ? "" : "No image", {
    class: "crop", href: buildFindingUrl(row), "aria-label": `Open ${formatTitle(row)}`,
  });
  if (row.crop) addCrop(link, row.crop, "");

  const body = addElement(card, "div");
  addElement(body, "h3", formatTitle(row));
  addConflict(body, row);
  const { tags, ...lines } = getCardText(row);
  const tagLine = addElement(body, "p");
  for (const tag of tags) addElement(tagLine, "span", tag, { class: "tag" });
  for (const [name, text] of Object.entries(lines)) if (text) addElement(body, "p", text, { class: name });
}
