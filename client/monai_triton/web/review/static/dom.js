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
