// Keeps one case's unsaved strokes in the results folder, where they outlive this page and the command.
// Each draft gets a new name and replaces only drafts that this tab has seen, so no tab can undo another's.

import * as server from "./server.js";

let sending = Promise.resolve(); // of all cases, so that a case that is opened again finds its last draft

export class Draft {
  #basis; // {case, origin, mask}
  #key;
  #runs = [];
  #dirty = false;
  #own = false; // whether this tab has drawn, and not only opened what was drawn elsewhere
  #onChange;
  names = []; // of the drafts on disk that the next one replaces
  error;

  constructor(basis, onChange) {
    [this.#basis, this.#key, this.#onChange] = [basis, `strokes of ${basis.case}`, onChange];
  }

  // Gives this reader's drafts of the case. This tab's own comes first, and then the newest.
  async stored() {
    await sending;
    const all = await server.get("strokes", { case: this.#basis.case });
    const { names = [], unsent } = JSON.parse(sessionStorage.getItem(this.#key) ?? "{}");
    const drafts = all.map((draft) => ({ ...draft, names: [draft.name], own: names.includes(draft.name) }));
    if (unsent) return [{ ...unsent, names, own: true, unsent: true }, ...drafts.filter((draft) => !draft.own)];
    return drafts.sort((first, second) => second.own - first.own);
  }

  adopt({ names, runs, own }) {
    this.names.push(...names);
    [this.#runs, this.#own] = [runs, own];
  }

  keep(runs) {
    if (!runs.length && !this.names.length && !this.#runs.length) return;
    [this.#runs, this.#dirty, this.#own] = [runs, true, true];
    this.#note();
    sending = sending.then(() => this.#send());
  }

  // Writes the draft again if that failed, or if a tab that had opened it has since replaced it.
  ensure(onDisk) {
    const lost = this.#own && this.#runs.length && !this.names.some((name) => onDisk.includes(name));
    if (this.error || (lost && !this.#dirty)) this.keep(this.#runs);
  }

  async save() {
    await sending;
    const saved = await server.post("mask", this.#request(this.#runs, this.names));
    [this.#runs, this.#dirty, this.names, this.error, this.#basis.mask] = [[], false, [], undefined, saved.mask];
    this.#note();
    return saved;
  }

  drop({ names }) {
    sending = sending.then(() => server.post("strokes", this.#request([], names))).catch(() => {});
    this.#note();
  }

  get isOnDisk() {
    return !this.#dirty;
  }

  #request(runs, replaces) {
    return { ...this.#basis, runs, replaces, name: crypto.randomUUID() };
  }

  async #send() {
    if (!this.#dirty) return;
    const request = this.#request(this.#runs, [...this.names]);
    this.names.push(request.name); // first, since the page may be gone before the answer comes
    this.#note();
    try {
      await server.post("strokes", request);
      this.names = this.names.filter((name) => !request.replaces.includes(name) && (name !== request.name || request.runs.length));
      [this.#dirty, this.error] = [this.#runs !== request.runs, undefined];
    } catch (error) {
      this.error = error;
    }
    this.#note();
    this.#onChange();
  }

  // The tab remembers its draft's name through a reload, and its strokes too until they are on disk.
  #note() {
    const unsent = this.#dirty ? { ...this.#basis, runs: this.#runs } : undefined;
    try {
      sessionStorage.setItem(this.#key, JSON.stringify({ names: this.names, unsent }));
    } catch {
      sessionStorage.setItem(this.#key, JSON.stringify({ names: this.names })); // they are too many for it
    }
  }
}
