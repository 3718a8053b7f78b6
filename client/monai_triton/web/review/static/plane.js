// One of the three planes, as radiologists view it: both of its axes run against R, A and S.

import { element } from "./dom.js";
import { paint } from "./pixels.js";

const NAMES = ["Sagittal", "Coronal", "Axial"];
const SIDES = ["APSI", "RLSI", "RLAP"]; // at the left, right, top and bottom
const CROSSHAIR = "#d8d84a";
const GAP_PX = 10; // around the crosshair's centre
const MOST_ZOOM = 40;

export class Plane {
  canvas = element("canvas", {});
  #number = element("input", { type: "number", min: 1, required: true });
  #count = element("span", {});
  #zoomText = element("span", {});
  #zoom = 1;
  #middle; // the point in the middle of the canvas
  #image;
  #painted; // what the image shows
  slice;

  constructor(axis, { onSlice, onEnlarge }) {
    const name = NAMES[axis];
    const letters = [...SIDES[axis]].map((letter, n) => element("span", { className: `side side-${n}` }, letter));
    const caption = element("label", { className: "caption" }, `${name} `, this.#number, this.#count, this.#zoomText);
    const enlarge = element("button", { className: "enlarge", title: "Show this plane alone, or all three (F)", onclick: onEnlarge }, "⤢");
    this.#number.onchange = () => onSlice(this.#number.valueAsNumber - 1);
    // The slice follows the typing, or else a stroke that ends the typing would land on the slice before.
    this.#number.oninput = () => this.#number.checkValidity() && onSlice(this.#number.valueAsNumber - 1);
    this.axis = axis;
    this.box = element("div", { className: "plane", id: name.toLowerCase() }, this.canvas, ...letters, caption, enlarge);
  }

  moveTo(slice) {
    this.slice = slice;
    this.#number.value = slice.at + 1;
    this.#count.textContent = ` of ${(this.#number.max = slice.grid.sizes[this.axis])}`;
  }

  fit() {
    [this.#zoom, this.#middle] = [1, [this.slice.width, this.slice.height].map((size) => (size - 1) / 2)];
  }

  // How many of the canvas's pixels a voxel takes, across and down.
  get #pixels() {
    const [{ width, height, spacing }, canvas] = [this.slice, this.canvas];
    const perMm = this.#zoom * Math.min(canvas.width / width / spacing[0], canvas.height / height / spacing[1]);
    return spacing.map((mm) => mm * perMm);
  }

  #toSlice(pixel) {
    const [pixels, sizes] = [this.#pixels, [this.canvas.width, this.canvas.height]];
    return pixel.map((at, n) => this.#middle[n] - (at - sizes[n] / 2) / pixels[n]);
  }

  #toCanvas(point) {
    const [pixels, sizes] = [this.#pixels, [this.canvas.width, this.canvas.height]];
    return point.map((at, n) => sizes[n] / 2 - (at - this.#middle[n]) * pixels[n]);
  }

  // The point of the slice that the pixel under the pointer shows.
  pointOf({ clientX, clientY }) {
    const { left, top, width, height } = this.canvas.getBoundingClientRect();
    const pixel = [((clientX - left) * this.canvas.width) / width, ((clientY - top) * this.canvas.height) / height];
    return this.#toSlice(pixel.map((at) => Math.floor(at) + 0.5));
  }

  // Gives a function that says whether any of a cell is on the canvas, as the slice lies now.
  get inSight() {
    const [[right, bottom], [left, top]] = [[0, 0], [this.canvas.width, this.canvas.height]].map((corner) => this.#toSlice(corner).map(Math.round));
    const { width } = this.slice;
    const within = (at, first, last) => at >= first && at <= last;
    return (cell) => within(cell % width, left, right) && within(Math.floor(cell / width), top, bottom);
  }

  // The point `fixed` stays where it is on the screen.
  zoomBy(factor, fixed) {
    const zoom = Math.min(Math.max(this.#zoom * factor, 1), MOST_ZOOM);
    this.#middle = this.#middle.map((at, n) => fixed[n] + ((at - fixed[n]) * this.#zoom) / zoom);
    this.#zoom = zoom;
    if (zoom === 1) this.fit();
  }

  // Moves the slice, so that the point `held` comes to where the point `to` is.
  pan(held, to) {
    const sizes = [this.slice.width, this.slice.height];
    this.#middle = this.#middle.map((at, n) => Math.min(Math.max(at + held[n] - to[n], 0), sizes[n] - 1));
  }

  // Brings a point into the middle, if zooming has left it out of sight.
  reveal(point) {
    const [x, y] = this.#toCanvas(point);
    if (x < 0 || y < 0 || x > this.canvas.width || y > this.canvas.height) this.#middle = point;
  }

  // `look` is replaced whenever the voxels or their colours change. `marks` are those of a tool.
  draw(look, crosshair, marks) {
    const [canvas, slice, ratio] = [this.canvas, this.slice, devicePixelRatio];
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((size) => Math.round(size * ratio));
    if (!width || !height) return;
    const [context, linePx] = [canvas.getContext("2d"), Math.max(1, Math.round(ratio))];
    if (width !== this.#image?.width || height !== this.#image.height) {
      Object.assign(canvas, { width, height });
      this.#image = context.createImageData(width, height);
    }
    const key = [width, height, slice.at, this.#zoom, this.#middle].join();
    if (look !== this.#painted?.look || key !== this.#painted.key) {
      const [columns, rows] = [this.#offsets(0, slice.across, 0), this.#offsets(1, slice.down, slice.grid.offset(this.axis, slice.at))];
      paint(this.#image, columns, rows, look.scan, look.layers, linePx);
      this.#painted = { look, key };
      this.#zoomText.textContent = this.#zoom > 1 ? ` · ${this.#zoom.toFixed(1)}×` : "";
    }
    context.putImageData(this.#image, 0, 0);
    if (crosshair) this.#drawCrosshair(context, this.#toCanvas(crosshair), linePx);
    if (marks) this.#drawMarks(context, marks, linePx);
  }

  // For each column or row of pixels, what its voxels' indices have in common.
  #offsets(n, axis, more) {
    const [{ grid }, size, pixels] = [this.slice, n ? this.canvas.height : this.canvas.width, this.#pixels[n]];
    return new Float64Array(size).map((_, pixel) => {
      const at = Math.round(this.#middle[n] - (pixel + 0.5 - size / 2) / pixels);
      return at >= 0 && at < grid.sizes[axis] ? more + grid.offset(axis, at) : -1;
    });
  }

  // In whole pixels, since a thinner line would come and go.
  #drawCrosshair(context, centre, linePx) {
    const [[x, y], { width, height }, gap] = [centre.map(Math.floor), this.canvas, GAP_PX * linePx];
    context.fillStyle = CROSSHAIR;
    context.fillRect(0, y, Math.max(x - gap, 0), linePx);
    context.fillRect(x + gap, y, Math.max(width - x, 0), linePx);
    context.fillRect(x, 0, linePx, Math.max(y - gap, 0));
    context.fillRect(x, y + gap, linePx, Math.max(height - y, 0));
  }

  #drawMarks(context, { centre, diameterMm, outline = [] }, linePx) {
    context.beginPath();
    if (diameterMm) context.arc(...this.#toCanvas(centre), ((diameterMm / 2) * this.#pixels[0]) / this.slice.spacing[0], 0, 2 * Math.PI);
    for (const point of outline) context.lineTo(...this.#toCanvas(point));
    context.closePath();
    for (const [strokeStyle, lineWidth] of [["black", 3 * linePx], ["white", linePx]]) {
      Object.assign(context, { strokeStyle, lineWidth }).stroke();
    }
  }
}
