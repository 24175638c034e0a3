// The cameras of `sa-yolo watch`, as one card each. The report inlines this module, and `review` imports it.

const CAMERA_STATE_TEXTS = {
  black: "Black image",
  blurred: "Blurred",
  frozen: "Frozen",
  covered: "Covered",
  moved: "Moved",
  unreachable: "Unreachable",
};

/** Replace the children of `list` with the cards of `cameras`, as `serialize_camera_statuses` returns them. */
export function renderCameraCards(list, cameras) {
  const addChild = (parent, tag, properties) =>
    parent.appendChild(Object.assign(document.createElement(tag), properties));
  const formatDate = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  list.replaceChildren();
  for (const camera of cameras) {
    const card = addChild(list, "li", { className: camera.reason ? "unusable" : "" });
    if (camera.image) addChild(card, "img", { src: camera.image, alt: `The latest image of ${camera.name}` });
    else addChild(card, "div", { className: "no-image", textContent: "No image yet" });
    addChild(card, "h3", { textContent: camera.name });
    const state = camera.reason ? (CAMERA_STATE_TEXTS[camera.reason] ?? camera.reason) : "Working";
    addChild(card, "p", { className: "camera-state", textContent: state });
    const facts = [
      camera.detail,
      `Since ${formatDate(camera.since)}`,
      camera.image_time && `Image of ${formatDate(camera.image_time)}`,
      camera.view_count > 1 && `${camera.view_count} views`,
    ];
    for (const textContent of facts.filter(Boolean)) addChild(card, "p", { textContent });
  }
}

export function formatCameraCount(cameras) {
  const unusableCount = cameras.filter((camera) => camera.reason).length;
  return unusableCount ? `Cameras: ${unusableCount} of ${cameras.length} unusable` : `Cameras (${cameras.length})`;
}
