// The readers: who this one is, what the others have said, and how well they agree.

import { byId, element, showUnlessSame } from "./dom.js";
import { verdictClass, verdictText } from "./list.js";
import * as server from "./server.js";

const REMEMBERED = "reader"; // by the tab alone, since the next person may use the same browser
let unnamed;
const shown = (name) => name || unnamed;

// Resolves once the reader is known.
export async function introduce() {
  const remembered = sessionStorage.getItem(REMEMBERED);
  const about = await server.get("reader", { reader: remembered ?? "" });
  unnamed = about.unnamed;
  byId("blind").hidden = !about.blind;
  byId("no-name").hidden = about.blind; // that would show the verdicts of whoever else gave no name
  byId("reader").disabled = about.fixed;
  byId("reader").onclick = () => askName({ optional: true }).then(() => location.reload());
  const isKnown = about.fixed || about.reader || (remembered === "" && !about.blind);
  server.callAs(isKnown ? about.reader : await askName({ optional: false }));
}

function askName({ optional }) {
  const dialog = byId("naming");
  return new Promise((resolve) => {
    let named = false;
    const take = async (typed) => {
      try {
        const { reader } = await server.get("reader", { reader: typed });
        sessionStorage.setItem(REMEMBERED, reader);
        named = true;
        dialog.close();
        resolve(reader);
      } catch (error) {
        byId("name-error").textContent = error.message;
      }
    };
    dialog.onsubmit = (event) => {
      event.preventDefault();
      take(byId("typed-name").value);
    };
    byId("no-name").onclick = () => take("");
    dialog.onclose = () => named || optional || dialog.showModal();
    dialog.showModal();
  });
}

// Shows what the other readers have said of the open case, and where they differ, the buttons that settle it.
export function describeOthers(entry) {
  const others = (entry?.others ?? []).map((other) => {
    const note = other.note && element("span", { className: "quiet" }, ` ${other.note}`);
    return element("span", {}, `${shown(other.reader)}: `, element("span", { className: verdictClass(other) }, verdictText(other)), note);
  });
  const settle = (value, text) => element("button", { value }, text);
  const { settled, disputed } = entry ?? {};
  const outcome = settled && element("span", { className: verdictClass(settled) }, `Settled as ${verdictText(settled)} by ${shown(settled.reader)}`);
  const choices = disputed ? [settle("accepted", "Settle as accepted"), settle("rejected", "Settle as rejected")] : settled ? [outcome, settle("", "Unsettle")] : [];
  showUnlessSame(byId("others"), [...others, ...choices]);
}

export function describeAgreement({ reader, agreement }, entries) {
  byId("reader").textContent = `Reader: ${shown(reader)}`;
  const kappa = (pair) => (pair.kappa === null ? "undefined" : pair.kappa.toFixed(3));
  const open = [...entries.values()].filter((entry) => entry.disputed).length;
  const summary = [agreement.length > 1 ? "Agreement" : agreement.map((pair) => `Kappa ${kappa(pair)}`)[0], open && `${open} to settle`];
  Object.assign(byId("show-agreement"), { textContent: summary.filter(Boolean).join(" · "), hidden: !agreement.length });
  const sections = agreement.map((pair) => {
    const rows = Object.entries(pair.differing).map(([id, verdicts]) => {
      const entry = entries.get(id);
      const state = entry.disputed ? "to settle" : entry.settled ? `settled as ${verdictText(entry.settled)}` : "its mask has changed since";
      const said = pair.readers.map((name, n) => `${shown(name)} ${verdicts[n]}`).join(", ");
      return element("li", {}, element("button", { value: id }, entry.name), ` ${said} `, element("span", { className: "quiet" }, state));
    });
    const why = pair.kappa === null ? ", since both always gave the same one verdict" : "";
    const text = `Cohen's kappa is ${kappa(pair)}${why}. They agree on ${pair.agreed} of the ${pair.cases} cases in which both judged the same mask.`;
    return element("section", {}, element("h3", {}, pair.readers.map(shown).join(" and ")), element("p", {}, text), element("ul", {}, ...rows));
  });
  showUnlessSame(byId("pairs"), sections);
}
