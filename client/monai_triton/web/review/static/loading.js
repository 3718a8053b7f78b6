// Fetches what the viewer draws of a case. Each download is shared, and is kept while its case is open or next.

import { Grid } from "./grid.js";
import * as server from "./server.js";

const ARRAYS = { int8: Int8Array, uint8: Uint8Array, int16: Int16Array, uint16: Uint16Array, int32: Int32Array, uint32: Uint32Array, float32: Float32Array };
const downloads = new Map(); // by case and name: {token, promise, abort, arrived}

// A case's key changes whenever there may be something else to draw.
export const keyOf = (entry) => [server.maskOf(entry), entry.missing, entry.score, entry.id].join();

function shared(entry, name, token, download) {
  const key = JSON.stringify([entry.id, name]);
  if (downloads.get(key)?.token !== token) {
    const own = { id: entry.id, token, abort: new AbortController() };
    own.promise = download({ signal: own.abort.signal });
    own.promise.then(() => (own.arrived = true), () => downloads.get(key) === own && downloads.delete(key));
    downloads.set(key, own);
  }
  return downloads.get(key);
}

async function array(route, entry, name, view, options) {
  const reply = await server.call(route, { ...server.about(entry), name }, options);
  return new ARRAYS[view.volumes[name].type](await reply.arrayBuffer());
}

const volume = (entry, view, name) =>
  shared(entry, name, JSON.stringify(view.volumes[name]), (options) => array("volume", entry, name, view, options));

async function byName(view, fetched) {
  return Object.fromEntries(await Promise.all(Object.keys(view.volumes).map(async (name) => [name, await fetched(name)])));
}

export const view = (entry) => shared(entry, "view", keyOf(entry), (options) => server.get("view", server.about(entry), options)).promise;
export const volumes = (entry, view) => byName(view, (name) => volume(entry, view, name).promise);
export const hasScan = (entry) => downloads.get(JSON.stringify([entry.id, "scan"]))?.arrived;
export const modelsMask = (entry, view) => array("models-mask", entry, "mask", view);

// Gives volumes that are empty but for the three slices through the view's centre, which come far sooner.
export function firstSlices(entry, view) {
  const grid = new Grid(view.grid);
  return byName(view, async (name) => {
    const values = await array("slices", entry, name, view);
    const voxels = new values.constructor(view.volumes[name].channels * grid.length);
    for (let start = 0, at = 0; start < voxels.length; start += grid.length) {
      for (const slice of view.centre.map((position, axis) => grid.slice(axis, position))) {
        for (let cell = 0; cell < slice.width * slice.height; cell++) voxels[start + slice.index(cell)] = values[at++];
      }
    }
    return voxels;
  });
}

export function forgetAllBut(ids) {
  for (const [key, { id, abort }] of downloads) {
    if (!ids.includes(id)) {
      abort.abort();
      downloads.delete(key);
    }
  }
}
