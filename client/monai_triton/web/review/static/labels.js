// The list of a mask's labels: their volumes, which are shown, and the one to draw with.

import { byId, element, hint, swatch } from "./dom.js";

const MANY = 6; // more labels than this stand beside the planes, and can be searched
const plain = (text) => text.toLowerCase().replace(/[\s_-]+/g, " ").trim();

export class LabelList {
  #rows = new Map(); // by label
  #hidden = new Set(); // names, kept from case to case
  #mask;
  #voxelMl;
  #onChange;
  #onJump;
  #isEditing;
  chosen;

  constructor({ onChange, onJump, isEditing }) {
    [this.#onChange, this.#onJump, this.#isEditing] = [onChange, onJump, isEditing];
    const search = byId("label-search");
    search.oninput = () => this.#filter();
    search.addEventListener("keydown", ({ key }) => key === "Enter" && this.#found?.name.click());
    byId("all-labels").onclick = () => this.#hide([]);
  }

  show(mask, voxelMl) {
    const labels = mask?.labels ?? [];
    [this.#mask, this.#voxelMl] = [mask, voxelMl];
    this.#rows = new Map(labels.map((label) => [label, this.#row(label, labels.length > 1)]));
    byId("labels").replaceChildren(...[...this.#rows.values()].map(({ row }) => row));
    if (!mask) return;
    // No case opens with nothing to judge.
    if (!labels.some((label) => label.voxels && this.isShown(label))) this.#hidden.clear();
    byId("viewer").classList.toggle("many", labels.length > MANY);
    const shown = labels.filter((label) => this.isShown(label));
    this.#filter();
    this.showSizes();
    this.choose(shown.find(({ name }) => name === this.chosen?.name) ?? shown.reduce((a, b) => (b.voxels > a.voxels ? b : a)));
  }

  isShown(label) {
    return !this.#hidden.has(label.name);
  }

  choose(label) {
    this.chosen = label;
    byId("chosen").replaceChildren(swatch(label.colour), label.name);
    byId("chosen").title = label.name;
    this.#rows.get(label).row.scrollIntoView({ block: "nearest" });
    this.#mark();
  }

  // Shows only the chosen label, or all of them if it is alone already.
  toggleAlone() {
    const others = [...this.#rows.keys()].filter((label) => label !== this.chosen);
    const alone = this.isShown(this.chosen) && !others.some((label) => this.isShown(label));
    this.#hide(alone ? [] : others.map(({ name }) => name));
  }

  // A speck is counted in voxels, since it would be 0.0 ml.
  sizeOf(count) {
    const ml = (count * this.#voxelMl).toFixed(1);
    if (this.#voxelMl && (ml > 0 || !count)) return `${ml} ml`;
    return `${count.toLocaleString("en")} ${count === 1 ? "voxel" : "voxels"}`;
  }

  showSizes() {
    [...this.#rows].forEach(([label, { size }], n) => {
      const count = this.#mask.counts[n];
      const text = count === label.voxels ? label.size : this.sizeOf(count);
      if (size.textContent !== text) size.textContent = text;
    });
  }

  #row(label, several) {
    const box = element("input", { type: "checkbox", ariaLabel: `Show ${label.name}` });
    box.oninput = () => this.#hide(box.checked ? [...this.#hidden].filter((name) => name !== label.name) : [...this.#hidden, label.name]);
    const words = label.name.split(/(?<=_)/).flatMap((word) => [word, element("wbr", {})]); // its end may say left or right
    const name = element("button", { className: "name", title: `Choose ${label.name}, and go to it` }, swatch(label.colour), ...words);
    const alone = element("button", { className: "alone", hidden: !several, title: `Show ${label.name} alone, or all labels again` }, "alone");
    name.onclick = () => {
      // With a tool in hand, a label is chosen for the place on the screen, so only a second click leaves that.
      const stays = this.#isEditing() && label !== this.chosen;
      this.choose(label);
      if (!this.isShown(label)) box.click();
      if (stays) hint(`The tools now use ${label.name}. Choose it again to go to it.`);
      else this.#onJump(label);
    };
    alone.onclick = () => {
      this.choose(label);
      this.toggleAlone();
      this.#onJump(label);
    };
    const size = element("span", { className: "quiet" });
    return { row: element("div", {}, box, name, size, alone), box, name, size };
  }

  #hide(names) {
    this.#hidden = new Set(names);
    this.#mark();
    this.#onChange();
  }

  #mark() {
    for (const [label, { row, box }] of this.#rows) {
      box.checked = this.isShown(label);
      row.classList.toggle("chosen", label === this.chosen);
    }
    byId("all-labels").disabled = [...this.#rows.keys()].every((label) => this.isShown(label));
  }

  // The row that was searched for. Whole words come first, so that "T1" does not lead to T12.
  get #found() {
    const [words, rows] = [plain(byId("label-search").value).split(" "), [...this.#rows].filter(([, { row }]) => !row.hidden)];
    const whole = rows.find(([{ name }]) => words.every((word) => plain(name).split(" ").includes(word)));
    return (whole ?? rows[0])?.[1];
  }

  #filter() {
    const words = this.#rows.size > MANY ? plain(byId("label-search").value).split(" ") : [];
    for (const [label, { row }] of this.#rows) row.hidden = !words.every((word) => plain(label.name).includes(word));
  }
}
