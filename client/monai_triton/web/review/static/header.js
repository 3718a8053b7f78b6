// What stands above the planes: the open case's name, verdict, measures and problems, and its other models.

import { byId, element, showUnlessSame } from "./dom.js";
import { verdictClass, verdictText } from "./list.js";
import { describeOthers } from "./readers.js";

// `models` has the entries of the case's models, in a folder that has several.
export function describeCase(entry, view, models) {
  const buttons = models.map((own) => {
    const text = [own.model, verdictText(own)].filter(Boolean).join(": ");
    return element("button", { className: verdictClass(own), value: own.id, ariaPressed: own === entry }, text);
  });
  showUnlessSame(byId("models"), buttons);
  describeOthers(entry);
  if (!entry) return;
  const columns = entry.columns.filter(([, cell]) => cell).map((pair) => pair.join(": "));
  const edited = (entry.edited || view?.edited) && ["edited", entry.edited_by.join(", ")].filter(Boolean).join(" by ");
  const size = entry.size && (view?.size ?? entry.size); // that of the mask on the screen
  const facts = [edited, size, entry.score, ...columns].filter(Boolean);
  Object.assign(byId("name"), { textContent: entry.name, title: view?.source ?? "" });
  Object.assign(byId("verdict"), { textContent: verdictText(entry), className: verdictClass(entry), title: entry.time });
  byId("facts").replaceChildren(...facts.flatMap((text, n) => [n ? " · " : "", element("span", {}, text)]));
  const problems = [...entry.problems, ...(view?.problems ?? [])].map((text) => element("li", {}, text));
  byId("problems").replaceChildren(...problems, ...entry.usual.map((text) => element("li", { className: "quiet" }, text)));
}
