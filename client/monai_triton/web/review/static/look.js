// The controls for how a case looks, and the window and the layers that follow from them.

import { byId, element, swatch } from "./dom.js";

// The values that are black and white, in HU. Auto takes the scan's own.
export const WINDOWS = [["Auto"], ["Soft tissue", -160, 240], ["Lung", -1350, 150], ["Bone", -500, 1300], ["Brain", 0, 80]];
const [BOTH, MASK_ONLY, REFERENCE_ONLY] = [1, 2, 3];
const DIFFERENCES = { [BOTH]: [70, 220, 120], [MASK_ONLY]: [255, 60, 200], [REFERENCE_ONLY]: [40, 150, 255] };
const DRAG_PX = 200; // doubles the window's width, or moves its level by one width
const rounded = (value) => Number(value.toPrecision(4));

export class Look {
  #window; // {level, width}
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    byId("window").append(...WINDOWS.map(([name], n) => element("option", {}, `${name} (${n + 1})`)), element("option", { hidden: true }, "Custom"));
    for (const id of ["window", "channel", "mask", "reference", "differences", "style", "opacity"]) byId(id).oninput = onChange;
    byId("level").onchange = byId("width").onchange = () => this.#setWindow(byId("level").valueAsNumber, byId("width").valueAsNumber);
  }

  offer({ windows, reference, picture }) {
    byId("mask").checked = true; // no case opens without the mask that is to be judged
    byId("reference-tools").hidden = !reference;
    byId("channel").hidden = windows.length < 2;
    // An option's value lists the channels that give the screen's red, green and blue.
    const options = windows.map((_, n) => element("option", { value: [n, n, n] }, `Channel ${n + 1}`));
    if (picture && [3, 4].includes(windows.length)) options.unshift(element("option", { value: [0, 1, 2] }, "Colour"));
    if (byId("channel").textContent !== options.map(({ text }) => text).join("")) byId("channel").replaceChildren(...options);
  }

  choosePreset(index) {
    byId("window").selectedIndex = index;
    this.#onChange();
  }

  drag(right, down) {
    const { level, width } = this.#window;
    this.#setWindow(level + (width * down) / DRAG_PX, width * 2 ** (right / DRAG_PX));
  }

  #setWindow(level, width) {
    if (Number.isFinite(level) && width > 0) this.#window = { level, width };
    this.choosePreset(WINDOWS.length);
  }

  // The voxels to show as red, green and blue, with the values that are black and white.
  scan({ view, grid, volumes }) {
    const [channels, preset] = [byId("channel").value.split(",").map(Number), WINDOWS[byId("window").selectedIndex]];
    if (preset) {
      const ends = preset.length > 1 ? preset.slice(1) : channels.flatMap((channel) => view.windows[channel]);
      const [low, high] = [Math.min(...ends), Math.max(...ends)];
      this.#window = { level: (low + high) / 2, width: high - low };
    }
    const { level, width } = this.#window;
    [byId("level").value, byId("width").value] = [level, width].map(rounded);
    const colours = channels.map((channel) => volumes.scan.subarray(channel * grid.length, (channel + 1) * grid.length));
    return { colours, low: level - width / 2, high: level + width / 2 };
  }

  // The layers over the scan, as `paint` takes them. This also shows their legend.
  layers({ view, volumes, mask }, isShown) {
    const withMask = mask && byId("mask").checked;
    const withReference = volumes.reference && byId("reference").checked;
    const compared = Boolean(withMask && withReference && byId("differences").checked);
    this.#showLegend(withReference, compared, view.rater || "reference");
    if (!mask) return [];
    const [style, opacity] = [byId("style").value, byId("opacity").valueAsNumber];
    const drawn = { fill: style === "outline" ? 0 : opacity, outline: style !== "fill" };
    const visible = (number) => (number && isShown(mask.labels[number - 1]) ? number : 0);
    const colours = [undefined, ...mask.labels.map((label) => label.colour)];
    const ofMask = mask.numbers.map((all, channel) => {
      const [numbers, voxels] = [all.map(visible), mask.channel(channel)];
      return { ...drawn, colours, numberAt: (index) => numbers[voxels[index]] };
    });
    if (!withReference) return withMask ? ofMask : [];
    // The reference's labels may overlap, so each of its voxels has a code that stands for some labels.
    const [codes, meanings] = [volumes.reference, view.codes.map((numbers) => numbers.map((n) => visible(n + 1)).filter(Boolean))];
    if (compared) return [{ ...drawn, colours: DIFFERENCES, numberAt: (index) => difference(ofMask, meanings[codes[index]], index) }];
    const firstAlike = meanings.map((own) => meanings.findIndex((other) => other.join() === own.join()));
    return [...(withMask ? ofMask : []), { fill: 0, outline: true, numberAt: (index) => firstAlike[codes[index]] }];
  }

  #showLegend(withReference, compared, whose) {
    const texts = { [BOTH]: "both", [MASK_ONLY]: "mask only", [REFERENCE_ONLY]: `${whose} only` };
    const keys = compared ? Object.entries(texts).map(([number, text]) => [swatch(DIFFERENCES[number]), text]) : [[element("span", { className: "swatch dashed" }), whose]];
    byId("legend").replaceChildren(...(withReference ? keys : []).map((key) => element("span", {}, ...key)));
    document.body.classList.toggle("compared", compared);
  }
}

function difference(channels, inReference, index) {
  let shared = 0;
  for (const { numberAt } of channels) {
    const number = numberAt(index);
    if (number && !inReference.includes(number)) return MASK_ONLY;
    if (number) shared += 1;
  }
  return inReference.length > shared ? REFERENCE_ONLY : shared ? BOTH : 0;
}
