// The dialog that shows the cameras of `sa-yolo watch`. It follows them while the watcher runs.

import { getJson } from "./api.js";
import { formatCameraCount, renderCameraCards } from "./cameras.js";
import { getElement } from "./panel.js";

const REFRESH_INTERVAL_MS = 10_000;

export async function bindCameraDialog(review) {
  const dialog = getElement("camera-dialog");
  const button = getElement("open-cameras");
  const refreshCameras = async () => {
    try {
      const cameras = await getJson("cameras");
      button.hidden = !cameras.length;
      button.textContent = getElement("camera-title").textContent = formatCameraCount(cameras);
      renderCameraCards(getElement("camera-cards"), cameras);
      getElement("camera-message").textContent = "";
    } catch {
      getElement("camera-message").textContent = "This list is out of date, because sa-yolo review cannot be reached.";
    }
  };
  button.addEventListener("click", () => {
    dialog.showModal();
    refreshCameras();
  });
  getElement("close-cameras").addEventListener("click", () => dialog.close());
  await refreshCameras();
  if (button.hidden) return;
  let { imageCount } = await getJson("overview");
  const refreshQueue = async () => {
    const overview = await getJson("overview").catch(() => null); // refreshCameras reports a failure
    if (!overview || overview.imageCount === imageCount) return;
    imageCount = overview.imageCount;
    const { queue } = review;
    review.enqueueAction(() => (queue.entry ? queue.reloadDoneFlags() : queue.openQueue("findings")));
  };
  setInterval(() => document.hidden || Promise.all([refreshCameras(), refreshQueue()]), REFRESH_INTERVAL_MS);
  if (!imageCount) dialog.showModal(); // there is no defect to review
}
