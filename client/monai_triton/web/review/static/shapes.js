// The voxels that a tool covers. A point is [u, v] in a slice, where a cell's centre has whole numbers.

const FAR = 1e9;

// The cells of a box around these points, with a margin, for which `isInside(u, v)` holds.
function cellsWhere(slice, points, marginMm, isInside) {
  const [[left, right], [top, bottom]] = [slice.width, slice.height].map((size, n) => {
    const [own, margin] = [points.map((point) => point[n]), marginMm / slice.spacing[n] + 1];
    return [Math.max(0, Math.floor(Math.min(...own) - margin)), Math.min(size - 1, Math.max(...own) + margin)];
  });
  const cells = [];
  for (let v = top; v <= bottom; v++) for (let u = left; u <= right; u++) if (isInside(u, v)) cells.push(u + v * slice.width);
  return cells;
}

// The cells whose centres a round brush covers on its way, and however small it is, those under its centre.
export function swept(slice, from, to, diameterMm) {
  const [du, dv] = [to[0] - from[0], to[1] - from[1]];
  const way = slice.product(du, dv, du, dv);
  const cells = cellsWhere(slice, [from, to], diameterMm, (u, v) => {
    const share = way && Math.min(Math.max(slice.product(u - from[0], v - from[1], du, dv) / way, 0), 1);
    const [across, down] = [u - from[0] - share * du, v - from[1] - share * dv];
    return slice.product(across, down, across, down) <= (diameterMm / 2) ** 2;
  });
  const steps = Math.ceil(Math.max(Math.abs(du), Math.abs(dv), 1));
  for (let step = 0; step <= steps; step++) {
    const [u, v] = [Math.round(from[0] + (du * step) / steps), Math.round(from[1] + (dv * step) / steps)];
    if (slice.grid.holds(slice.point(u, v))) cells.push(u + v * slice.width);
  }
  return cells;
}

// The cells whose centres lie within a closed outline. One that goes round twice leaves no hole.
export function enclosed({ width, height }, outline) {
  const cells = new Set();
  for (let v = 0; v < height; v++) {
    // Where the outline crosses this row, and in which direction.
    const crossings = [];
    outline.forEach(([u1, v1], n) => {
      const [u0, v0] = outline.at(n - 1);
      if (v0 <= v !== v1 <= v) crossings.push({ at: u0 + ((v - v0) * (u1 - u0)) / (v1 - v0), way: Math.sign(v1 - v0) });
    });
    let [turns, from] = [0, 0];
    for (const { at, way } of crossings.sort((first, second) => first.at - second.at)) {
      if (turns) for (let u = Math.max(Math.ceil(from), 0); u < Math.min(at, width); u++) cells.add(u + v * width);
      [turns, from] = [turns + way, at];
    }
  }
  return cells;
}

// Each cell's distance in mm to the nearest cell whose value is `wanted`, as two chamfer passes estimate it.
function distances({ width, height, spacing: [across, down] }, values, wanted) {
  const found = new Float32Array(values.length).map((_, cell) => (values[cell] === wanted ? 0 : FAR));
  const diagonal = Math.hypot(across, down);
  const at = (u, v) => (u >= 0 && u < width && v >= 0 && v < height ? found[u + v * width] : FAR);
  for (const way of [1, -1]) {
    for (let n = 0; n < found.length; n++) {
      const cell = way > 0 ? n : found.length - 1 - n;
      const [u, v] = [cell % width, Math.floor(cell / width)];
      const slanted = Math.min(at(u - 1, v - way), at(u + 1, v - way)) + diagonal;
      found[cell] = Math.min(found[cell], at(u - way, v) + across, at(u, v - way) + down, slanted);
    }
  }
  return found;
}

// A shape's centre, two corners of its box, and a function that gives the distance to its edge, which is negative inside.
function measured(slice, cells) {
  const [values, centre] = [new Uint8Array(slice.width * slice.height), [0, 0]];
  const [lowest, highest] = [[FAR, FAR], [0, 0]];
  for (const cell of cells) {
    values[cell] = 1;
    [cell % slice.width, Math.floor(cell / slice.width)].forEach((at, n) => {
      centre[n] += at / cells.size;
      lowest[n] = Math.min(lowest[n], at);
      highest[n] = Math.max(highest[n], at);
    });
  }
  const [outside, inside] = [1, 0].map((wanted) => distances(slice, values, wanted));
  const within = (at, size) => Math.min(Math.max(Math.round(at), 0), size - 1);
  const distance = (u, v) => {
    const cell = within(u, slice.width) + within(v, slice.height) * slice.width;
    return outside[cell] - inside[cell];
  };
  return { centre, corners: [lowest, highest], distance };
}

// Gives the cells of a shape that has come a `share` of the way from the first shape to the second.
export function between(slice, first, second) {
  const [from, to] = [first, second].map((cells) => measured(slice, cells));
  // Shapes that do not overlap would fade out and in, so those travel from centre to centre.
  const overlap = [...first].some((cell) => second.has(cell));
  const [du, dv] = [0, 1].map((n) => (overlap ? 0 : to.centre[n] - from.centre[n]));
  return (share) => {
    const rest = 1 - share;
    const moved = ({ corners }, by) => corners.map(([u, v]) => [u + by * du, v + by * dv]);
    const isInside = (u, v) => rest * from.distance(u - share * du, v - share * dv) + share * to.distance(u + rest * du, v + rest * dv) < 0;
    return cellsWhere(slice, [...moved(from, share), ...moved(to, -rest)], 0, isInside);
  };
}

// Marks the voxels that have the value of `start`, and are joined to it by faces, edges or corners.
export function part(grid, voxels, start) {
  const [marked, waiting, value] = [new Uint8Array(grid.length), [start], voxels[start]];
  const [x, y, z] = grid.strides.map(Math.abs);
  const [nx, ny, nz] = grid.sizes;
  marked[start] = 1;
  while (waiting.length) {
    const index = waiting.pop();
    const i = Math.floor(index / x) % nx, j = Math.floor(index / y) % ny, k = Math.floor(index / z) % nz;
    for (let dk = k ? -1 : 0; dk <= (k < nz - 1 ? 1 : 0); dk++) {
      for (let dj = j ? -1 : 0; dj <= (j < ny - 1 ? 1 : 0); dj++) {
        for (let di = i ? -1 : 0; di <= (i < nx - 1 ? 1 : 0); di++) {
          const next = index + di * x + dj * y + dk * z;
          if (voxels[next] === value && !marked[next]) {
            marked[next] = 1;
            waiting.push(next);
          }
        }
      }
    }
  }
  return marked;
}

// A voxel of this value near its middle: the median of its slices, of that slice's rows, and of that row.
export function middle(grid, voxels, value) {
  let [start, end] = [0, grid.length];
  for (const stride of grid.strides.map(Math.abs).sort((a, b) => b - a)) {
    const filled = [];
    for (let at = start; at < end; at += stride) if (voxels.subarray(at, at + stride).includes(value)) filled.push(at);
    if (!filled.length) return undefined;
    start = filled[filled.length >> 1];
    end = start + stride;
  }
  return grid.voxelAt(start);
}
