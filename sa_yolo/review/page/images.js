// Loads the viewer's bitmaps: a downscaled preview of a large image, and a high-resolution patch of the visible region.
// The next queue entries are prefetched, so that advancing does not wait for the server to decode an image.

import { RequestError, getJson, sendRequest } from "./api.js";
import { Viewer } from "./viewer.js";

const MAX_CACHED_BITMAPS = 24;
const PREFETCH_COUNT = 6;
const PATCH_MARGIN_FACTOR = 1.1; // a patch extends slightly beyond the viewport
const PREFETCH_DELAY_MS = 40; // on a slow machine, prefetching at once would delay painting the current image
const PATCH_DEBOUNCE_MS = 120;

export class ImageLoader {
  #viewer;
  #element;
  #cache = new Map(); // URL to bitmap promise, least recently used first
  #displayed = null;
  #timer = null;
  #generation = 0;

  constructor(viewer, element) {
    this.#viewer = viewer;
    this.#element = element;
  }

  /** Load an image. Return a function that shows it, zoomed to `xyxy` if given, and the error message if it is blank. */
  async loadImage(imageIndex, image, xyxy) {
    this.#generation += 1;
    let preview = null;
    let patch = null;
    let errorMessage = "";
    try {
      [preview, patch] = await this.#loadBitmaps(imageIndex, image, xyxy);
    } catch (error) {
      if (!(error instanceof RequestError)) throw error;
      errorMessage = error.message;
    }
    const showImage = () => {
      this.#displayed = preview && { imageIndex, image, preview, patch };
      this.#viewer.show(preview, image.width, image.height);
      if (xyxy) this.#viewer.zoomTo(xyxy);
      if (patch) this.#viewer.setPatch(patch.bitmap, patch.region);
    };
    return { showImage, errorMessage };
  }

  /** Prefetch sequentially, so that an immediate request never queues behind many. The next loadImage cancels it. */
  async prefetchImages(entries) {
    const generation = this.#generation;
    await new Promise((resolve) => setTimeout(resolve, PREFETCH_DELAY_MS));
    for (const entry of entries.slice(0, PREFETCH_COUNT)) {
      try {
        const image = await getJson(`images/${entry.imageIndex}`);
        if (generation !== this.#generation) return;
        await this.#loadBitmaps(entry.imageIndex, image, image.boxes.find((box) => box.key === entry.key)?.xyxy);
      } catch {
        // The same error is shown when the reviewer reaches this entry.
      }
    }
  }

  /** Call this whenever the view changes. */
  schedulePatchUpdate() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#updatePatch().catch(() => {}), PATCH_DEBOUNCE_MS); // keep the preview
  }

  async #updatePatch() {
    const displayed = this.#displayed;
    if (!displayed) return;
    // In bitmap pixels per image pixel.
    const requiredResolution = Math.min(this.#viewer.scale * window.devicePixelRatio, 1);
    const region = roundRegionOutward(this.#viewer.region, displayed.image);
    const isCovered =
      displayed.patch &&
      containsRegion(displayed.patch.region, region) &&
      getResolution(displayed.patch) >= requiredResolution;
    if (isCovered || displayed.preview.width / displayed.image.width >= requiredResolution) return;
    const patch = await this.#loadPatch(displayed.imageIndex, region);
    if (displayed !== this.#displayed) return;
    displayed.patch = patch;
    this.#viewer.setPatch(patch.bitmap, patch.region);
  }

  async #loadBitmaps(imageIndex, image, xyxy) {
    const preview = await this.#loadBitmap(`pictures/${imageIndex}`);
    if (!xyxy || preview.width >= image.width) return [preview, null];
    return [preview, await this.#loadPatch(imageIndex, this.#getPatchRegion(xyxy, image))];
  }

  /** Return the region that the viewer will show after zooming to `xyxy`. */
  #getPatchRegion(xyxy, image) {
    const [x1, y1, x2, y2] = Viewer.getZoomRegion(xyxy);
    const aspectRatio = this.#element.clientWidth / this.#element.clientHeight;
    const width = PATCH_MARGIN_FACTOR * Math.max(x2 - x1, (y2 - y1) * aspectRatio);
    const height = PATCH_MARGIN_FACTOR * Math.max(y2 - y1, (x2 - x1) / aspectRatio);
    const left = Math.max(Math.min((x1 + x2 - width) / 2, image.width - width), 0);
    const top = Math.max(Math.min((y1 + y2 - height) / 2, image.height - height), 0);
    return roundRegionOutward([left, top, left + width, top + height], image);
  }

  async #loadPatch(imageIndex, region) {
    return { region, bitmap: await this.#loadBitmap(`pictures/${imageIndex}?region=${region.join(",")}`) };
  }

  #loadBitmap(url) {
    const bitmap = this.#cache.get(url) ?? downloadBitmap(url);
    this.#cache.delete(url);
    this.#cache.set(url, bitmap);
    if (this.#cache.size > MAX_CACHED_BITMAPS) this.#cache.delete(this.#cache.keys().next().value);
    bitmap.catch(() => this.#cache.delete(url));
    return bitmap;
  }
}

async function downloadBitmap(url) {
  return createImageBitmap(await (await sendRequest(url)).blob());
}

function roundRegionOutward([x1, y1, x2, y2], image) {
  return [Math.floor(x1), Math.floor(y1), Math.min(Math.ceil(x2), image.width), Math.min(Math.ceil(y2), image.height)];
}

function containsRegion(outer, inner) {
  return outer[0] <= inner[0] && outer[1] <= inner[1] && outer[2] >= inner[2] && outer[3] >= inner[3];
}

function getResolution(patch) {
  return patch.bitmap.width / (patch.region[2] - patch.region[0]);
}
