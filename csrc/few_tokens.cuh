// One projection of the experts for a handful of tokens, where reading the weights is all that takes time.
//
// out[r] = activation(weight[index[r]] @ x[r / top_k] + bias), for R <= THREADS assignments in their own order.
// weight (E, n, depth), or (E, 2n, depth) if GATED. depth is a multiple of 8. Weights stored as float32 are rounded to
// T on the way in, so that autocast needs no copy of them.
//
// Nothing is sorted. Block (c, r) makes COLUMNS outputs. It works only if assignment r opens a group of its expert's
// assignments, and then serves that whole group, so each chosen expert is read once for up to GROUP tokens. Weights go
// from global memory straight into the tensor cores' A operand: a sum may take its terms in any order, so a thread's
// eight neighbouring numbers serve as they lie.
#pragma once
#include "activations.cuh"

template <class T, class In, class Weight, class Index, class Activation, bool GATED> struct FewTokens {
  struct Params {
    const In* x;
    const Weight *weight, *bias;  // bias may be null
    const Index* index;
    T* out;
    int* rows;  // for Gather: r, or -1 where skipped
    int size, top_k, experts, n, depth;
  };
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 2, WARPS = THREADS / 32, COLUMNS = 16, GROUP = 16;
  static constexpr int PARTS = GATED ? 2 : 1, IN_FLIGHT = 4;
  static_assert(COLUMNS * GROUP == THREADS, "each thread finishes one output");

  template <class From> static uint4 load(const From* from, bool wanted) {
    if (!wanted) return {};
    if constexpr (SAME<From, T>) return *reinterpret_cast<const uint4*>(from);
    else return Floats<8>::load(from).template packed<T>();
  }

  // Lists the group that this block's assignment opens, and returns its size: 0 if it opens none.
  static int find_group(const Params& p, Index expert, int (&members)[GROUP]) {
    __shared__ u32 found[WARPS];
    const bool same = threadIdx.x < p.size && p.index[threadIdx.x] == expert, ahead = threadIdx.x < blockIdx.y;
    const u32 peers = __ballot_sync(WHOLE_WARP, same && !ahead);
    if (lane_id() == 0) found[threadIdx.x / 32] = peers;
    if (__syncthreads_count(same && ahead) % GROUP) return 0;
    int rank = __popc(peers & ((1u << lane_id()) - 1));
    for (int warp = 0; warp < threadIdx.x / 32; ++warp) rank += __popc(found[warp]);
    const bool member = same && !ahead && rank < GROUP;
    if (member) members[rank] = threadIdx.x;
    return __syncthreads_count(member);
  }

  static void run(const Params& p) {
    __shared__ int members[GROUP];
    __shared__ float partial[WARPS][PARTS][GROUP][COLUMNS + 1];
    take_turn();
    const Index expert = p.index[blockIdx.y];
    const bool skipped = expert < 0 || expert >= p.experts;
    if (blockIdx.x == 0 && threadIdx.x == 0) p.rows[blockIdx.y] = skipped ? -1 : int(blockIdx.y);
    const int size = skipped ? 0 : find_group(p, expert, members);
    if (size == 0) return;

    const int warp = threadIdx.x / 32, group = lane_id() / 4, quad = lane_id() % 4, first = blockIdx.x * COLUMNS;
    const Weight* weight[2];
    const In* x[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      weight[half] = p.weight + (i64(expert) * PARTS * p.n + min(first + group + 8 * half, p.n - 1)) * p.depth;
      x[half] = p.x + i64(members[min(group + 8 * half, size - 1)] / p.top_k) * p.depth;
    }

    float sums[PARTS][2][4] = {};
    for (int start = 32 * IN_FLIGHT * warp; start < p.depth; start += 32 * IN_FLIGHT * WARPS) {
      uint4 w[IN_FLIGHT][PARTS][2];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        const int at = start + 32 * i + 8 * quad;
#pragma unroll
        for (int part = 0; part < PARTS; ++part)
#pragma unroll
          for (int half = 0; half < 2; ++half)
            w[i][part][half] = load(weight[half] + i64(part) * p.n * p.depth + at, at < p.depth);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (8 * half >= size) break;
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
          const int at = start + 32 * i + 8 * quad;
          const uint4 b = load(x[half] + at, at < p.depth);
#pragma unroll
          for (int part = 0; part < PARTS; ++part) {
            const uint4 top = w[i][part][0], bottom = w[i][part][1];
            mma<T>(sums[part][half], {top.x, bottom.x, top.y, bottom.y}, b.x, b.y);
            mma<T>(sums[part][half], {top.z, bottom.z, top.w, bottom.w}, b.z, b.w);
          }
        }
      }
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part)
#pragma unroll
      for (int i = 0; i < 8; ++i)
        partial[warp][part][i / 4 * 8 + 2 * quad + i % 2][group + i / 2 % 2 * 8] = sums[part][i / 4][i % 4];
    __syncthreads();

    const int member = threadIdx.x / COLUMNS, column = first + threadIdx.x % COLUMNS;
    if (member >= size || column >= p.n) return;
    float h[PARTS];
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      h[part] = p.bias ? widen(narrow<T>(widen(p.bias[(i64(expert) * PARTS + part) * p.n + column]))) : 0.f;
#pragma unroll
      for (int w = 0; w < WARPS; ++w) h[part] += partial[w][part][member][column - first];
    }
    const float value = Activation::template at<T>(h[0]).value;
    p.out[i64(members[member]) * p.n + column] = narrow<T>(GATED ? value * h[PARTS - 1] : value);
  }
};
