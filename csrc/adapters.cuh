// LoRA's factors, between the layout of their owner and that of the GEMMs.
//
// The owner holds a factor as (E, rank, width) with any strides and dtype; PEFT's B has the experts innermost. The
// GEMMs read it, and write its gradient, as contiguous (E, padded, width), with zeros up to a multiple of 8 ranks.
#pragma once
#include "common.cuh"

struct Factor {
  void *strided, *compact;
  i64 expert_stride, rank_stride, column_stride;
  int rank, padded, width;
  int splits;  // a gradient comes as (E, splits, padded, width), to be summed
  float scale;
};

// One block transposes a tile of 64 of the E * padded rows by 64 columns. blockIdx.y says of which factor.
struct FactorTile {
  struct Params {
    Factor factors[4];
    int experts;
  };
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 6, SIDE = 64;
  using Staged = float[SIDE][SIDE + 1];

  const Factor& factor;
  int experts, first_row, first_column;

  FactorTile(const Params& p) : factor(p.factors[blockIdx.y]), experts(p.experts) {
    const int across = ceil_div(factor.width, SIDE);
    first_row = blockIdx.x / across * SIDE, first_column = blockIdx.x % across * SIDE;
  }

  // The expert and the rank of a row. Rows are numbered as they lie in the owner's memory.
  int2 owner(int row) const {
    const u32 number = first_row + row;
    if (factor.expert_stride < factor.rank_stride) return {int(number % experts), int(number / experts)};
    return {int(number / factor.padded), int(number % factor.padded)};
  }

  // Calls visit(row, column, address or null for what the owner lacks), neighbouring threads on neighbouring addresses.
  template <class Stored, class Visit> void each_strided(Visit visit) const {
#pragma unroll
    for (int slow = threadIdx.x / SIDE; slow < SIDE; slow += THREADS / SIDE) {
      const int fast = threadIdx.x % SIDE, row = factor.column_stride == 1 ? slow : fast, column = slow + fast - row;
      const int2 at = owner(row);
      const i64 offset = at.x * factor.expert_stride + at.y * factor.rank_stride;
      const bool held = at.x < experts && at.y < factor.rank && first_column + column < factor.width;
      Stored* const address = static_cast<Stored*>(factor.strided) + offset;
      visit(row, column, held ? address + (first_column + column) * factor.column_stride : nullptr);
    }
  }

  // Calls visit(row, column, address) for each 8 neighbouring numbers of the first split.
  template <class Compact, class Visit> void each_compact(Visit visit) const {
#pragma unroll
    for (int row = threadIdx.x / 8; row < SIDE; row += THREADS / 8) {
      const int column = threadIdx.x % 8 * 8;
      const int2 at = owner(row);
      if (at.x >= experts || at.y >= factor.padded || first_column + column >= factor.width) continue;
      const i64 offset = (i64(at.x) * factor.splits * factor.padded + at.y) * factor.width;
      visit(row, column, static_cast<Compact*>(factor.compact) + offset + first_column + column);
    }
  }

  bool empty() const { return first_row >= experts * factor.padded; }
};

// compact = scale * strided.
template <class T, class Stored> struct CompactFactors : FactorTile {
  static void run(const Params& p) {
    __shared__ Staged staged;
    grid_dependency_sync();
    const FactorTile tile(p);
    if (tile.empty()) return;
    tile.each_strided<Stored>([&](int row, int column, const Stored* from) {
      staged[row][column] = from ? widen(*from) : 0.f;
    });
    __syncthreads();
    tile.each_compact<T>([&](int row, int column, T* to) {
      Floats<8> scaled{};
      scaled.add(staged[row] + column, tile.factor.scale);
      scaled.store(to);
    });
  }
};

// strided = scale * the sum of compact's splits.
template <class Stored> struct FactorGradients : FactorTile {
  static void run(const Params& p) {
    __shared__ Staged staged;
    grid_dependency_sync();
    const FactorTile tile(p);
    if (tile.empty()) return;
    tile.each_compact<float>([&](int row, int column, const float* from) {
      Floats<8> sum{};
      for (int split = 0; split < tile.factor.splits; ++split, from += tile.factor.padded * tile.factor.width)
        sum.add(Floats<8>::load(from), tile.factor.scale);
#pragma unroll
      for (int i = 0; i < 8; ++i) staged[row][column + i] = sum[i];
    });
    __syncthreads();
    tile.each_strided<Stored>([&](int row, int column, Stored* to) {
      if (to) *to = narrow<Stored>(staged[row][column]);
    });
  }
};
