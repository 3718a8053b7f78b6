// Names and notes are the user's text, so nothing on this page is ever built from markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function swatch(colour) {
  const made = element("span", { className: "swatch" });
  made.style.background = `rgb(${colour.join(" ")})`;
  return made;
}

// Shows an error until the same `source` gives another text, or an empty one.
const alerts = new Map();
export function warn(source, text) {
  alerts.set(source, text);
  const all = [...alerts.values()].filter(Boolean).join("\n");
  Object.assign(byId("alert"), { textContent: all, hidden: !all });
}

// Tells the user why nothing happened, or what to do next.
export function hint(text) {
  byId("hint").textContent = text;
}

// Replaces a box's content only if it differs, so that no click on one of its buttons is lost.
export function showUnlessSame(box, children) {
  box.hidden = !children.length;
  if (box.innerHTML !== children.map((child) => child.outerHTML).join("")) box.replaceChildren(...children);
}
