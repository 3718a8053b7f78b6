// The tools that change a mask. They change only the labels that are shown, and a stroke only what is in sight.

import { byId, hint } from "./dom.js";
import { between, enclosed, part, swept } from "./shapes.js";

const BRUSH_STEP = 1.25;
const HINTS = {
  brush: "Drag to draw. With Shift, it erases.",
  eraser: "Drag to erase the labels that are shown.",
  outline: "Drag around an area to fill it. With Shift, it is erased.",
  remove: "Click a separate part to remove it, in all slices.",
  keep: "Click the part to keep. That label's other parts are removed.",
  relabel: "Choose a label in the list, and click the part that is to get it.",
};

export class Tools {
  #viewer;
  #strokes;
  #name = "move";
  #drawn; // what the last strokes of one kind covered, to fill between: {mask, label, axis, strokes}

  constructor(viewer, strokes) {
    [this.#viewer, this.#strokes] = [viewer, strokes];
    for (const button of document.querySelectorAll("[data-tool]")) button.onclick = () => this.choose(button.dataset.tool);
    byId("between").onclick = () => this.#act(() => this.#fillBetween());
    byId("undo-stroke").onclick = () => this.undo();
    byId("redo-stroke").onclick = () => this.redo();
    byId("restore").onclick = () => this.#restore();
    byId("size").oninput = () => viewer.drawSoon();
    for (const id of ["lowest", "highest"]) byId(id).oninput = () => (byId("held").checked = true);
    this.choose("move");
  }

  choose(name) {
    this.#name = name;
    for (const button of document.querySelectorAll("[data-tool]")) button.ariaPressed = button.dataset.tool === name;
    const marks = () => (["brush", "eraser"].includes(name) ? { diameterMm: this.#diameterMm } : {});
    this.#viewer.tool = name === "move" ? undefined : { begin: (...press) => this.#begin(...press), marks };
    byId("planes").dataset.using = name;
    this.#viewer.drawSoon();
    hint(HINTS[name] ?? "");
  }

  resizeBrush(steps) {
    byId("size").value = Number(Math.min(Math.max(this.#diameterMm * BRUSH_STEP ** steps, 0.1), 500).toPrecision(2));
    this.#viewer.drawSoon();
  }

  undo() {
    this.#act(() => this.#walk("undo", this.#mask.done));
  }

  redo() {
    this.#act(() => this.#walk("redo", this.#mask.undone));
  }

  get #mask() {
    return this.#viewer.shown.mask;
  }

  get #diameterMm() {
    return Math.max(byId("size").valueAsNumber || 0, 0);
  }

  // Returns why nothing can be changed now, if that is so.
  get #refusal() {
    if (this.#strokes.refusal) return this.#strokes.refusal;
    if (!byId("mask").checked) return "The mask is hidden. Press M to show it.";
  }

  // Runs an action as one step to undo. It returns what to tell the user.
  #act(action) {
    if (this.#viewer.isDragging) return;
    if (this.#refusal) return hint(this.#refusal);
    const said = action();
    this.#endStep();
    hint(said ?? "");
  }

  #endStep() {
    const changed = this.#mask.endStep();
    this.#strokes.changed();
    this.#viewer.repaint();
    return changed;
  }

  #walk(way, steps) {
    if (!steps.length) return `There is no stroke to ${way}.`;
    this.#mask[way]();
  }

  #begin({ slice, inSight }, start, event) {
    if (["remove", "keep", "relabel"].includes(this.#name)) return void this.#act(() => this.#changePart(slice.point(...start.map(Math.round))));
    const erases = this.#name === "eraser" || event.shiftKey;
    const refusal = this.#refusal ?? this.#refusalToPaint(erases);
    if (refusal) return void hint(refusal);
    const [paint, covered, points] = [this.#painter(erases), new Set(), [start]];
    const cover = (cells) => {
      for (const cell of cells) {
        if (!inSight(cell)) continue;
        covered.add(cell);
        paint(slice.index(cell));
      }
    };
    const isOutline = this.#name === "outline";
    const move = (point) => {
      if (!isOutline) cover(swept(slice, points.at(-1), point, this.#diameterMm));
      points.push(point);
    };
    const end = () => {
      if (isOutline) cover(enclosed(slice, points));
      const changed = this.#endStep();
      this.#remember(slice, erases, covered);
      hint(changed || !paint.spared ? "" : `Nothing changed, since ${paint.spared}.`);
    };
    move(start);
    return { move, end, paints: !isOutline, marks: () => (isOutline ? { outline: points } : {}) };
  }

  get #refusalOfLabel() {
    const { labels } = this.#viewer;
    if (!labels.isShown(labels.chosen)) return `${labels.chosen.name} is hidden. Show it, or choose another label.`;
  }

  #refusalToPaint(erases) {
    const [lowest, highest] = this.#range;
    if (!erases && this.#refusalOfLabel) return this.#refusalOfLabel;
    if (lowest > highest) return "The range of intensity ends before it begins.";
  }

  // An end that is left empty sets no limit.
  get #range() {
    const limit = (id, none) => (byId("held").checked && byId(id).value !== "" ? byId(id).valueAsNumber : none);
    return [limit("lowest", -Infinity), limit("highest", Infinity)];
  }

  // Gives a function that draws or erases one voxel. Its `spared` says why it left one as it was.
  #painter(erases) {
    const [mask, { labels }, [lowest, highest]] = [this.#mask, this.#viewer, this.#range];
    const [channels, value] = erases ? [[...mask.numbers.keys()], 0] : [[labels.chosen.channel], labels.chosen.value];
    const isHeld = byId("held").checked;
    const isInRange = (value) => value >= lowest && value <= highest;
    const paint = (index) => {
      if (isHeld && !isInRange(this.#viewer.intensity(index))) return void (paint.spared = "those voxels lie outside the range of intensity");
      for (const channel of channels) {
        const at = index + channel * mask.length;
        const label = mask.labels[mask.numbers[channel][mask.voxels[at]] - 1];
        if (!label || labels.isShown(label)) mask.set(at, value);
        else paint.spared = `${label.name} lies there, and is hidden`;
      }
    };
    return paint;
  }

  #remember(slice, erases, cells) {
    const [mask, label] = [this.#mask, erases ? undefined : this.#viewer.labels.chosen];
    const old = this.#drawn;
    if (old?.mask !== mask || old.axis !== slice.axis || old.label !== label) this.#drawn = { mask, label, axis: slice.axis, strokes: [] };
    // A stroke counts while the step that it made or followed is not undone.
    if (cells.size) this.#drawn.strokes.push({ at: slice.at, cells, step: mask.done.at(-1) });
  }

  // By position, what was drawn on the last two slices, and on earlier ones as long as it lies in line with that.
  // A stroke elsewhere mended something else, and must not be joined.
  #drawnSlices() {
    const [slices, all] = [new Map(), new Set()];
    for (const { at, cells, step } of this.#drawn?.mask === this.#mask ? this.#drawn.strokes.toReversed() : []) {
      if (step && !this.#mask.done.includes(step)) continue;
      if (!slices.has(at) && slices.size > 1 && ![...cells].some((cell) => all.has(cell))) break;
      slices.set(at, new Set([...(slices.get(at) ?? []), ...cells]));
      for (const cell of cells) all.add(cell);
    }
    return slices;
  }

  // The chosen label's slices on either side of each gap that it has.
  #slicesAtGaps(axis) {
    const [{ grid }, { channel, value }] = [this.#viewer.shown, this.#viewer.labels.chosen];
    const [voxels, stride, size, filled] = [this.#mask.channel(channel), Math.abs(grid.strides[axis]), grid.sizes[axis], new Set()];
    for (let index = voxels.indexOf(value); index >= 0; index = voxels.indexOf(value, index + 1)) filled.add(Math.floor(index / stride) % size);
    const positions = [...filled].map((at) => (grid.strides[axis] < 0 ? size - 1 - at : at)).sort((a, b) => a - b);
    const cellsAt = (at) => {
      const [slice, cells] = [grid.slice(axis, at), new Set()];
      for (let cell = 0; cell < slice.width * slice.height; cell++) if (voxels[slice.index(cell)] === value) cells.add(cell);
      return cells;
    };
    return gaps(positions, cellsAt);
  }

  // Joins what was drawn or erased on several slices. Without that, it fills the slices that the label skips.
  #fillBetween() {
    const [{ grid }, { labels, pressed }, drawn] = [this.#viewer.shown, this.#viewer, this.#drawnSlices()];
    const joins = drawn.size > 1 && [undefined, labels.chosen].includes(this.#drawn.label);
    const [axis, erases] = joins ? [this.#drawn.axis, !this.#drawn.label] : [pressed.axis, false];
    const refusal = this.#refusalToPaint(erases);
    if (refusal) return refusal;
    const pairs = joins ? gaps([...drawn.keys()].sort((a, b) => a - b), (at) => drawn.get(at)) : this.#slicesAtGaps(axis);
    if (!pairs.length) return "There is nothing to fill. Draw on two slices of one plane that are not neighbours.";
    const paint = this.#painter(erases);
    for (const [from, to] of pairs) {
      const cellsAt = between(grid.slice(axis, from.at), from.cells, to.cells);
      for (let at = from.at + 1; at < to.at; at++) {
        const slice = grid.slice(axis, at);
        for (const cell of cellsAt((at - from.at) / (to.at - from.at))) paint(slice.index(cell));
      }
    }
    this.#drawn = undefined;
    return `${erases ? "Erased" : "Filled"} between slices ${pairs[0][0].at + 1} and ${pairs.at(-1)[1].at + 1}.`;
  }

  #changePart(voxel) {
    const [mask, { labels, shown: { grid } }, name] = [this.#mask, this.#viewer, this.#name];
    const here = grid.holds(voxel) ? mask.labelsAt(grid.index(voxel)).filter((label) => labels.isShown(label)) : [];
    // Where labels overlap, the chosen one is meant, and it cannot be relabelled as itself.
    const label = here.find((own) => (own === labels.chosen) !== (name === "relabel")) ?? here.at(-1);
    if (!label) return "No label is shown there.";
    if (name === "relabel" && label === labels.chosen) return `That part is ${label.name} already. Choose its new label in the list first.`;
    if (name === "relabel" && this.#refusalOfLabel) return this.#refusalOfLabel;
    const voxels = mask.channel(label.channel);
    const [marked, to, changed] = [part(grid, voxels, grid.index(voxel)), labels.chosen, []];
    for (let index = voxels.indexOf(label.value); index >= 0; index = voxels.indexOf(label.value, index + 1)) {
      if (Boolean(marked[index]) !== (name === "keep")) changed.push(index);
    }
    for (const index of changed) {
      if (name !== "relabel" || to.channel !== label.channel) mask.set(index + label.channel * grid.length, 0);
      if (name === "relabel") mask.set(index + to.channel * grid.length, to.value);
    }
    if (!changed.length) return `${label.name} has no other part.`;
    const what = `${labels.sizeOf(changed.length)} of ${label.name}`;
    return name === "relabel" ? `${what} is now ${to.name}.` : `Removed ${what}.`;
  }

  async #restore() {
    if (this.#refusal) return hint(this.#refusal);
    const shown = this.#viewer.shown;
    hint("Reading the model's mask…");
    try {
      const voxels = await this.#strokes.modelsMask();
      if (shown !== this.#viewer.shown) return;
      this.#act(() => {
        this.#mask.become(voxels);
        return "This is the model's own mask.";
      });
    } catch (error) {
      hint(`The model's mask cannot be shown: ${error.message}`);
    }
  }
}

// The pairs of neighbours among these positions that have slices between them, each with its cells.
function gaps(positions, cellsAt) {
  const pairs = positions.slice(1).map((at, n) => [positions[n], at]);
  return pairs.filter(([from, to]) => to - from > 1).map((pair) => pair.map((at) => ({ at, cells: cellsAt(at) })));
}
