// The readers: who this one is, what the others have said, and how well they agree.

import { byId, element, showUnlessSame } from "./dom.js";
import { isDisputed } from "./filter.js";
import { readerText, verdictClass, verdictText } from "./list.js";
import * as server from "./server.js";

const REMEMBERED = "reader"; // by the tab alone, since the next person may use the same browser

// Resolves once the reader is known.
export async function introduce() {
  const remembered = sessionStorage.getItem(REMEMBERED);
  const about = await server.get("reader", { reader: remembered ?? "" });
  byId("blind").hidden = !about.blind;
  byId("no-name").hidden = about.blind; // that would show the verdicts of whoever else gave no name
  if (about.blind) {
    for (const option of document.querySelectorAll("option:is([value=disputed], [value=poor], [value=dice])")) option.hidden = true;
    byId("search").placeholder = "Filter: a word, volume<100";
  }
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
    dialog.onclose = () => named || optional || dialog.showModal(); // Esc gives no name
    dialog.closedBy = optional ? "any" : "none";
    byId("name-error").textContent = "";
    dialog.showModal();
    byId("typed-name").select();
  });
}

// Shows what the other readers have said of the open case, and where they differ, the buttons that settle it.
export function describeOthers(entry) {
  const others = (entry?.others ?? []).map((other) => {
    const note = other.note && element("span", { className: "quiet" }, ` ${other.note}`);
    return element("span", {}, `${readerText(other.reader)}: `, element("span", { className: verdictClass(other) }, verdictText(other)), note);
  });
  const settle = (value, text) => element("button", { value }, text);
  const [settled, disputed] = [entry?.settled, entry && isDisputed(entry)];
  const outcome = settled && element("span", { className: verdictClass(settled) }, `Settled as ${verdictText(settled)} by ${readerText(settled.reader)}`);
  const choices = disputed ? [settle("accepted", "Settle as accepted"), settle("rejected", "Settle as rejected")] : settled ? [outcome, settle("", "Unsettle")] : [];
  showUnlessSame(byId("others"), [...others, ...choices]);
}

// Of a case on which two readers differed.
function whatBecameOf(entry) {
  if (isDisputed(entry)) return "to settle";
  if (entry.outcome.includes("stale")) return "its mask has changed since, and needs a verdict";
  return entry.settled ? `settled as ${entry.outcome}` : `its mask has changed since, and is ${entry.outcome}`;
}

export function describeAgreement({ reader, agreement }, entries) {
  byId("reader").textContent = `Reader: ${readerText(reader)}`;
  const kappa = (pair) => (pair.kappa === null ? "undefined" : pair.kappa.toFixed(3));
  const open = [...entries.values()].filter(isDisputed).length;
  const summary = [agreement.length > 1 ? "Agreement" : agreement.map((pair) => `Kappa ${kappa(pair)}`)[0], open && `${open} to settle`];
  Object.assign(byId("show-agreement"), { textContent: summary.filter(Boolean).join(" · "), hidden: !agreement.length });
  const sections = agreement.map((pair) => {
    const rows = Object.entries(pair.differing).map(([id, verdicts]) => {
      const entry = entries.get(id);
      const said = pair.readers.map((name, n) => `${readerText(name)} ${verdicts[n]}`).join(", ");
      return element("li", {}, element("button", { value: id }, entry.name), ` ${said} `, element("span", { className: "quiet" }, whatBecameOf(entry)));
    });
    const why = pair.kappa === null ? ", since both always gave the same one verdict" : "";
    const apart = pair.left_out ? ` It leaves out ${pair.left_out} more, in which the mask changed between their verdicts.` : "";
    const text = `Cohen's kappa is ${kappa(pair)}${why}. They agree on ${pair.agreed} of the ${pair.cases} cases in which both judged the same mask.${apart}`;
    return element("section", {}, element("h3", {}, pair.readers.map(readerText).join(" and ")), element("p", {}, text), element("ul", {}, ...rows));
  });
  showUnlessSame(byId("pairs"), sections);
}
