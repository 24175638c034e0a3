// The dialog that shows one finding in its full image, with all its views and its history.

class DetailDialog {
  #dialog = getElement("detail");
  #viewer = new Viewer(getElement("viewer"));
  #row;
  #view;
  #buttonsByView = new Map();

  /** Show `row`, or close the dialog if it is undefined. */
  show(row) {
    if (row === this.#row) return;
    this.#row = row;
    this.#view = undefined;
    if (!row) return this.#dialog.close();
    getElement("detail-title").textContent = formatTitle(row);
    const text = getElement("detail-text");
    text.replaceChildren();
    addConflict(text, row);
    const figures = addElement(text, "div", "", { class: "figures" });
    addCloseUps(figures, row);
    addOverlayFigure(figures, row);
    addPlotFigure(text, row);
    addFacts(addElement(text, "dl"), listFacts(row));
    addElement(text, "p", "", { id: "original" });
    const views = listViews(row);
    this.#addViewButtons(text, views.length > 1 ? views : []);
    if (row.history.length) {
      addElement(text, "h3", "History");
      addHistory(text, row.history);
    }
    if (!this.#dialog.open) this.#dialog.showModal();
    this.#showView(views[0]);
  }

  #addViewButtons(parent, views) {
    this.#buttonsByView.clear();
    if (views.length) addElement(parent, "h3", "Views");
    for (const view of views) {
      const fileName = getFileName(data.images[view.image].source);
      const span = view.span && `${formatTime(view.span[0])} to ${formatTime(view.span[1])}`;
      const label = view === this.#row.coveringView
        ? `This survey: ${fileName}, ${getCoverageText(this.#row)}`
        : joinNonEmpty([isCarried(this.#row) ? `Earlier: ${fileName}` : fileName, span, formatScore(view.score)]);
      this.#buttonsByView.set(view, addButton(parent, label, () => this.#showView(view)));
    }
  }

  async #showView(view) {
    const row = this.#row;
    const image = data.images[view.image];
    this.#view = view;
    for (const [buttonView, button] of this.#buttonsByView) button.setAttribute("aria-pressed", buttonView === view);
    getElement("original").replaceChildren();
    this.#viewer.show(null, image.width, image.height);

    const bitmap = image.viewPath && (await loadImage(getViewUrl(image)));
    if (this.#view !== view) return;
    this.#viewer.show(bitmap, image.width, image.height);
    const isCovering = view === row.coveringView;
    const caption = isCovering ? `Here: ${getCoverageText(row)}` : formatTitle(row);
    const { box: xyxy, polygons, earlier } = view;
    const boxes = [{ id: row.id, xyxy, polygons, colour: getClassColour(row.class), caption, dashed: isCovering }];
    if (earlier) {
      boxes.push({ id: "earlier", xyxy: getBounds(earlier.polygons), ...earlier, colour: EARLIER_COLOUR, dashed: true });
    }
    if (view.equipmentBox) {
      boxes.push({ id: "piece", xyxy: view.equipmentBox, colour: "#fff", caption: row.piece, dashed: true });
    }
    this.#viewer.setBoxes(boxes);
    this.#viewer.select(row.id);

    // The page may have been copied without the original, so link to it only once it has loaded.
    const original = image.original && (await loadImage(image.original));
    if (this.#view === view) DetailDialog.#showImageLink(image, original, bitmap);
  }

  static #showImageLink(image, original, bitmap) {
    const paragraph = getElement("original");
    paragraph.replaceChildren();
    const addLink = (text, { src }) => addElement(paragraph, "a", text, { href: src, target: "_blank" });
    if (original) return addLink("Open the image at full size", original);
    paragraph.append(`The original, ${image.source}, cannot be opened from this page. `);
    if (bitmap) addLink("Open the report's copy", bitmap);
    else paragraph.append("The report's copy is neither in the page nor beside it.");
  }
}
