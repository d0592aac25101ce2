// Applies one projection of the experts to a batch of generation: hundreds of rows in all, but only a few to an expert.
//
// out[r] = activation(weight[e] @ x[r] + lora_scale * lora_b[e] @ narrow[r] + bias[e]), for the rows r that Sort has
// given expert e. weight (E, PARTS * n, depth), with depth a multiple of 8, is plain or quantized.
//
// A GEMM would pad each expert's rows to a tile, and have a third of its warps decode. Here every warp decodes. It
// takes 32 rows of one expert's weight from end to end, straight into the tensor cores as few_tokens.cuh does, and
// shares nothing with other warps, so none ever waits at a barrier.
#pragma once
#include "few_tokens.cuh"

// narrow[r] = lora_a[e] @ x[r], with a warp for each number. x holds the tokens if `gathers`, else the sorted rows.
template <class T, class In, class Factor, class Index> struct NarrowRows {
  struct Params {
    const In* x;
    const Factor* lora_a;  // (E, rank, depth)
    const Index* index;
    const int* rows;  // of each assignment, or -1
    T* narrow;        // (R, rank)
    int size, top_k, rank, depth, gathers;
  };
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 8;

  static void run(const Params& p) {
    grid_dependency_sync();
    const int number = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, assignment = number / p.rank;
    const int row = assignment < p.size ? p.rows[assignment] : -1, term = number % p.rank;
    if (row < 0) return;
    const Factor* const factor = p.lora_a + (i64(p.index[assignment]) * p.rank + term) * p.depth;
    const In* const x = p.x + i64(p.gathers ? assignment / p.top_k : row) * p.depth;
    const float sum = lane_sum(partial_dot<32>(factor, x, p.depth));
    if (lane_id() == 0) p.narrow[row * p.rank + term] = narrow<T>(sum);
  }
};

template <class T, class In, class Rows, class Bias, class Factor, class Activation> struct BatchedTokens {
  struct Params {
    const In* x;
    const int* tokens;  // the row of x for each sorted row, or null if x is sorted
    QuantizedMatrix weight;
    const Bias* bias;  // or null
    const T* narrow;   // (R, rank)
    const Factor* lora_b;
    i64 expert_stride, rank_stride, column_stride;  // of lora_b
    const int *offsets, *busiest;
    T* out;
    int n;
    int stacked;  // 1, or 0 if all the experts share one weight
    int rank;
    float lora_scale;
  };
  static constexpr int THREADS = 128, PARTS = Activation::PARTS, COLUMNS = 32 / PARTS;
  static constexpr int BLOCKS_PER_SM = SAME<Rows, PlainRows<T>> ? 3 : 4;  // their loads take four times the registers
  static constexpr bool PARTS_LIE_APART = PARTS == 2 && !Activation::INTERLEAVED;

  // A warp has two tiles of 16 rows of the weight, and one or two of 8 tokens. In each product a lane holds two
  // neighbouring rows by two neighbouring tokens.
  template <int HALVES> using Sums = float[2][HALVES][4];

  // Returns the first of this lane's two rows of the weight, in the warp whose outputs begin at column `first`.
  static int weight_row(const Params& p, int first, int tile) {
    return (PARTS_LIE_APART ? tile * p.n + first : PARTS * first + 16 * tile) + lane_id() / 4 * 2;
  }

  template <int HALVES> static void multiply(const Params& p, int expert, int first, Span span, Sums<HALVES>& sums) {
    const Rows rows = {p.weight, expert * p.stacked};
    const int depth = p.weight.width, row = span.begin + lane_id() / 4;
    const In* tokens[HALVES];
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const int own = min(row + 8 * half, span.end - 1);
      tokens[half] = p.x + i64(p.tokens ? p.tokens[own] : own) * depth;
    }
#pragma unroll 1
    for (int start = 0; start < depth; start += 4 * RUN) {
      Run x[HALVES];
#pragma unroll
      for (int half = 0; half < HALVES; ++half)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          x[half][i] = load_as<T>(tokens[half] + start + Rows::term(i), start + Rows::term(i) < depth);
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        Run w[2];
        rows.template read<T>(w, weight_row(p, first, tile), start);
#pragma unroll
        for (int i = 0; i < 4; ++i)
#pragma unroll
          for (int half = 0; half < HALVES; ++half) {
            const uint4 upper = w[0][i], lower = w[1][i], token = x[half][i];
            mma<T>(sums[tile][half], {upper.x, lower.x, upper.y, lower.y}, token.x, token.y);
            mma<T>(sums[tile][half], {upper.z, lower.z, upper.w, lower.w}, token.z, token.w);
          }
      }
    }
  }

  // The adapter lengthens each sum by its rank, 16 terms at a time, of which a lane gives four.
  template <int HALVES> static void add_adapter(const Params& p, i64 expert, int first, Span span, Sums<HALVES>& sums) {
#pragma unroll 1
    for (int start = 0; start < p.rank; start += 16) {
      const int own = start + lane_id() % 4 * 4;
      const auto pair = [&](const auto* from, i64 stride, int term, float scale) {
        // With no branch round them, all the loads are under way at once.
        const auto at = [&](int i) { return widen(from[min(i, p.rank - 1) * stride]) * (i < p.rank ? scale : 0.f); };
        return pack<T>(at(term), at(term + 1));
      };
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        u32 factor[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = min(weight_row(p, first, tile) + i % 2, p.weight.height - 1);
          const Factor* const from = p.lora_b + expert * p.expert_stride + row * p.column_stride;
          factor[i] = pair(from, p.rank_stride, own + i / 2 * 2, p.lora_scale);
        }
#pragma unroll
        for (int half = 0; half < HALVES; ++half) {
          const T* const from = p.narrow + min(span.begin + 8 * half + lane_id() / 4, span.end - 1) * p.rank;
          mma<T>(sums[tile][half], factor, pair(from, 1, own, 1.f), pair(from, 1, own + 2, 1.f));
        }
      }
    }
  }

  template <int HALVES> static void finish(const Params& p, i64 expert, int first, Span span, Sums<HALVES>& sums) {
    const auto biased = [&](int tile, int line, int token) {
      const int row = min(weight_row(p, first, tile) + line, p.weight.height - 1);
      const float bias = p.bias ? widen(narrow<T>(widen(p.bias[expert * p.weight.height + row]))) : 0.f;
      return sums[tile][token / 2][2 * line + token % 2] + bias;
    };
#pragma unroll
    for (int i = 0; i < 4 / PARTS; ++i) {
      // The other part of an output is in the other tile, or else in this lane's other row.
      const int tile = Activation::INTERLEAVED ? i : i / 2, line = Activation::INTERLEAVED ? 0 : i % 2;
      const int other_tile = PARTS_LIE_APART ? 1 : tile, other_line = Activation::INTERLEAVED ? 1 : line;
      const int column = (weight_row(p, first, tile) + line) / (Activation::INTERLEAVED ? 2 : 1);
#pragma unroll
      for (int token = 0; token < 2 * HALVES; ++token) {
        const int row = span.begin + token / 2 * 8 + lane_id() % 4 * 2 + token % 2;
        const float gate = biased(tile, line, token), other = biased(other_tile, other_line, token);
        if (row < span.end && column < p.n)
          p.out[i64(row) * p.n + column] = narrow<T>(Activation::template at<T>(gate, other).value);
      }
    }
  }

  // Makes the warp's outputs for the first 8 * HALVES rows of the span.
  template <int HALVES> static void make_strip(const Params& p, int expert, int first, Span span) {
    Sums<HALVES> sums = {};
    add_adapter<HALVES>(p, expert, first, span, sums);
    multiply<HALVES>(p, expert, first, span, sums);
    finish<HALVES>(p, expert, first, span, sums);
  }

  static void run(const Params& p) {
    grid_dependency_sync();
    const int expert = p.busiest[blockIdx.y], first = (blockIdx.x * (THREADS / 32) + threadIdx.x / 32) * COLUMNS;
    if (first >= p.n) return;
    Span span = {p.offsets[expert], p.offsets[expert + 1]};
    for (; span.end - span.begin > 8; span.begin += 16) make_strip<2>(p, expert, first, span);
    if (span.begin < span.end) make_strip<1>(p, expert, first, span);
  }
};
