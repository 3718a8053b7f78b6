// The three planes of the open case, and what the pointer does in them.

import { byId, hint } from "./dom.js";
import { Grid } from "./grid.js";
import { LabelList } from "./labels.js";
import { Look } from "./look.js";
import { Mask } from "./mask.js";
import { Plane } from "./plane.js";
import { middle } from "./shapes.js";

const AXIAL = 2;
const NOTCH_PX = 50; // a touchpad scrolls by one slice in so many pixels
const ZOOM_STEP = 1.25;

export class Viewer {
  shown; // {view, grid, volumes, mask, whole}. Until it is `whole`, it has only the slices through the crosshair.
  tool; // takes the left button, unless it is undefined: {begin(plane, point, event), marks()}
  look = new Look(() => this.repaint());
  labels = new LabelList({ onChange: () => this.repaint(), onJump: (label) => this.#jump(label), isEditing: () => Boolean(this.tool) });
  #planes;
  #crosshair;
  #pointer; // {plane, event}, while it is over a plane
  #drag; // {pointerId, move(point, event), paints, end(), marks()}
  #picture; // the window and the layers, which `repaint` makes anew
  #frame;
  #wheelPx = 0;
  pressed; // the plane that was last clicked in

  constructor() {
    this.#planes = [0, 1, 2].map((axis) => {
      const onSlice = (at) => this.#moveAlong(axis, Number.isFinite(at) ? at : this.#crosshair[axis]);
      const plane = new Plane(axis, { onSlice, onEnlarge: () => this.enlarge(plane) });
      this.#listenTo(plane);
      new ResizeObserver(() => this.#draw()).observe(plane.canvas);
      return plane;
    });
    byId("crosshair").oninput = () => this.drawSoon();
    byId("planes").append(...this.#planes.map((plane) => plane.box).reverse());
  }

  // With `again`, this case is already shown, and it stays on its slices.
  show(view, volumes, { whole, again }) {
    const grid = new Grid(view.grid);
    const stays = again && this.#planes[0].slice?.grid.sizes.join() === grid.sizes.join();
    this.shown = { view, grid, volumes, whole, mask: volumes.mask && new Mask(volumes.mask, grid.length, view.labels) };
    this.#moveTo(stays ? this.#crosshair : view.centre);
    const flat = grid.sizes.indexOf(1); // a 2-D image has only one plane
    for (const plane of this.#planes) {
      if (!stays) plane.fit();
      plane.box.hidden = flat >= 0 && plane.axis !== flat;
    }
    if (!stays) this.pressed = this.#planes[flat >= 0 ? flat : AXIAL];
    Object.entries({ whole, flat: flat >= 0, picture: view.picture }).forEach(([name, is]) => byId("planes").classList.toggle(name, is));
    byId("unit").textContent = view.picture ? "px" : "mm";
    this.look.offer(view);
    this.labels.show(this.shown.mask, grid.voxelMl);
    this.repaint();
    this.#draw();
  }

  clear() {
    this.#endDrag();
    this.shown = undefined;
    this.labels.show(undefined);
    byId("legend").replaceChildren();
    byId("place").textContent = "";
    byId("pointed").hidden = true;
  }

  get isDragging() {
    return Boolean(this.#drag);
  }

  // A voxel's value in the channel that is on the screen, or in a colour picture the mean of its colours.
  intensity(index) {
    const [red, green, blue] = this.#picture.scan.colours;
    return (red[index] + green[index] + blue[index]) / 3;
  }

  // Call this when the voxels or their colours have changed.
  repaint() {
    if (!this.shown) return;
    this.#picture = { scan: this.look.scan(this.shown), layers: this.look.layers(this.shown, (label) => this.labels.isShown(label)) };
    this.labels.showSizes();
    this.drawSoon();
  }

  drawSoon() {
    this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  // The keys act on the plane under the pointer, or else on the one that is enlarged, or else on the axial one.
  get #keyed() {
    const visible = this.#planes.filter((plane) => plane.box.offsetParent);
    return visible.includes(this.#pointer?.plane) ? this.#pointer.plane : (visible.at(-1) ?? this.#planes[AXIAL]);
  }

  // A positive step scrolls towards the right, the front or the head.
  scroll(step, { axis } = this.#keyed) {
    if (this.shown) this.#moveAlong(axis, this.#crosshair[axis] + step);
  }

  // A step of 0 fits every plane to its place again.
  zoom(steps) {
    if (!this.shown || this.#drag) return;
    for (const plane of this.#planes) steps ? plane.zoomBy(ZOOM_STEP ** steps, this.#crosshairIn(plane)) : plane.fit();
    this.drawSoon();
  }

  enlarge(plane = this.#keyed) {
    if (this.#drag) return;
    for (const other of this.#planes) other.box.classList.toggle("large", other === plane && !other.box.matches(".large"));
  }

  // Makes the label under the pointer the one to draw with.
  pickLabel() {
    const label = this.#labelsAt(this.#voxelOfInterest()).at(-1);
    if (label) this.labels.choose(label);
  }

  #jump(label) {
    if (!this.shown.whole) return;
    const { grid, mask } = this.shown;
    const voxel = middle(grid, mask.channel(label.channel), label.value);
    hint(voxel ? "" : `${label.name} is empty in this case.`);
    if (!voxel) return;
    this.#moveTo(voxel);
    for (const plane of this.#planes) plane.reveal(this.#crosshairIn(plane));
  }

  // During a drag, the slices and the zoom stay as they are, or else a stroke would leap.
  #moveAlong(axis, at) {
    if (this.shown?.whole && !this.#drag) this.#moveTo(this.#crosshair.with(axis, at));
  }

  #moveTo(point) {
    const { grid } = this.shown;
    this.#crosshair = grid.nearest(point);
    for (const plane of this.#planes) plane.moveTo(grid.slice(plane.axis, this.#crosshair[plane.axis]));
    this.drawSoon();
  }

  #crosshairIn({ slice }) {
    return [this.#crosshair[slice.across], this.#crosshair[slice.down]];
  }

  #listenTo(plane) {
    const { canvas } = plane;
    canvas.oncontextmenu = (event) => event.preventDefault();
    canvas.onpointerdown = (event) => {
      if (!this.shown || this.#drag) return;
      this.pressed = plane;
      const drag = this.#dragOf(plane, plane.pointOf(event), event);
      if (!drag) return;
      this.#drag = { ...drag, pointerId: event.pointerId };
      canvas.setPointerCapture(event.pointerId);
      if (drag.paints) this.repaint();
    };
    canvas.onpointermove = (event) => {
      if (!this.shown) return;
      this.#pointer = { plane, event };
      // A busy page gets several moves as one, and a curve must not become its chord.
      const moves = event.getCoalescedEvents?.() ?? [];
      if (this.#drag?.pointerId === event.pointerId) for (const move of moves.length ? moves : [event]) this.#drag.move(plane.pointOf(move), move);
      if (this.#drag?.paints) this.repaint();
      else this.drawSoon();
    };
    canvas.onpointerup = canvas.onlostpointercapture = (event) => event.pointerId === this.#drag?.pointerId && this.#endDrag();
    canvas.onpointerleave = () => {
      this.#pointer = undefined;
      this.drawSoon();
    };
    canvas.addEventListener("wheel", (event) => this.#turnWheel(plane, event), { passive: false });
  }

  #dragOf(plane, start, event) {
    if (event.button === 1 || event.ctrlKey || event.metaKey) return { move: (point) => plane.pan(start, point) };
    if (event.button === 2) {
      let last = event;
      const move = (_, now) => {
        this.look.drag(now.clientX - last.clientX, now.clientY - last.clientY);
        last = now;
      };
      return { move };
    }
    if (event.button || !this.shown.whole) return undefined;
    if (this.tool) return this.tool.begin(plane, start, event);
    const move = (point) => this.#moveTo(plane.slice.point(...point));
    move(start);
    return { move };
  }

  #endDrag() {
    const drag = this.#drag;
    this.#drag = undefined;
    drag?.end?.();
    this.drawSoon();
  }

  #turnWheel(plane, event) {
    event.preventDefault();
    if (!this.shown || this.#drag) return;
    const notches = Math.min(Math.max(event.deltaY / NOTCH_PX, -1), 1);
    if (event.ctrlKey || event.metaKey) {
      plane.zoomBy(ZOOM_STEP ** -notches, plane.pointOf(event));
      return this.drawSoon();
    }
    this.#wheelPx += notches * NOTCH_PX;
    if (Math.abs(this.#wheelPx) < NOTCH_PX) return;
    this.scroll(-Math.sign(this.#wheelPx), plane);
    this.#wheelPx = 0;
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = undefined;
    if (!this.shown) return;
    const withCrosshair = byId("crosshair").checked && !this.shown.grid.sizes.includes(1);
    for (const plane of this.#planes) {
      const marks = plane === this.#pointer?.plane && { centre: plane.pointOf(this.#pointer.event), ...this.tool?.marks(), ...this.#drag?.marks?.() };
      plane.draw(this.#picture, withCrosshair && this.#crosshairIn(plane), marks);
    }
    this.#tellPlace();
  }

  #voxelOfInterest() {
    const { plane, event } = this.#pointer ?? {};
    const voxel = plane?.slice.point(...plane.pointOf(event).map(Math.round));
    return voxel && this.shown?.grid.holds(voxel) ? voxel : this.#crosshair;
  }

  #labelsAt(voxel) {
    return this.shown?.mask?.labelsAt(this.shown.grid.index(voxel)) ?? [];
  }

  #tellPlace() {
    const [{ grid, view, whole }, voxel] = [this.shown, this.#voxelOfInterest()];
    const names = this.#labelsAt(voxel).map((label) => label.name + (this.labels.isShown(label) ? "" : " (hidden)"));
    const sides = grid.mm(voxel).map((at, axis) => `${["LR", "PA", "IS"][axis][Number(at >= 0)]} ${Math.abs(at).toFixed(1)}`);
    const value = Number(this.intensity(grid.index(voxel)).toPrecision(5));
    const parts = [...names, !view.picture && `${sides.join(" ")} mm`, `value ${value}`];
    byId("place").textContent = whole ? parts.filter(Boolean).join(" · ") : "Loading the other slices…";
    // With many labels, the name follows the pointer.
    const tag = byId("pointed");
    tag.hidden = !names.length || view.labels.length < 2 || voxel === this.#crosshair || this.isDragging;
    if (tag.hidden) return;
    tag.textContent = names.join(" · ");
    Object.assign(tag.style, { left: `${this.#pointer.event.clientX}px`, top: `${this.#pointer.event.clientY}px` });
  }
}
