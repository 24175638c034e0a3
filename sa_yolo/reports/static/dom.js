// DOM helpers. User-provided text is only ever assigned to `textContent` or to an attribute.

function addElement(parent, tag, text = "", attributes = {}) {
  const isSvg = tag === "svg" || parent instanceof SVGElement;
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  element.textContent = text;
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return parent.appendChild(element);
}

function addButton(parent, text, onClick) {
  const button = addElement(parent, "button", text, { type: "button" });
  button.addEventListener("click", onClick);
  return button;
}

function addFacts(list, facts) {
  for (const [name, value] of facts.filter(([, value]) => value)) {
    addElement(list, "dt", name);
    addElement(list, "dd", value);
  }
}

/** Resolve to the loaded image, or to null if `url` is missing or is not an image. */
function loadImage(url) {
  return new Promise((resolve) => {
    const image = Object.assign(new Image(), { src: url, onload: () => resolve(image), onerror: () => resolve(null) });
  });
}

/** Make the links of `tableBody` one tab stop, within which the arrow keys, Home and End move the focus. */
function enableRovingTabIndex(tableBody) {
  const links = [...tableBody.querySelectorAll("a")];
  const linksPerRow = links.length / tableBody.rows.length;
  let activeIndex = 0;
  links.forEach((link, index) => (link.tabIndex = index ? -1 : 0));
  tableBody.addEventListener("focusin", ({ target }) => {
    links[activeIndex].tabIndex = -1;
    activeIndex = links.indexOf(target);
    target.tabIndex = 0;
  });
  tableBody.addEventListener("keydown", (event) => {
    const targetIndex = {
      ArrowUp: activeIndex - linksPerRow,
      ArrowDown: activeIndex + linksPerRow,
      ArrowLeft: activeIndex - 1,
      ArrowRight: activeIndex + 1,
      Home: 0,
      End: links.length - linksPerRow,
    }[event.key];
    if (targetIndex === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    links[targetIndex]?.focus();
  });
}
