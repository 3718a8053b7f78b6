// The list of cases. No row moves or leaves until the user asks for another filter or order.

import { byId, element } from "./dom.js";
import { isDisputed, isOpen, kindsOf, matching } from "./filter.js";

const CONTROLS = ["search", "show", "order"];
const collator = new Intl.Collator(undefined, { numeric: true });
const line = (...parts) => element("div", {}, ...parts);
const last = (value) => value ?? Number.MAX_VALUE;

export const readerText = (name) => name || "(unnamed)"; // as in the table
export const verdictText = (entry) => entry.verdict + (entry.stale ? " (stale)" : "");
export const verdictClass = (entry) => (entry.stale ? "stale" : entry.verdict);
export const measures = (entry) => [entry.size, entry.score].filter(Boolean);

const ORDERS = {
  attention: (entry, ranks) => ranks.get(entry.id),
  name: () => 0,
  smallest: (entry) => last(entry.volume),
  largest: (entry) => -(entry.volume ?? -1),
  dice: (entry) => last(entry.dice),
  verdict: (entry) => ["stale", "", "rejected", "accepted"].indexOf(verdictClass(entry)),
};

export class CaseList {
  entries = new Map();
  #ranks = new Map();
  #rows = new Map(); // by id, as they are shown
  selected; // the id of the open case, which only `select` changes

  // The address holds the filter, the order and the open case, so that a reload keeps them.
  constructor(onPick) {
    byId("cases").onclick = (event) => {
      const row = event.target.closest("li");
      if (row) onPick(row.dataset.case);
    };
    const rearrange = () => {
      this.#arrange();
      if (!this.#rows.has(this.selected)) onPick(this.firstOpen);
    };
    const address = new URLSearchParams(location.hash.slice(1));
    for (const control of CONTROLS.map(byId)) {
      if (address.has(control.id)) control.value = address.get(control.id);
      if (control.selectedIndex < 0) control.selectedIndex = 0;
      control.oninput = rearrange;
    }
    byId("rearrange").onclick = rearrange;
    this.selected = address.get("case") ?? undefined;
    window.onhashchange = () => location.reload();
  }

  set(cases, worstFirst) {
    const [before, first] = [this.entries, !this.entries.size];
    this.entries = new Map(cases.map((entry) => [entry.id, entry]));
    this.#ranks = new Map(worstFirst.map((id, rank) => [id, rank]));
    if (first) return this.#arrange(this.selected);
    for (const [id, row] of this.#rows) {
      if (!this.entries.has(id)) this.#rows.delete(id) && row.remove();
      else if (JSON.stringify(before.get(id)) !== JSON.stringify(this.entries.get(id))) this.#fill(id);
    }
    this.#append(this.#wanted());
  }

  // Shows a case's new verdict or note.
  update(saved) {
    if (!this.entries.has(saved.id)) return;
    this.entries.set(saved.id, { ...this.entries.get(saved.id), ...saved });
    if (this.#rows.has(saved.id)) this.#fill(saved.id);
    this.#count();
  }

  select(id) {
    this.#rows.get(this.selected)?.removeAttribute("aria-selected");
    this.selected = id;
    this.#rows.get(id)?.setAttribute("aria-selected", "true");
    this.#rows.get(id)?.scrollIntoView({ block: "nearest" });
    const kept = CONTROLS.map(byId).filter((control) => control.value && control.selectedIndex !== 0);
    const address = new URLSearchParams([["case", id ?? ""], ...kept.map(({ id, value }) => [id, value])]);
    history.replaceState(null, "", `#${address}`);
  }

  // The id of the case that is `step` rows below the selected case, if there is such a row.
  neighbour(step) {
    const shown = [...this.#rows.keys()];
    return shown[shown.indexOf(this.selected) + step];
  }

  // The shown cases that need a verdict, above and below the selected case.
  get open() {
    const shown = [...this.#rows.keys()];
    const [at, needs] = [shown.indexOf(this.selected), (id) => isOpen(this.entries.get(id))];
    return { above: shown.slice(0, Math.max(at, 0)).filter(needs), below: shown.slice(at + 1).filter(needs) };
  }

  get firstOpen() {
    const shown = [...this.#rows.keys()];
    return shown.find((id) => isOpen(this.entries.get(id))) ?? shown[0];
  }

  // The entries of one case's models, in a folder that has several.
  modelsOf(entry) {
    const own = entry.model ? [...this.entries.values()].filter((other) => other.case === entry.case) : [];
    return own.sort((a, b) => collator.compare(a.model, b.model));
  }

  get left() {
    return [...this.entries.values()].filter(isOpen).length;
  }

  // The ids that fit the filter, in the chosen order. The case `kept` is listed whatever the filter says.
  #wanted(kept) {
    const [all, show] = [[...this.entries.values()], byId("show").value];
    const found = new Set(matching(all, byId("search").value));
    const rank = (entry) => ORDERS[byId("order").value](entry, this.#ranks);
    return all
      .filter((entry) => entry.id === kept || (found.has(entry) && (show === "all" || kindsOf(entry).includes(show))))
      .sort((a, b) => rank(a) - rank(b) || collator.compare(a.name, b.name))
      .map((entry) => entry.id);
  }

  #arrange(kept) {
    this.#rows.clear();
    byId("cases").replaceChildren();
    this.#append(this.#wanted(kept));
    this.select(this.selected);
  }

  #append(wanted) {
    const rows = document.createDocumentFragment();
    for (const id of wanted.filter((id) => !this.#rows.has(id))) {
      this.#rows.set(id, element("li", { role: "option" }));
      rows.append(this.#fill(id));
    }
    byId("cases").append(rows);
    byId("rearrange").hidden = JSON.stringify(wanted) === JSON.stringify([...this.#rows.keys()]);
    this.#count();
  }

  #count() {
    const [all, left, shown] = [this.entries.size, this.left, this.#rows.size];
    const filtered = shown < all ? `; ${shown} shown` : "";
    byId("progress").textContent = `${all - left} of ${all} reviewed${filtered}`;
    Object.assign(byId("bar"), { max: all, value: all - left });
    byId("nothing").hidden = shown > 0;
  }

  #fill(id) {
    const [row, entry] = [this.#rows.get(id), this.entries.get(id)];
    const kinds = entry.kinds.filter((kind) => !["rejected", "disputed", "usual", "clear", entry.edited && "flagged"].includes(kind));
    const others = entry.others.filter((other) => other.verdict).map((other) => `${readerText(other.reader)} ${verdictText(other)}`);
    const readers = isDisputed(entry) ? ["disputed"] : entry.settled ? [`settled as ${verdictText(entry.settled)}`] : others;
    const marks = [entry.drafts.length && "unsaved strokes", entry.missing && "scan missing", entry.edited && "edited", ...readers, ...kinds, entry.note];
    const text = marks.filter(Boolean).join(" · ");
    Object.assign(row, { className: entry.kinds[0].replace(" ", "-"), title: [entry.name, ...entry.problems].join("\n") });
    row.dataset.case = id;
    const model = entry.model ? [element("span", { className: "model" }, `· ${entry.model}`)] : []; // a long name must not hide it
    row.replaceChildren(
      line(element("span", {}, entry.case), ...model, element("span", { className: verdictClass(entry) }, verdictText(entry))),
      line(element("span", { className: entry.missing ? "quiet missing" : "quiet" }, text), element("span", { className: "quiet" }, measures(entry).join(" · "))),
    );
    return row;
  }
}
