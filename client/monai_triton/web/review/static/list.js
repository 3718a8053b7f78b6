// The list of cases: its filter, its order and its rows.

import { byId, element } from "./dom.js";

const GROUPS = ["failed", "flagged", "outlying", "clear"];
const collator = new Intl.Collator(undefined, { numeric: true });
const last = (value) => value ?? Number.MAX_VALUE;

export const verdictText = (entry) => entry.verdict + (entry.stale ? " (stale)" : "");
export const verdictClass = (entry) => (entry.stale ? "stale" : entry.verdict);
const isOpen = (entry) => !entry.verdict || entry.stale;

const ORDERS = {
  attention: (entry) => GROUPS.indexOf(entry.group),
  name: () => 0,
  smallest: (entry) => last(entry.volume),
  largest: (entry) => -(entry.volume ?? -1),
  dice: (entry) => last(entry.dice),
  verdict: (entry) => ["stale", "", "rejected", "accepted"].indexOf(verdictClass(entry)),
};

function passes(entry, show, words) {
  const kinds = ["all", entry.group, verdictClass(entry), isOpen(entry) && "open", entry.edited && "edited"];
  if (!kinds.includes(show)) return false;
  const columns = entry.columns.map((pair) => pair.join("="));
  const text = [entry.name, entry.note, ...entry.problems, ...columns].join("\n").toLowerCase();
  return words.every((word) => text.includes(word));
}

export function measures(entry) {
  const volume = entry.volume === null ? [] : [`${entry.volume.toFixed(1)} ml`];
  return entry.dice === null ? volume : [...volume, `Dice ${entry.dice.toFixed(2)}`];
}

export class CaseList {
  entries = new Map();
  #shown = []; // ids. A verdict leaves the order as it is, so that no row moves under the keys.
  #rows = new Map();
  #selected;

  constructor(onPick) {
    byId("cases").onclick = (event) => {
      const row = event.target.closest("li");
      if (row) onPick(row.dataset.case);
    };
    for (const id of ["search", "show", "order"]) {
      byId(id).oninput = () => {
        this.arrange();
        if (this.#shown.length && !this.#rows.has(this.#selected)) onPick(this.#shown[0]);
      };
    }
  }

  set(cases) {
    const regrouped = cases.some((entry) => this.entries.get(entry.id)?.group !== entry.group);
    if (regrouped || cases.length !== this.entries.size) {
      this.entries = new Map(cases.map((entry) => [entry.id, entry]));
      return this.arrange(this.#selected);
    }
    const differs = (entry) => JSON.stringify(entry) !== JSON.stringify(this.entries.get(entry.id));
    this.update(...cases.filter(differs));
  }

  update(...entries) {
    for (const entry of entries) {
      this.entries.set(entry.id, entry);
      if (this.#rows.has(entry.id)) this.#fill(this.#rows.get(entry.id), entry);
    }
    const all = [...this.entries.values()];
    const filtered = this.#shown.length < all.length ? `; ${this.#shown.length} shown` : "";
    byId("progress").textContent = `${all.filter((e) => !isOpen(e)).length} of ${all.length} reviewed${filtered}`;
  }

  // The case `kept` stays listed whatever the filter says.
  arrange(kept) {
    const rank = ORDERS[byId("order").value];
    const [show, words] = [byId("show").value, byId("search").value.toLowerCase().split(/\s+/)];
    const shown = [...this.entries.values()]
      .filter((entry) => entry.id === kept || passes(entry, show, words))
      .sort((a, b) => rank(a) - rank(b) || collator.compare(a.name, b.name));
    this.#shown = shown.map((entry) => entry.id);
    this.#rows = new Map(shown.map((entry) => [entry.id, this.#fill(element("li", { role: "option" }), entry)]));
    const rows = document.createDocumentFragment();
    this.#rows.forEach((row) => rows.append(row));
    byId("cases").replaceChildren(rows);
    this.select(this.#selected);
    this.update();
  }

  select(id) {
    this.#rows.get(this.#selected)?.removeAttribute("aria-selected");
    this.#selected = id;
    this.#rows.get(id)?.setAttribute("aria-selected", "true");
    this.#rows.get(id)?.scrollIntoView({ block: "nearest" });
  }

  // The id that lies so many rows from the selected one, if any does.
  neighbour(step) {
    return this.#shown[this.#shown.indexOf(this.#selected) + step];
  }

  get firstOpen() {
    return this.#shown.find((id) => isOpen(this.entries.get(id))) ?? this.#shown[0];
  }

  #fill(row, entry) {
    const marks = [entry.edited ? "edited" : entry.group !== "clear" && entry.group, entry.note];
    row.className = entry.group;
    row.dataset.case = entry.id;
    row.replaceChildren(
      element("span", {}, entry.name),
      element("span", { className: verdictClass(entry) }, verdictText(entry)),
      element("span", { className: "quiet" }, marks.filter(Boolean).join(" · ")),
      element("span", { className: "quiet" }, measures(entry).join(" · ")),
    );
    return row;
  }
}
