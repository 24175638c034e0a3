// Full-text search. A finding matches if it contains every term of the query, in any order.

/** Keep letters and delimited numbers, so that "tower 17" matches Tower_017 but not tower 170. "|" separates fields. */
function normalizeSearchText(text) {
  return text
    .normalize("NFC")
    .toLowerCase()
    .replace(/[<>]/g, " ")
    .replace(/0*(\d+(?:\.\d+)?)/g, "<$1>")
    .replace(/[^\p{L}\p{M}\d|<>.]+|\.(?!\d)/gu, "");
}

/** Return the normalized fields that name `row`. A lone integer is matched against these only, not against counts. */
function getNameIndex(row) {
  if (!row.nameIndex) {
    const sources = new Set([row.source, ...listImages(row).map((image) => image.source)]);
    const names = [`No. ${row.id}`, row.asset, row.class, row.piece, row.note, ...sources];
    row.nameIndex = normalizeSearchText(joinNonEmpty(names, "|"));
  }
  return row.nameIndex;
}

function getTextIndex(row) {
  if (!row.textIndex) {
    const fields = [...Object.values(getCardText(row)).flat(), formatConflict(row), row.defect_id, row.merged_ids];
    row.textIndex = normalizeSearchText(joinNonEmpty(fields, "|"));
  }
  return row.textIndex;
}

const isIntegerTerm = (term) => /^<\d+>$/.test(term);
const containsTerm =
  (row, term) => getNameIndex(row).includes(term) || (!isIntegerTerm(term) && getTextIndex(row).includes(term));

/**
 * Split `query` into normalized terms. An integer joins an adjacent word if the report contains that phrase, so that
 * "tower 17" does not match No. 17 on tower 3.
 */
function parseQuery(query) {
  const isKnownPhrase = (phrase) =>
    data.assets.some((asset) => normalizeSearchText(asset.asset).includes(phrase)) ||
    data.rows.some((row) => containsTerm(row, phrase));
  const words = query.split(/[\s|]+/).map(normalizeSearchText).filter(Boolean);
  const terms = [];
  while (words.length) {
    const [first, second] = words;
    const isPhrase = second && isIntegerTerm(first) !== isIntegerTerm(second) && isKnownPhrase(first + second);
    terms.push(words.splice(0, isPhrase ? 2 : 1).join(""));
  }
  return terms.map((term) => term.replace(/(\.\d+)>$/, "$1")); // a decimal is a prefix: 46.84 matches 46.840012
}
