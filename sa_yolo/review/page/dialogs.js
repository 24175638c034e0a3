// The export dialog and the class dialog.

import { postJson } from "./api.js";
import { createElement, getElement } from "./panel.js";

export function bindExportDialog(review) {
  getElement("open-dialog").addEventListener("click", () => getElement("export-dialog").showModal());
  getElement("close-dialog").addEventListener("click", () => getElement("export-dialog").close());
  for (const button of document.querySelectorAll("[data-post]")) {
    button.addEventListener("click", async () => {
      getElement("file-message").textContent = "Writing\u2026";
      button.disabled = true;
      const isSaved = await review.saveNotes(); // the files must include the pending writes
      const response = isSaved ? await postJson(button.dataset.post).catch((error) => error) : null;
      await review.enqueueAction(() => review.queue.reloadImage()); // a new report has new defect ids
      getElement("file-message").textContent = response?.message ?? review.state.message.text;
      button.disabled = false;
    });
  }
}

export function bindClassDialog(review) {
  const renderRows = () => {
    const classes = review.state.overview.classes.filter(({ isEditable }) => isEditable);
    getElement("class-rows").replaceChildren(...classes.map(({ name }) => createRow(name)));
  };
  const replaceClass = async (name, newName) => {
    const isSaved = await review.replaceClass(name, newName);
    getElement("class-message").textContent = isSaved ? "" : review.state.message.text;
    if (isSaved) renderRows();
  };
  const createRow = (name) => {
    const field = createElement("input", { value: name, ariaLabel: `New name of ${name}` });
    const renameClass = () => replaceClass(name, field.value);
    field.addEventListener("keydown", (event) => event.key === "Enter" && !event.isComposing && renameClass());
    const row = createElement("div", { className: "row" });
    row.append(
      field,
      createElement("button", { textContent: "Rename", onclick: renameClass }),
      createElement("button", { textContent: "Remove", onclick: () => replaceClass(name, null) }),
    );
    return row;
  };
  getElement("edit-classes").addEventListener("click", () => {
    renderRows();
    getElement("class-message").textContent = "";
    getElement("class-dialog").showModal();
  });
  getElement("close-class-dialog").addEventListener("click", () => getElement("class-dialog").close());
}
