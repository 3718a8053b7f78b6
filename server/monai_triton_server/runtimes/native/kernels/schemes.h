// Winograd's convolutions along one axis, for a kernel of three taps.
//
// A tile of the input and the kernel are each sampled at a few points. Their products at those
// points give the tile's results, with fewer multiplications than a direct convolution takes.
// Each function reads x[0], x[from], ... before it writes y[0], y[to], ..., so it can work in
// place.
#pragma once
#include "rows.h"

// winograd.py repeats these.
enum {
  FLAT,      // the kernel has only its middle tap
  FOUR,      // F(4, 3): 6 multiplications in place of 12
  SIX,       // F(6, 3): 8 in place of 18. It rounds more, and so is taken along one axis at most
  HALVING,   // a stride of 2: F(4, 2) for the outer taps, and the middle one directly; 9 for 12
  DOUBLING,  // the same, transposed
};
typedef struct {
  long padding, inputs, step;  // in the source: before the first tile, in a tile, and to the next
  long points, results;
} Scheme;
static const Scheme SCHEMES[] = {
    [FLAT] = {0, 1, 1, 1, 1},    [FOUR] = {1, 6, 4, 6, 4},     [SIX] = {1, 8, 6, 8, 6},
    [HALVING] = {1, 9, 8, 9, 4}, [DOUBLING] = {0, 5, 4, 9, 8},
};
enum { MOST_POINTS = 9 };

// Most points are A, -A, B and -B, which round far less than the usual 1 and 2.
#define A 0.625f
#define B 1.5f

// F(4, 2), at A, -A, B, -B and infinity.
INLINE void sample_five(const Vector *x, long from, Vector *y, long to) {
  Vector even_a = x[2 * from] - B * B * x[0], odd_a = x[3 * from] - B * B * x[from];
  Vector even_b = x[2 * from] - A * A * x[0], odd_b = x[3 * from] - A * A * x[from];
  y[4 * to] = x[4 * from] + A * A * B * B * x[0] - (A * A + B * B) * x[2 * from];
  y[0] = odd_a + A * even_a, y[to] = odd_a - A * even_a;
  y[2 * to] = odd_b + B * even_b, y[3 * to] = odd_b - B * even_b;
}

INLINE void sample_input(int scheme, const Vector *from_x, long from, Vector *y, long to) {
  Vector x[MOST_POINTS];
  UNROLLED for (int k = 0; k < SCHEMES[scheme].inputs; k++) x[k] = from_x[k * from];
  if (scheme == FLAT) {
    y[0] = x[0];
  } else if (scheme == FOUR) {  // at 0, A, -A, B, -B and infinity
    Vector even_a = x[4] - B * B * x[2], odd_a = x[3] - B * B * x[1];
    Vector even_b = x[4] - A * A * x[2], odd_b = x[3] - A * A * x[1];
    y[0] = x[4] + A * A * B * B * x[0] - (A * A + B * B) * x[2];
    y[to] = even_a + A * odd_a, y[2 * to] = even_a - A * odd_a;
    y[3 * to] = even_b + B * odd_b, y[4 * to] = even_b - B * odd_b;
    y[5 * to] = x[5] + A * A * B * B * x[1] - (A * A + B * B) * x[3];
  } else if (scheme == SIX) {  // at 0, 1, -1, 2, -2, 1/2, -1/2 and infinity
    Vector even_1 = x[2] + x[6] - 4.25f * x[4], odd_1 = x[1] + x[5] - 4.25f * x[3];
    Vector even_2 = x[6] + 0.25f * x[2] - 1.25f * x[4], odd_2 = x[5] + 0.25f * x[1] - 1.25f * x[3];
    Vector even_h = x[6] + 4.f * x[2] - 5.f * x[4], odd_h = x[5] + 4.f * x[1] - 5.f * x[3];
    y[0] = x[6] - x[0] + 5.25f * (x[2] - x[4]);
    y[to] = even_1 + odd_1, y[2 * to] = even_1 - odd_1;
    y[3 * to] = even_2 + 2.f * odd_2, y[4 * to] = even_2 - 2.f * odd_2;
    y[5 * to] = even_h + 0.5f * odd_h, y[6 * to] = even_h - 0.5f * odd_h;
    y[7 * to] = x[7] - x[1] + 5.25f * (x[3] - x[5]);
  } else {  // F(4, 2), and then the four inputs that meet the middle tap
    sample_five(x, scheme == HALVING ? 2 : 1, y, to);
    UNROLLED for (int k = 0; k < 4; k++) y[(5 + k) * to] = x[scheme == HALVING ? 2 * k + 1 : k];
  }
}

INLINE void sample_kernel(int scheme, const Vector *x, long from, Vector *y, long to) {
  Vector x0 = x[0], x1 = x[from], x2 = x[2 * from];
  if (scheme == FLAT) {
    y[0] = x1;
  } else if (scheme == FOUR) {
    Vector even_a = x0 + A * A * x2, even_b = x0 + B * B * x2;
    y[0] = x0, y[5 * to] = x2;
    y[to] = even_a + A * x1, y[2 * to] = even_a - A * x1;
    y[3 * to] = even_b + B * x1, y[4 * to] = even_b - B * x1;
  } else if (scheme == SIX) {
    Vector even_1 = x0 + x2, even_2 = x0 + 4.f * x2, even_h = x0 + 0.25f * x2;
    y[0] = x0, y[7 * to] = x2;
    y[to] = even_1 + x1, y[2 * to] = even_1 - x1;
    y[3 * to] = even_2 + 2.f * x1, y[4 * to] = even_2 - 2.f * x1;
    y[5 * to] = even_h + 0.5f * x1, y[6 * to] = even_h - 0.5f * x1;
  } else {
    Vector first = scheme == HALVING ? x0 : x2, second = scheme == HALVING ? x2 : x0;
    y[0] = first + A * second, y[to] = first - A * second;
    y[2 * to] = first + B * second, y[3 * to] = first - B * second;
    y[4 * to] = second;
    UNROLLED for (int k = 5; k < 9; k++) y[k * to] = x1;
  }
}

// Each point's product counts with the point's powers, over the product of its distances to the
// others.
INLINE void interpolate(int scheme, const Vector *from_x, long from, Vector *y, long to) {
  Vector x[MOST_POINTS];
  UNROLLED for (int k = 0; k < SCHEMES[scheme].points; k++) x[k] = from_x[k * from];
  if (scheme == FLAT) {
    y[0] = x[0];
  } else if (scheme == FOUR) {
    const float at_0 = 1.0 / (A * A * B * B), at_a = 0.5 / (A * A * (A * A - B * B));
    const float at_b = 0.5 / (B * B * (B * B - A * A));
    Vector even_a = x[1] + x[2], odd_a = x[1] - x[2], even_b = x[3] + x[4], odd_b = x[3] - x[4];
    y[0] = at_0 * x[0] + at_a * even_a + at_b * even_b;
    y[to] = at_a * A * odd_a + at_b * B * odd_b;
    y[2 * to] = at_a * A * A * even_a + at_b * B * B * even_b;
    y[3 * to] = x[5] + at_a * A * A * A * odd_a + at_b * B * B * B * odd_b;
  } else if (scheme == SIX) {
    const float at_1 = -2.0 / 9, at_2 = 1.0 / 90, at_h = 32.0 / 45;
    Vector even_1 = at_1 * (x[1] + x[2]), even_2 = x[3] + x[4], even_h = x[5] + x[6];
    Vector odd_1 = at_1 * (x[1] - x[2]), odd_2 = x[3] - x[4], odd_h = x[5] - x[6];
    y[0] = even_1 - x[0] + at_2 * even_2 + at_h * even_h;
    y[to] = odd_1 + at_2 * 2 * odd_2 + at_h / 2 * odd_h;
    y[2 * to] = even_1 + at_2 * 4 * even_2 + at_h / 4 * even_h;
    y[3 * to] = odd_1 + at_2 * 8 * odd_2 + at_h / 8 * odd_h;
    y[4 * to] = even_1 + at_2 * 16 * even_2 + at_h / 16 * even_h;
    y[5 * to] = odd_1 + x[7] + at_2 * 32 * odd_2 + at_h / 32 * odd_h;
  } else {
    const float at_a = 0.5 / (A * (A * A - B * B)), at_b = 0.5 / (B * (B * B - A * A));
    Vector even_a = x[0] + x[1], odd_a = x[0] - x[1], even_b = x[2] + x[3], odd_b = x[2] - x[3];
    const Vector outer[4] = {
        at_a * odd_a + at_b * odd_b,
        at_a * A * even_a + at_b * B * even_b,
        at_a * A * A * odd_a + at_b * B * B * odd_b,
        x[4] + at_a * A * A * A * even_a + at_b * B * B * B * even_b,
    };
    UNROLLED for (int k = 0; k < 4; k++) {
      if (scheme == HALVING) {
        y[k * to] = x[5 + k] + outer[k];
      } else {
        y[2 * k * to] = x[5 + k], y[(2 * k + 1) * to] = outer[k];
      }
    }
  }
}

#undef A
#undef B
