// A Leaflet map of the survey's positions. It has no tile layer, so it needs no network.

const hasLocation = (item) => item.latitude != null;

class SurveyMap {
  static CELL_PIXELS = 12; // the markers in one grid cell are merged, which bounds their count
  static LABEL_PIXELS = [90, 18];
  static MAX_FIT_ZOOM = 20;

  #map;
  #originLongitude;
  #markers = L.layerGroup();
  #pointsByItem = new Map(); // each row's and asset's position in pixels at zoom 0
  #assets = data.assets.filter(hasLocation);
  #rows = [];
  #fitBounds;
  #isFitted = true; // until the user pans or zooms

  /** Return a map in `element`, or null if nothing has a position. */
  static create(element) {
    const origin = [...data.rows, ...data.assets].find(hasLocation)?.longitude ?? data.cameras[0]?.[1];
    return origin === undefined ? null : new SurveyMap(element, origin);
  }

  constructor(element, originLongitude) {
    this.#originLongitude = originLongitude;
    const options = { attributionControl: false, zoomControl: false, scrollWheelZoom: false, trackResize: false };
    const map = L.map(element, { ...options, zoomSnap: 0, maxZoom: 24, zoomAnimation: false, fadeAnimation: false });
    this.#map = map.setView([0, originLongitude], 0);
    map.setZoom = (zoom) => this.#zoomKeepingFindings(zoom); // the + and - keys call it
    L.control.scale({ imperial: false }).addTo(map);
    const rows = data.rows.filter(hasLocation);
    for (const item of [...rows, ...this.#assets]) {
      this.#pointsByItem.set(item, map.project(this.#toLatLng([item.latitude, item.longitude]), 0));
    }
    showLegend(new Set([...rows.map(getSymbolName), this.#assets.length && "asset"]));
    this.#addBackground();
    this.#markers.addTo(map);

    map.on("moveend", () => this.#drawMarkers());
    map.on("movestart", () => (this.#isFitted = false));
    // The wheel scrolls the page, unless the map has the focus.
    map.on("focus", () => map.scrollWheelZoom.enable()).on("blur", () => map.scrollWheelZoom.disable());
    new ResizeObserver(() => this.updateSize()).observe(element);
  }

  /** Display `rows`, and fit the view to `rows` and `assets`. */
  show(rows, assets) {
    this.#rows = rows.filter(hasLocation);
    const items = [...this.#rows, ...assets.filter(hasLocation)];
    const locations = (items.length ? items : [...this.#pointsByItem.keys()])
      .flatMap((item) => [[item.latitude, item.longitude], ...(item.rings?.flat() ?? [])]);
    const latLngs = (locations.length ? locations : data.cameras).map((location) => this.#toLatLng(location));
    this.#fitBounds = L.latLngBounds(latLngs);
    this.#map.closePopup();
    this.fit();
  }

  fit() {
    if (!this.#fitBounds) return;
    this.#map.invalidateSize({ pan: false, debounceMoveend: true });
    this.#map.fitBounds(this.#fitBounds, { padding: [36, 36], maxZoom: SurveyMap.MAX_FIT_ZOOM, reset: true });
    this.#isFitted = true;
  }

  zoomBy(levelCount) {
    this.#zoomKeepingFindings(this.#map.getZoom() + levelCount);
  }

  updateSize() {
    const { clientWidth, clientHeight } = this.#map.getContainer();
    if (!clientWidth || this.#map.getSize().equals([clientWidth, clientHeight])) return;
    if (this.#isFitted) this.fit();
    else this.#map.invalidateSize();
  }

  /** Zoom about the centre or, if every visible finding would then leave the view, centre the nearest one. */
  #zoomKeepingFindings(zoom) {
    const map = this.#map;
    const centre = map.project(map.getCenter());
    const halfSize = map.getSize().divideBy(2);
    let nearest = { distance: 1 }; // as a fraction of the distance from the centre to the edge
    for (const [row, point] of this.#selectVisible(this.#rows)) {
      const distance = Math.max(Math.abs(point.x - centre.x) / halfSize.x, Math.abs(point.y - centre.y) / halfSize.y);
      if (distance < nearest.distance) nearest = { row, distance };
    }
    const isLost = nearest.row && nearest.distance * map.getZoomScale(zoom) > 0.9 && zoom > map.getZoom();
    return map.setView(isLost ? this.#getLatLng(nearest.row) : map.getCenter(), zoom, { animate: false });
  }

  /** Unwrap the longitude around the origin's, so that a survey across the antimeridian is contiguous. */
  #toLatLng([latitude, longitude]) {
    return L.latLng(latitude, L.Util.wrapNum(longitude, [this.#originLongitude - 180, this.#originLongitude + 180]));
  }

  #getLatLng(item) {
    return this.#toLatLng([item.latitude, item.longitude]);
  }

  #addBackground() {
    const cameraStyle = { renderer: L.canvas(), radius: 1.6, stroke: false, color: "#888", fillOpacity: 1 };
    for (const camera of data.cameras) {
      L.circleMarker(this.#toLatLng(camera), { ...cameraStyle, interactive: false }).addTo(this.#map);
    }
    for (const { rings, state } of data.assets.filter((asset) => asset.rings.length)) {
      const latLngs = rings.map((ring) => ring.map((vertex) => this.#toLatLng(vertex)));
      const polygon = L.polygon(latLngs, { color: "currentcolor", weight: 1, fillOpacity: 0.12, interactive: false });
      polygon.addTo(this.#map).getElement().dataset.state = state;
    }
  }

  /** Return [item, its position in pixels at the current zoom] for each of `items` in the view. */
  #selectVisible(items) {
    const scale = this.#map.getZoomScale(this.#map.getZoom(), 0);
    const bounds = this.#map.getPixelBounds().pad(0.05);
    return items
      .map((item) => [item, this.#pointsByItem.get(item).multiplyBy(scale)])
      .filter(([, point]) => bounds.contains(point));
  }

  /** Group the visible `items` by grid cell. Each group is in the order of `items`, so its first ranks highest. */
  #groupByCell(items) {
    const cells = new Map();
    for (const [item, { x, y }] of this.#selectVisible(items)) {
      const key = `${Math.floor(x / SurveyMap.CELL_PIXELS)},${Math.floor(y / SurveyMap.CELL_PIXELS)}`;
      if (!cells.has(key)) cells.set(key, []);
      cells.get(key).push(item);
    }
    return cells.values();
  }

  #drawMarkers() {
    this.#markers.clearLayers();
    const labelPoints = [];
    const [labelWidth, labelHeight] = SurveyMap.LABEL_PIXELS;
    for (const [asset] of this.#groupByCell(this.#assets)) {
      const point = this.#map.project(this.#getLatLng(asset));
      const isLabelled =
        labelPoints.every(({ x, y }) => Math.abs(x - point.x) > labelWidth || Math.abs(y - point.y) > labelHeight);
      if (isLabelled) labelPoints.push(point);
      this.#markers.addLayer(createAssetMarker(this.#getLatLng(asset), asset, isLabelled));
    }
    for (const cellRows of this.#groupByCell(this.#rows)) {
      const firstRowsBySymbol = new Map(cellRows.toReversed().map((row) => [getSymbolName(row), row]));
      for (const row of firstRowsBySymbol.values()) {
        this.#markers.addLayer(createFindingMarker(this.#getLatLng(row), row, cellRows, this.#map));
      }
    }
  }
}
