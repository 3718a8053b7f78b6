// What all kernels share: how they read a row of a tensor, and how they write one.
//
// A tensor is stored in blocks of LANES channels, as [block][depth][height][width][LANES]. Reading
// applies the norm, the activation and the padding that lie before a layer, and reads a
// concatenation where its parts lie. Writing applies the bias and the residual sum, and gathers the
// moments for the next norm. So none of those takes a pass over memory of its own.
//
// library.py repeats the structures, field by field.
#pragma once

#ifdef __AVX512F__
enum { LANES = 16, ROWS = 8 };
#else
enum { LANES = 8, ROWS = 6 };
#endif
// A matrix product keeps the sums of ROWS voxels and PANEL blocks of channels in registers.
enum { PANEL = 2 };

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")

typedef float Vector __attribute__((ext_vector_type(LANES)));
typedef float Unaligned __attribute__((ext_vector_type(LANES), aligned(4)));
typedef int Integers __attribute__((ext_vector_type(LANES)));
typedef double Doubles __attribute__((ext_vector_type(LANES), aligned(8)));

// x * scale + shift, and then an activation: Mish, or else `slope` times what is negative.
typedef struct {
  Vector scale, shift, slope;
} Pointwise;

// One block of channels, as a layer sees it.
typedef struct {
  const Vector *data;
  const Pointwise *pointwise;
  long mish;
  long channels;  // the lanes in use
} Source;

// The work of one layer. It is cut into boxes, and the threads take those in turn.
typedef struct {
  long next_item, next_thread;  // both start at 0
  Vector *scratch;
  long scratch_each;  // vectors for each thread

  const Source *sources;
  long source_count, source_size[3];

  float *target;
  long target_channels, target_size[3];
  long box[3];              // in the target's voxels
  long blocks_each;         // the most blocks of the target's channels in one item of work
  const Pointwise *finish;  // for each block of the target
  long finish_mish;
  const Source *added;  // null, or for each block of the target
  Doubles *moments;     // null, or [box][block][sum, sum of squares], which start at 0
  const long *planes;   // null, or where each channel starts in a target that is not in blocks,
  long plane_steps[3];  // and the floats from voxel to voxel there
  long past_cache;      // the target is too large to stay in the cache
} Layer;

// A box of the target, and some of its blocks of channels.
typedef struct {
  long box, origin[3], first_block, stop_block;
} Item;

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }
INLINE long parts(long whole, long each) { return (whole + each - 1) / each; }
INLINE long volume(const long size[3]) { return size[0] * size[1] * size[2]; }
INLINE long target_blocks(const Layer *layer) { return parts(layer->target_channels, LANES); }

// Take the next item of work, and return whether there was one.
static int take(Layer *layer, Item *item) {
  long groups = parts(target_blocks(layer), layer->blocks_each);
  long number = __atomic_fetch_add(&layer->next_item, 1, __ATOMIC_RELAXED), rest = number / groups;
  item->box = rest;
  item->first_block = number % groups * layer->blocks_each;
  item->stop_block = least(item->first_block + layer->blocks_each, target_blocks(layer));
  for (int axis = 2; axis >= 0; axis--) {
    long boxes = parts(layer->target_size[axis], layer->box[axis]);
    item->origin[axis] = rest % boxes * layer->box[axis];
    rest /= boxes;
  }
  return !rest;
}

// e to the x, for x from -87 to 20: 2 to the nearest whole power, times a series for the rest.
INLINE Vector exponential(Vector x) {
  Vector rounded = x * 1.44269504f + 12582912.f, whole = rounded - 12582912.f;
  Vector r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Vector series = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720));
  series = 1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * series)));
  return (Vector)((Integers)series + ((Integers)rounded << 23));
}

// Both activations hand a NaN on, so that the engine sees it.
INLINE Vector apply(Vector x, Pointwise pointwise, int mish) {
  x = x * pointwise.scale + pointwise.shift;
  if (!mish) return x > 0.f ? x : x * pointwise.slope;
  Vector low = x > -80.f ? x : -80.f, power = exponential(low < 20.f ? low : 20.f);
  Vector square = power * (power + 2.f);
  return x * (square / (square + 2.f));  // x * tanh(log(1 + power))
}

// Return where a row starts, in voxels, or -1 for a row of the padding.
INLINE long row_start(const long size[3], long d, long h) {
  return d < 0 || d >= size[0] || h < 0 || h >= size[1] ? -1 : (d * size[1] + h) * size[2];
}

// Read `count` voxels from (d, h, w) on. Those outside the tensor are 0.
INLINE void read_row(
    const Source *source, const long size[3], long d, long h, long w, long count,
    Vector *restrict row) {
  long start = row_start(size, d, h), i = 0;
  long first = least(-w, count), stop = start < 0 ? 0 : least(size[2] - w, count);
  const Vector *data = source->data + start + w;
  Pointwise pointwise = *source->pointwise;
  ROLLED for (; i < first; i++) row[i] = 0.f;
  if (source->mish) {
    for (; i < stop; i++) row[i] = apply(data[i], pointwise, 1);
  } else {
    for (; i < stop; i++) row[i] = apply(data[i], pointwise, 0);
  }
  ROLLED for (; i < count; i++) row[i] = 0.f;
}

// Ask for a row that will soon be read. The processor cannot foresee the jumps between rows.
INLINE void prefetch_row(
    const Source *source, const long size[3], long d, long h, long w, long count) {
  long start = row_start(size, d, h);
  if (start < 0) return;
  for (long i = most(w, 0); i < least(w + count, size[2]); i += 64 / sizeof(Vector))
    __builtin_prefetch(source->data + start + i, 0, 2);
}

// Turn LANES vectors of channels into LANES vectors of voxels.
INLINE void transpose(Vector square[LANES]) {
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    Vector next[LANES];
    UNROLLED for (int k = 0; k < LANES / 2; k++) {
      next[k].lo = square[2 * k].even, next[k].hi = square[2 * k + 1].even;
      next[k + LANES / 2].lo = square[2 * k].odd, next[k + LANES / 2].hi = square[2 * k + 1].odd;
    }
    UNROLLED for (int k = 0; k < LANES; k++) square[k] = next[k];
  }
}

// Store a row in a target that has a plane for each channel.
APART void write_planes(
    const Layer *layer, long block, long d, long h, long w, long count, const Vector *row) {
  const long *steps = layer->plane_steps, step = steps[2], *planes = layer->planes + block * LANES;
  const long channels = least(LANES, layer->target_channels - block * LANES);
  float *first = layer->target + d * steps[0] + h * steps[1] + w * step;
  long done = 0;
  for (; done + LANES <= count; done += LANES) {
    Vector square[LANES];
    UNROLLED for (int k = 0; k < LANES; k++) square[k] = row[done + k];
    transpose(square);
    if (step == 1) {
      for (long k = 0; k < channels; k++) {
        float *at = first + planes[k] + done;
        if (layer->past_cache && (unsigned long)at % sizeof(Vector) == 0) {
          __builtin_nontemporal_store(square[k], (Vector *)at);
        } else {
          *(Unaligned *)at = square[k];
        }
      }
    } else {  // in octets, two neighbouring channels take turns along the row
      for (long k = 0; k < channels; k += 2) {
        Vector low, high;
        low.even = square[k].lo, low.odd = square[k + 1].lo;
        high.even = square[k].hi, high.odd = square[k + 1].hi;
        Unaligned *at = (Unaligned *)(first + planes[k] + 2 * done);
        at[0] = low, at[1] = high;
      }
    }
  }
  for (long k = 0; k < channels; k++)
    ROLLED for (long i = done; i < count; i++) first[planes[k] + i * step] = row[i][k];
}

// Finish and store a row of an item's box, as far as it lies in the target. This overwrites `row`.
APART void write_row(
    const Layer *layer, const Item *item, long block, long d, long h, Vector *row) {
  const long *size = layer->target_size, w = item->origin[2];
  d += item->origin[0], h += item->origin[1];
  const long start = row_start(size, d, h), count = least(layer->box[2], size[2] - w);
  if (start < 0) return;
  const Pointwise finish = layer->finish[block];
  const Source added = layer->added ? layer->added[block] : (Source){.pointwise = &finish};
  const Pointwise of_added = *added.pointwise;
  const int mish = layer->finish_mish, past_cache = layer->past_cache && !layer->planes;
  const int gathers = layer->moments != 0;
  Vector *target = layer->planes ? row : (Vector *)layer->target + block * volume(size) + start + w;
  Doubles sum = 0, squares = 0;  // in double, since a variance is a small difference of large sums
  for (long i = 0; i < count; i++) {
    Vector value = apply(row[i], finish, mish);
    if (added.data) {
      __builtin_prefetch(added.data + start + w + i + size[2]);
      value += apply(added.data[start + w + i], of_added, added.mish);
    }
    if (gathers) {
      Doubles wide = __builtin_convertvector(value, Doubles);
      sum += wide, squares += wide * wide;
    }
    if (past_cache) {
      __builtin_nontemporal_store(value, target + i);
      __asm__("");  // or the compiler joins the two stores into a plain one
    } else {
      target[i] = value;
    }
  }
  if (gathers) {
    Doubles *moments = layer->moments + 2 * (item->box * target_blocks(layer) + block);
    moments[0] += sum, moments[1] += squares;
  }
  if (layer->planes) write_planes(layer, block, d, h, w, count, row);
}
