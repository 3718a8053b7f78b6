// The open case's unsaved strokes: saving them, discarding them, and finding them again.

import { byId, element, hint, showUnlessSame, warn } from "./dom.js";
import { Draft } from "./drafts.js";
import * as loading from "./loading.js";
import * as server from "./server.js";

const button = (text, onclick) => element("button", { onclick }, text);

export class Strokes {
  #viewer;
  #hooks;
  #open; // {opened, view, mask, draft, others, outdated, token}, once the whole case is shown
  #carry; // the id of a case whose strokes are to go onto its new mask
  #saving;
  unsaved = false;
  offline = false;

  // `onSaved` gets the case and its mask's new state. `reopen` shows the mask that is on disk now.
  constructor(viewer, hooks) {
    [this.#viewer, this.#hooks] = [viewer, hooks];
    byId("save").onclick = () => this.save();
    byId("discard").onclick = () => this.#discard();
    window.addEventListener("beforeunload", (event) => this.#open?.draft.isOnDisk === false && event.preventDefault());
  }

  // Why the mask cannot be changed now, if that is so.
  get refusal() {
    if (!this.#open) return this.#viewer.shown?.whole && !this.#viewer.shown.mask ? "This case has no mask to edit." : "The case is still loading.";
    if (this.#open.view.uneditable) return `This mask cannot be edited: ${this.#open.view.uneditable}.`;
    if (this.#saving) return "The mask is being saved.";
    if (this.offline || this.#open.draft.error) return "No more strokes are taken, since they could not be kept.";
  }

  get isSaving() {
    return Boolean(this.#saving);
  }

  // Resolves to whether the case can be left with no stroke lost.
  async mayLeave() {
    await this.#saving;
    return !this.#open?.draft.error;
  }

  clear() {
    [this.#open, this.unsaved] = [undefined, false];
    this.#describe();
  }

  // Begins on the case that the viewer shows, with any strokes that were left unsaved.
  async begin(opened) {
    const { view, mask } = this.#viewer.shown;
    if (!mask) return;
    const token = view.volumes.mask.token;
    const draft = new Draft({ case: opened.id, origin: view.origin, mask: token }, () => this.#describe());
    const drafts = await draft.stored();
    if (mask !== this.#viewer.shown?.mask) return;
    const carried = this.#carry === opened.id;
    const fits = (one) => one.origin === view.origin && mask.fits(one.runs) && !view.uneditable;
    const first = drafts.find((one) => fits(one) && (one.mask === token || (carried && one.own)));
    if (first) mask.apply(first.runs);
    // Strokes that would change nothing were saved, or are part of those that are shown.
    const [needless, rest] = [(one) => fits(one) && !mask.differsFrom(one.runs), drafts.filter((one) => one !== first)];
    [this.#open, this.#carry] = [{ opened, view, mask, draft, token, others: rest.filter((one) => !needless(one)), fits }, undefined];
    for (const one of rest.filter(needless)) draft.names.push(...one.names);
    if (first) draft.adopt(first);
    this.unsaved = mask.endStep();
    if (!this.unsaved || first.unsent || first.mask !== token) this.changed();
    if (this.unsaved) hint(carried ? "Your strokes now lie on the new mask. Look at them, and save." : "These strokes were drawn earlier, and are not saved yet.");
    this.#viewer.repaint();
    this.#describe();
  }

  // Call this after each step.
  changed() {
    const runs = this.#open.mask.unsaved();
    this.unsaved = runs.length > 0;
    this.#open.draft.keep(runs);
    this.#describe();
  }

  // Call this with each listing's entry of the open case.
  follow(entry) {
    if (!this.#saving) this.#open?.draft.ensure(entry.drafts);
  }

  // Whether this view has the voxels that the strokes are drawn on.
  isOf(view) {
    return view.volumes.mask?.token === this.#open?.token && view.origin === this.#open?.view.origin;
  }

  markOutdated() {
    if (this.#open) this.#open.outdated = true;
    this.#describe();
  }

  modelsMask() {
    return loading.modelsMask(this.#open.opened, this.#open.view);
  }

  save() {
    if (this.#saving || this.#viewer.isDragging) return;
    if (!this.unsaved) return hint("There are no strokes to save.");
    this.#saving = this.#save(this.#open).finally(() => {
      this.#saving = undefined;
      this.#describe();
    });
    this.#describe();
    this.#saving.then(this.#hooks.refresh);
  }

  async #save(open) {
    try {
      const saved = await server.patiently(open.draft.save(), () => hint("Saving, and making the case's other files…"));
      open.mask.markSaved();
      [open.token, open.outdated, open.problem, this.unsaved] = [saved.mask, false, undefined, false];
      this.#hooks.onSaved(open.opened, saved);
      hint("Saved. The earlier mask is kept.");
    } catch (error) {
      open.problem = `Not saved: ${error.message}. Your strokes are kept.`;
      hint("");
    }
  }

  // Discarding is a step like any other, so it can be undone.
  #discard() {
    if (this.#saving || !this.unsaved) return;
    this.#open.mask.discard();
    this.#open.mask.endStep();
    this.#open.problem = undefined;
    this.changed();
    this.#viewer.repaint();
    hint("The strokes are discarded. Ctrl+Z brings them back.");
    this.#hooks.refresh();
  }

  #describe() {
    const { mask, draft, outdated, others = [], problem } = this.#open ?? {};
    byId("save").disabled = byId("discard").disabled = !this.unsaved || this.isSaving;
    byId("undo-stroke").disabled = !mask?.done.length;
    byId("redo-stroke").disabled = !mask?.undone.length;
    byId("unsaved").textContent = this.#saving ? "Saving…" : this.unsaved ? this.#balance(mask) : "";
    document.body.dataset.strokes = this.#saving ? "saving" : !this.unsaved ? "" : draft.isOnDisk ? "kept" : "drawn";
    warn("strokes", problem ?? (draft?.error ? `Your last strokes are only in this tab: ${draft.error.message}` : ""));
    const offers = [outdated && this.unsaved && this.#offerNewMask(), ...others.map((other) => this.#offerDraft(other))].filter(Boolean);
    showUnlessSame(byId("offers"), offers);
  }

  #balance({ counts, savedCounts }) {
    const more = counts.reduce((sum, count, n) => sum + count - savedCounts[n], 0);
    return more ? `Unsaved: ${more < 0 ? "−" : "+"}${this.#viewer.labels.sizeOf(Math.abs(more))}` : "Unsaved changes";
  }

  #offerNewMask() {
    const carry = () => {
      if (this.#saving) return;
      this.#carry = this.#open.opened.id;
      this.changed(); // which makes them this tab's own
      this.#hooks.reopen();
    };
    const text = "This mask was changed elsewhere while you drew, so your strokes cannot be saved on it. ";
    return element("p", {}, text, button("Put my strokes on the new mask", carry));
  }

  #offerDraft(other) {
    const open = this.#open;
    const forget = () => {
      open.others = open.others.filter((one) => one !== other);
      this.#describe();
    };
    const add = () => {
      if (this.refusal) return hint(this.refusal);
      open.mask.apply(other.runs);
      open.mask.endStep();
      open.draft.names.push(...other.names);
      forget();
      this.changed();
      this.#viewer.repaint();
    };
    const discard = () => {
      open.draft.drop(other);
      forget();
    };
    const when = other.time ? ` of ${new Date(other.time).toLocaleString()}` : "";
    const where = other.origin !== open.view.origin ? "on another scan, or on another model's mask" : other.mask === open.token ? "in another tab" : "on an earlier mask";
    const choices = [open.fits(other) && button("Put them on this mask", add), button("Discard them", discard)].filter(Boolean);
    return element("p", { id: other.names.at(-1) }, `Your unsaved strokes${when} were drawn ${where}. `, ...choices);
  }
}
