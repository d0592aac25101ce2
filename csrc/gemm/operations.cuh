// The GEMMs of a layer, apart from the hardware that runs them (sm90.cuh, sm80.cuh).
//
// An operation says which boxes make up each step of a tile, and what becomes of the sums. A tile is two boxes of A
// by PIECES boxes of B. An object is made before the sums are taken, so its constructor can start slow loads; finish()
// then gets SLABS x PIECES boxes of sums and a `sink` that writes boxes to global memory.
//
//   forward    h = x W_up^T + b, a = activation(h)                    Up
//              y = a W_down^T + b                                     Linear
//   backward   g = dy W_down, giving dh, s * a and <g, a>             DownGradient
//              dx = dh W_up                                           Linear
//              dW_up = dh^T x, dW_down = dy^T (s * a)                 WeightGradient
//
// s is a row's routing weight.
#pragma once
#include "activations.cuh"
#include "gemm/schedule.cuh"

// A warpgroup holds both of a tile's boxes of A, or one if two warpgroups share the tile. If GATHERS, A is in token
// order, and its rows are gathered as they are loaded.
template <int SLABS_, int PIECES_, bool GATHERS_> struct Tiling {
  static constexpr int SLABS = SLABS_, PIECES = PIECES_, OUTPUTS = 1;
  static constexpr bool GATHERS = GATHERS_;
};

// A is routed rows (R, k), and B the expert's weight: (n, k), or (k, n) if TRANSPOSED. With PARTS = 2 it is (2n, k),
// and boxes of gate and of value alternate, so that each thread gets matching sums of both.
template <class T, class Shape, bool TRANSPOSED, int PARTS = 1> struct RowProduct : Shape {
  using Number = T;
  static constexpr bool A_TRANSPOSED = false, B_TRANSPOSED = TRANSPOSED;
  using Schedule = RowSchedule<Shape::PIECES / PARTS * BOX>;
  static_assert(Shape::PIECES % PARTS == 0);

  static Box a_box(const GemmParams&, const Tile& tile, int step, int slab) {
    return {tile.m + slab * BOX, tile.m_end, step * BOX};
  }

  static Box b_box(const GemmParams& p, const Tile& tile, int step, int piece) {
    const int height = TRANSPOSED ? p.a.width : p.n, top = (tile.expert * PARTS + piece % PARTS) * height;
    const int n = tile.n + piece / PARTS * BOX, k = step * BOX;
    return {top + (TRANSPOSED ? k : n), top + height, TRANSPOSED ? n : k};
  }

  static Box out_box(const Tile& tile, int slab, int box) {
    return {tile.m + slab * BOX, tile.m_end, tile.n + box * BOX};
  }
};

// A tile's bias, held as one pair of columns to a lane and a box, and passed round when it is needed.
template <class T, int PIECES, int PARTS, bool PRESENT> struct Bias {
  u32 words[PIECES];

  Bias(const GemmParams& p, const Tile& tile) {
#pragma unroll
    for (int piece = 0; piece < (PRESENT ? PIECES : 0); ++piece) {
      const int column = tile.n + piece / PARTS * BOX + 2 * lane_id();
      const i64 at = i64(tile.expert * PARTS + piece % PARTS) * p.n + column;
      words[piece] = column < p.n ? static_cast<const u32*>(p.bias)[at / 2] : 0;
    }
  }

  void add_to(Sums& sums, int piece) const {
#pragma unroll
    for (int i = 0; i < (PRESENT ? PAIRS : 0); i += 2) {
      const float2 bias = unpack<T>(__shfl_sync(WHOLE_WARP, words[piece], pair_column(i) / 2));
      sums[2 * i] += bias.x, sums[2 * i + 1] += bias.y, sums[2 * i + 2] += bias.x, sums[2 * i + 3] += bias.y;
    }
  }
};

template <class T> inline void pack_box(const Sums& sums, Packed& packed) {
#pragma unroll
  for (int i = 0; i < PAIRS; ++i) packed[i] = pack<T>(sums[2 * i], sums[2 * i + 1]);
}

// A sink writes one box to each of out[0] .. out[OUTPUTS - 1] at a time: open(), put() four pairs at a time, close().
// On Hopper close() waits for all that the thread has asked of global memory, so such traffic is kept away from it.
template <class T, bool FLIPPED = false, class Sink> inline void store_box(Sink& sink, Box box, const Sums& sums) {
  Packed packed;
  pack_box<T>(sums, packed);
  sink.open(box);
#pragma unroll
  for (int i = 0; i < PAIRS; i += 4) sink.template put<FLIPPED>(0, i, packed + i);
  sink.close();
}

// The pre-activation h, kept for backward. Only Up and DownGradient see it, and they spread a box over their threads
// alike, so each thread keeps its own four pairs out of every 32 columns side by side. They then move 16 bytes at a
// time with no trip through shared memory. A row holds n rounded up to 32, times PARTS.
template <int PARTS> struct Saved {
  // Where a thread's quarter q of a box lies (row q % 2, columns from 32 * (q / 2)), or null outside the matrix.
  static uint4* at(const GemmParams& p, Box box, int part, int q) {
    const int row = box.row + pair_row(q), group = box.column / 32 + q / 2, groups = ceil_div(p.n, 32);
    if (!p.saved || row >= box.row_end || group >= groups) return nullptr;
    return p.saved + ((i64(row) * groups + group) * PARTS + part) * 4 + lane_id() % 4;
  }

  static void store(const GemmParams& p, Box box, int part, const Packed& h) {
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      const u32* const own = h + q / 2 * 8 + q % 2;
      if (uint4* const to = at(p, box, part, q)) __stcs(to, uint4{own[0], own[2], own[4], own[6]});
    }
  }

  static void load(const GemmParams& p, Box box, Packed (&h)[PARTS]) {
#pragma unroll
    for (int part = 0; part < PARTS; ++part)
#pragma unroll
      for (int q = 0; q < 4; ++q) {
        const uint4* const from = at(p, box, part, q);
        const uint4 words = from ? __ldcs(from) : uint4{};
        u32* const own = h[part] + q / 2 * 8 + q % 2;
        own[0] = words.x, own[2] = words.y, own[4] = words.z, own[6] = words.w;
      }
  }
};

// out[0] = a b^T + bias.
template <class T, class Shape, bool TRANSPOSED, bool BIASED> struct Linear : RowProduct<T, Shape, TRANSPOSED> {
  Bias<T, Shape::PIECES, 1, BIASED> bias;

  Linear(const GemmParams& p, const Tile& tile) : bias(p, tile) {}

  template <int SLABS, class Sink>
  void finish(const GemmParams& p, const Tile& tile, Sums (&sums)[SLABS][Shape::PIECES], Sink& sink) {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
#pragma unroll
      for (int piece = 0; piece < Shape::PIECES; ++piece) {
        bias.add_to(sums[slab][piece], piece);
        store_box<T>(sink, this->out_box(tile, slab, piece), sums[slab][piece]);
      }
  }
};

// out[0] = activation(a b^T + bias). Keeps the pre-activation in `saved`, unless that is null.
template <class T, class Shape, class Activation, int PARTS, bool BIASED>
struct Up : RowProduct<T, Shape, false, PARTS> {
  Bias<T, Shape::PIECES, PARTS, BIASED> bias;

  Up(const GemmParams& p, const Tile& tile) : bias(p, tile) {}

  template <int SLABS, class Sink>
  void finish(const GemmParams& p, const Tile& tile, Sums (&sums)[SLABS][Shape::PIECES], Sink& sink) {
    Packed kept[SLABS][Shape::PIECES];
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
#pragma unroll
      for (int piece = 0; piece < Shape::PIECES; piece += PARTS) {
        Sums* const h = sums[slab] + piece;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
          bias.add_to(h[part], piece + part);
          pack_box<T>(h[part], kept[slab][piece + part]);
        }
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; ++i)
          h[0][i] = Activation::template at<T>(h[0][i]).value * (PARTS == 2 ? h[PARTS - 1][i] : 1.f);
        store_box<T>(sink, this->out_box(tile, slab, piece / PARTS), h[0]);
      }
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
#pragma unroll
      for (int piece = 0; piece < Shape::PIECES; ++piece)
        Saved<PARTS>::store(p, this->out_box(tile, slab, piece / PARTS), piece % PARTS, kept[slab][piece]);
  }
};

// From g = a b and the saved pre-activation: out[0] = s * activation; out[1], and out[2] if gated, = the
// pre-activation's gradient; dots[column tile, row] = this tile's share of <g, activation>.
template <class T, class Shape, class Activation, int PARTS> struct DownGradient : RowProduct<T, Shape, true> {
  static constexpr int BOXES = Shape::SLABS * Shape::PIECES, OUTPUTS = 1 + PARTS;
  // As many boxes of h as registers allow are loaded before the products, and two more after each box has left.
  static constexpr int EARLY = PARTS == 1 ? BOXES : 1;
  float scale[Shape::SLABS][2];
  Packed h[BOXES][PARTS];

  static Box box(const Tile& tile, int i) { return DownGradient::out_box(tile, i / Shape::PIECES, i % Shape::PIECES); }

  DownGradient(const GemmParams& p, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < EARLY; ++i) Saved<PARTS>::load(p, box(tile, i), h[i]);
#pragma unroll
    for (int i = 0; i < 2 * Shape::SLABS; ++i) {
      const int row = tile.m + i / 2 * BOX + pair_row(i);
      scale[i / 2][i % 2] = row < tile.m_end ? p.weights[p.order[row]] : 0.f;
    }
  }

  template <int SLABS, class Sink>
  void finish(const GemmParams& p, const Tile& tile, Sums (&sums)[SLABS][Shape::PIECES], Sink& sink) {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      float dot[2] = {};
#pragma unroll
      for (int piece = 0; piece < Shape::PIECES; ++piece) {
        const int turn = slab * Shape::PIECES + piece;
        u32 out[OUTPUTS][4];
        sink.open(box(tile, turn));
#pragma unroll
        for (int i = 0; i < PAIRS; ++i) {
          const float2 gate = unpack<T>(h[turn][0][i]);
          const float2 value = PARTS == 2 ? unpack<T>(h[turn][PARTS - 1][i]) : float2{1.f, 1.f};
          const Tangent x = Activation::template at<T>(gate.x), y = Activation::template at<T>(gate.y);
          const float2 a = {x.value * value.x, y.value * value.y};
          const float2 g = {sums[slab][piece][2 * i], sums[slab][piece][2 * i + 1]};
          const float s = scale[slab][i % 2];
          dot[i % 2] = fmaf(g.x, a.x, fmaf(g.y, a.y, dot[i % 2]));
          out[0][i % 4] = pack<T>(s * a.x, s * a.y);
          out[1][i % 4] = pack<T>(s * g.x * value.x * x.slope, s * g.y * value.y * y.slope);
          if constexpr (PARTS == 2) out[2][i % 4] = pack<T>(s * g.x * x.value, s * g.y * y.value);
#pragma unroll
          for (int output = 0; output < (i % 4 == 3 ? OUTPUTS : 0); ++output) sink.put(output, i - 3, out[output]);
        }
        sink.close();
#pragma unroll
        for (int i = EARLY + 2 * turn; i < EARLY + 2 * turn + 2; ++i)
          if (i < SLABS * Shape::PIECES) Saved<PARTS>::load(p, box(tile, i), h[i]);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = tile.m + slab * BOX + pair_row(i);
        const float total = lane_sum<4>(dot[i]);
        if (lane_id() % 4 == 0 && row < tile.m_end) p.dots[i64(tile.n / (Shape::PIECES * BOX)) * p.rows + row] = total;
      }
    }
  }
};

// out[0][e] = a^T b over expert e's rows: (m, n), or (n, m) if FLIPPED. An expert
// with no rows gets zeros. The gathered operand is always A, the narrow side of the tile, so TMA brings the wide one.
template <class T, class Shape, class Out, bool FLIPPED> struct WeightGradient : Shape {
  using Number = T;
  static constexpr bool A_TRANSPOSED = true, B_TRANSPOSED = true;
  using Schedule = WeightSchedule<Shape::PIECES * BOX>;

  static Box a_box(const GemmParams&, const Tile& tile, int step, int slab) {
    return {tile.terms.begin + step * BOX, tile.terms.end, tile.m + slab * BOX};
  }

  static Box b_box(const GemmParams&, const Tile& tile, int step, int piece) {
    return {tile.terms.begin + step * BOX, tile.terms.end, tile.n + piece * BOX};
  }

  WeightGradient(const GemmParams&, const Tile&) {}

  // Neighbouring lanes fill whole 32-byte sectors either way round, so float32 needs no staging.
  static void store_floats(const Matrix& out, Box box, const Sums& sums) {
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      const int row = box.row + (FLIPPED ? pair_column(i) : pair_row(i));
      const int column = box.column + (FLIPPED ? pair_row(i) : pair_column(i));
      if (row >= box.row_end || column >= out.width) continue;
      float* const to = out.at<float>(row, column);
      if constexpr (FLIPPED) to[0] = sums[2 * i], to[out.stride] = sums[2 * i + 1];
      else *reinterpret_cast<float2*>(to) = {sums[2 * i], sums[2 * i + 1]};
    }
  }

  template <int SLABS, class Sink>
  void finish(const GemmParams& p, const Tile& tile, Sums (&sums)[SLABS][Shape::PIECES], Sink& sink) {
    const int height = FLIPPED ? p.n : p.a.width, top = tile.expert * height;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
#pragma unroll
      for (int piece = 0; piece < Shape::PIECES; ++piece) {
        const int m = tile.m + slab * BOX, n = tile.n + piece * BOX;
        const Box box = {top + (FLIPPED ? n : m), top + height, FLIPPED ? m : n};
        if constexpr (SAME<Out, float>) {
          store_floats(p.out[0], box, sums[slab][piece]);
        } else {
          store_box<T, FLIPPED>(sink, box, sums[slab][piece]);
        }
      }
  }
};
