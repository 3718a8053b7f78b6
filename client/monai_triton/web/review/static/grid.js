// A scan's voxels as the viewer counts them: along the three voxel axes that are nearest to R, A and S.
// The arrays stay in the order of the scan's file. The server's `strides` say how these axes run through them.

const dot = (first, second) => first.reduce((sum, value, n) => sum + value * second[n], 0);

export class Grid {
  constructor({ sizes, strides, affine, voxel_ml }) {
    Object.assign(this, { sizes, strides, affine, voxelMl: voxel_ml, length: sizes[0] * sizes[1] * sizes[2] });
    this.steps = [0, 1, 2].map((axis) => affine.map((row) => row[axis]));
    this.spacing = this.steps.map((step) => Math.hypot(...step));
  }

  // What a position along one axis adds to a voxel's index.
  offset(axis, at) {
    const stride = this.strides[axis];
    return stride < 0 ? (at + 1 - this.sizes[axis]) * stride : at * stride;
  }

  index([r, a, s]) {
    return this.offset(0, r) + this.offset(1, a) + this.offset(2, s);
  }

  voxelAt(index) {
    return this.strides.map((stride, axis) => {
      const at = Math.floor(index / Math.abs(stride)) % this.sizes[axis];
      return stride < 0 ? this.sizes[axis] - 1 - at : at;
    });
  }

  holds(voxel) {
    return voxel.every((at, axis) => at >= 0 && at < this.sizes[axis]);
  }

  nearest(point) {
    return point.map((at, axis) => Math.min(Math.max(Math.round(at), 0), this.sizes[axis] - 1));
  }

  mm(voxel) {
    return this.affine.map((row) => dot(row, [...voxel, 1]));
  }

  // The slice at this position along an axis.
  slice(axis, at) {
    return new Slice(this, axis, at);
  }
}

// One slice. Its cells are numbered u + v * width, along the other two axes.
class Slice {
  constructor(grid, axis, at) {
    const [across, down] = [0, 1, 2].filter((other) => other !== axis);
    Object.assign(this, { grid, axis, at, across, down, width: grid.sizes[across], height: grid.sizes[down] });
    this.spacing = [grid.spacing[across], grid.spacing[down]];
    this.skew = dot(grid.steps[across], grid.steps[down]); // 0 unless the grid is sheared
  }

  index(cell) {
    const { grid, width } = this;
    return grid.offset(this.axis, this.at) + grid.offset(this.across, cell % width) + grid.offset(this.down, Math.floor(cell / width));
  }

  point(u, v) {
    return Object.assign([], { [this.axis]: this.at, [this.across]: u, [this.down]: v });
  }

  // The scalar product of two steps in the slice, in square millimetres.
  product(u1, v1, u2, v2) {
    return u1 * u2 * this.spacing[0] ** 2 + v1 * v2 * this.spacing[1] ** 2 + (u1 * v2 + u2 * v1) * this.skew;
  }
}
