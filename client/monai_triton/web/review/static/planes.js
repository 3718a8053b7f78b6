// The three planes, drawn by NiiVue as radiologists view them, and the tools below them.

import { byId, element, swatch } from "./dom.js";

// The values that are black and white, in HU. Auto takes the scan's own.
export const WINDOWS = [["Auto"], ["Soft tissue", -160, 240], ["Lung", -1350, 150], ["Bone", -500, 1300], ["Brain", 0, 80]];
const BOTH = [70, 220, 120];
const MASK_ONLY = [255, 60, 200];
const REFERENCE_ONLY = [40, 150, 255];
const { AXIAL, CORONAL, SAGITTAL } = niivue.SLICE_TYPE;
// Left, top, width and height, as shares of the canvas.
const LAYOUT = [
  { sliceType: AXIAL, position: [0, 0, 0.59, 1] },
  { sliceType: CORONAL, position: [0.6, 0, 0.4, 0.495] },
  { sliceType: SAGITTAL, position: [0.6, 0.505, 0.4, 0.495] },
];

export class Planes {
  #viewer;
  #view;
  #window = 0;
  #hidden = new Set(); // names of labels, kept from case to case

  constructor() {
    const buttons = WINDOWS.map(([name], index) =>
      element("button", { onclick: () => this.setWindow(index) }, `${name} `, element("kbd", {}, index + 1)),
    );
    byId("windows").append(...buttons);
    byId("mask").oninput = byId("reference").oninput = () => this.#paint();
    byId("channel").oninput = () => this.#setChannel();
  }

  // NiiVue starts with the first scan, so that the list need not wait for WebGL.
  async #start() {
    const viewer = new niivue.Niivue({
      isRadiologicalConvention: true,
      sagittalNoseLeft: true,
      showAllOrientationMarkers: true,
      isNearestInterpolation: true,
      isForceMouseClickToVoxelCenters: true,
      crosshairColor: [0.6, 0.6, 0.35, 1],
      crosshairWidth: 0.25,
      crosshairWidthUnit: "percent",
      crosshairGap: 12,
      fontColor: [0.62, 0.83, 1, 1],
      dragAndDropEnabled: false,
      showLegend: false,
      viewModeHotKey: "",
      logLevel: "error",
    });
    await viewer.attachToCanvas(byId("canvas"), false);
    byId("canvas").removeAttribute("tabindex"); // or NiiVue would take the keys as its own
    viewer.onLocationChange = () => this.#tellPlace();
    return viewer;
  }

  // With `again`, this case is already shown, and it stays on its slices.
  async show(view, again) {
    const viewer = (this.#viewer ??= await this.#start());
    if (viewer.gl.isContextLost()) throw new Error("the browser has taken it away; reload the page");
    const place = again && viewer.volumes.length && [...viewer.scene.crosshairPos];
    const volumes = [];
    for (const [name, file] of Object.entries(view.files)) {
      const [cal_min, cal_max] = name === "scan" ? view.windows[0] : [0, view.codes.length];
      volumes.push(await niivue.NVImage.loadFromUrl({ url: file, name: `${name}.nii`, cal_min, cal_max }));
    }
    const most = viewer.gl.getParameter(viewer.gl.MAX_3D_TEXTURE_SIZE);
    const sizes = volumes[0].dimsRAS.slice(1, 4);
    if (Math.max(...sizes) > most) throw new Error(`this browser draws at most ${most} voxels a side`);
    [this.#view, viewer.volumes, viewer.back, viewer.overlays] = [view, volumes, volumes[0], volumes.slice(1)];
    const onlyPlane = [SAGITTAL, CORONAL, AXIAL][sizes.indexOf(1)]; // of a 2-D image
    viewer.customLayout = onlyPlane === undefined ? LAYOUT : [{ sliceType: onlyPlane, position: [0, 0, 1, 1] }];
    viewer.opts.isOrientationTextVisible = !view.picture;
    byId("mask").checked = true; // no case opens without the mask that is to be judged
    if (!view.codes?.some((code) => code.mask.some((n) => !this.#hidden.has(view.labels[n].name)))) this.#hidden.clear();
    this.#offerTools();
    this.#applyWindow();
    this.#paint();
    viewer.scene.crosshairPos = place || (view.centre ? viewer.mm2frac(view.centre) : [0.5, 0.5, 0.5]);
    viewer.drawScene();
    this.#tellPlace();
  }

  clear() {
    this.#view = undefined;
    byId("labels").replaceChildren();
    byId("legend").replaceChildren();
    byId("place").textContent = "";
  }

  setWindow(index) {
    this.#window = index;
    if (!this.#view) return;
    this.#applyWindow();
    this.#viewer.updateGLVolume();
  }

  // A positive step scrolls towards the head.
  scroll(step) {
    if (this.#view) this.#viewer.moveCrosshairInVox(0, 0, step);
  }

  #applyWindow() {
    const [, ...preset] = WINDOWS[this.#window];
    const scan = this.#viewer.volumes[0];
    [scan.cal_min, scan.cal_max] = preset.length ? preset : this.#view.windows[scan.frame4D];
    [...byId("windows").children].forEach((button, index) => (button.ariaPressed = index === this.#window));
  }

  #setChannel() {
    this.#viewer.volumes[0].frame4D = byId("channel").selectedIndex;
    this.setWindow(this.#window);
  }

  #offerTools() {
    const { labels, windows, reference } = this.#view;
    byId("viewer").classList.toggle("many", labels.length > 6);
    byId("reference-tool").hidden = !reference;
    byId("channel").hidden = windows.length < 2;
    byId("channel").replaceChildren(...windows.map((_, n) => element("option", {}, `Channel ${n + 1}`)));
    const toggles = labels.map(({ name, colour, size }) => {
      const box = element("input", { type: "checkbox", checked: !this.#hidden.has(name) });
      box.oninput = () => {
        this.#hidden[box.checked ? "delete" : "add"](name);
        this.#paint();
      };
      return element("label", {}, box, " ", swatch(colour), name, element("span", { className: "quiet" }, ` ${size}`));
    });
    byId("labels").replaceChildren(...toggles);
  }

  // Each code of the overlay stands for some labels of the mask and some of the reference.
  #paint() {
    if (!this.#view) return;
    const { labels, codes, reference } = this.#view;
    const [withMask, withReference] = [byId("mask").checked, reference && byId("reference").checked];
    const visible = (numbers, on) => numbers.filter((n) => on && !this.#hidden.has(labels[n].name));
    const colours = (codes ?? []).map((code) => {
      const [inMask, inReference] = [visible(code.mask, withMask), visible(code.reference, withReference)];
      if (!withReference) return labels[inMask.at(-1)]?.colour;
      if (inMask.some((n) => !inReference.includes(n))) return MASK_ONLY;
      return inReference.length > inMask.length ? REFERENCE_ONLY : inMask.length ? BOTH : undefined;
    });
    const overlay = this.#viewer.volumes[1];
    if (overlay) {
      // NiiVue never uses the lowest 2/256 of a table, so this table begins well below code 0.
      const I = [...colours.keys(), -1 - Math.ceil(colours.length / 64)];
      colours.push(undefined);
      const [R, G, B] = [0, 1, 2].map((part) => colours.map((colour) => colour?.[part] ?? 0));
      overlay.setColormapLabel({ R, G, B, A: colours.map((colour) => (colour ? 255 : 0)), I });
      overlay.opacity = 0.45;
    }
    this.#viewer.updateGLVolume();
    const whose = this.#view.rater || "reference";
    const key = withMask ? [[BOTH, "both"], [MASK_ONLY, "mask only"], [REFERENCE_ONLY, `${whose} only`]] : [[REFERENCE_ONLY, whose]];
    byId("legend").replaceChildren(...(withReference ? key : []).map(([colour, text]) => element("span", {}, swatch(colour), text)));
  }

  #tellPlace() {
    if (!this.#view) return;
    const [viewer, scan] = [this.#viewer, this.#viewer.volumes[0]];
    const voxel = viewer.frac2vox(viewer.scene.crosshairPos);
    const mm = [...viewer.frac2mm(viewer.scene.crosshairPos)].slice(0, 3);
    const sides = mm.map((at, axis) => `${["LR", "PA", "IS"][axis][Number(at >= 0)]} ${Math.abs(at).toFixed(1)}`);
    const value = Number(scan.getValue(...voxel, scan.frame4D).toPrecision(5));
    const place = `Axial ${voxel[2] + 1} of ${scan.dimsRAS[3]} · ${sides.join(" ")} mm · `;
    const { labels, codes, picture } = this.#view;
    const here = labels.length > 1 ? codes[viewer.volumes[1].getValue(...voxel)]?.mask : [];
    const names = (here ?? []).map((n) => `${labels[n].name} · `).join("");
    byId("place").textContent = `${names}${picture ? "" : place}value ${value}`;
  }
}
