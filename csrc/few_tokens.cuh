// One projection of the experts for a handful of tokens, where reading the weights is all that takes time.
//
// out[r] = activation(weight[e] @ x[r / top_k] + lora_b[e] @ lora_a[r] + bias[e]), where e = index[r], for R <= THREADS
// assignments in their own order. weight (E, PARTS * n, depth), with depth a multiple of 8, holds numbers or is packed.
// Float32 weights are rounded to T on the way in, so that autocast needs no copy of them.
//
// Nothing is sorted. Block (c, r) makes COLUMNS outputs. It works only if assignment r opens a group of its expert's
// assignments, and then serves that whole group, so each chosen expert is read once for up to GROUP tokens. Weights go
// from global memory straight into the tensor cores' A operand: a sum may take its terms in any order, so a thread's
// eight neighbouring numbers serve as they lie.
#pragma once
#include "activations.cuh"
#include "packing.cuh"

template <class T, class From> inline uint4 load_as(const From* from, bool wanted) {
  if (!wanted) return {};
  if constexpr (SAME<From, T>) return *reinterpret_cast<const uint4*>(from);
  else return Floats<8>::load(from).template packed<T>();
}

// Four lanes share 128 terms of a row. These say which 8 a lane's i-th chunk holds, and read all its four.
template <class Stored> struct PlainRow {
  static int term(int i) { return RUN * i + lane_id() % 4 * 8; }

  template <class T> static void read(Run& run, const PackedMatrix& from, i64 expert, int row, int start) {
    const Stored* const terms =
        reinterpret_cast<const Stored*>(from.codes) + ((expert * from.height + row) * from.width + start);
#pragma unroll
    for (int i = 0; i < 4; ++i) run[i] = load_as<T>(terms + term(i), start + term(i) < from.width);
  }
};

template <class Format> struct PackedRow {
  static int term(int i) { return lane_id() % 4 * RUN + 8 * i; }

  template <class T> static void read(Run& run, const PackedMatrix& from, int expert, int row, int start) {
    const int column = start + term(0);
    Format coded;
    coded.load(Format::Address::of(from, expert, row, column), column < from.width);
    coded.template decode<T>(run);
  }
};

template <class T, class In, class Row, class Bias, class Factor, class Index, class Activation> struct FewTokens {
  struct Params {
    const In* x;
    PackedMatrix weight;
    const Bias* bias;  // or null
    const T* lora_a;   // (R, rank)
    const Factor* lora_b;
    i64 expert_stride, rank_stride, column_stride;  // of lora_b
    const Index* index;
    T* out;
    int* rows;  // for Gather: r, or -1 where skipped
    int size, top_k, experts, n;
    int stacked;  // 1, or 0 if all the experts share one weight
    int rank;
    float lora_scale;
  };
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 2, WARPS = THREADS / 32, COLUMNS = 16, GROUP = 16;
  static constexpr int PARTS = Activation::PARTS;
  static_assert(COLUMNS * GROUP == THREADS, "each thread finishes one output");

  // Which of an expert's rows gives this part of an output.
  static int weight_row(const Params& p, int column, int part) {
    return Activation::INTERLEAVED ? 2 * column + part : part * p.n + column;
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

  // What the bias and the adapter add to one number of an assignment's pre-activation.
  static float offset(const Params& p, int assignment, i64 expert, int row) {
    const Factor* const factor = p.lora_b + expert * p.expert_stride + row * p.column_stride;
    float sum = 0.f;
#pragma unroll 8
    for (int i = 0; i < p.rank; ++i) sum += widen(p.lora_a[assignment * p.rank + i]) * widen(factor[i * p.rank_stride]);
    return sum * p.lora_scale + (p.bias ? widen(narrow<T>(widen(p.bias[expert * p.weight.height + row]))) : 0.f);
  }

  static void run(const Params& p) {
    __shared__ int members[GROUP];
    __shared__ float partial[WARPS][PARTS][GROUP][COLUMNS + 1];
    grid_dependency_sync();
    const Index expert = p.index[blockIdx.y];
    const bool skipped = expert < 0 || expert >= p.experts;
    if (blockIdx.x == 0 && threadIdx.x == 0) p.rows[blockIdx.y] = skipped ? -1 : int(blockIdx.y);
    const int size = skipped ? 0 : find_group(p, expert, members);
    if (size == 0) return;

    const int warp = threadIdx.x / 32, group = lane_id() / 4, quad = lane_id() % 4, first = blockIdx.x * COLUMNS;
    const int depth = p.weight.width;
    float sums[PARTS][2][4] = {};
    for (int start = 4 * RUN * warp; start < depth; start += 4 * RUN * WARPS) {
      Run w[PARTS][2];
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int row = weight_row(p, min(first + group + 8 * half, p.n - 1), part);
          Row::template read<T>(w[part][half], p.weight, expert * p.stacked, row, start);
        }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (8 * half >= size) break;
        const In* const x = p.x + i64(members[min(group + 8 * half, size - 1)] / p.top_k) * depth;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int at = start + Row::term(i);
          const uint4 b = load_as<T>(x + at, at < depth);
#pragma unroll
          for (int part = 0; part < PARTS; ++part) {
            const uint4 upper = w[part][0][i], lower = w[part][1][i];
            mma<T>(sums[part][half], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
            mma<T>(sums[part][half], {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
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
      h[part] = offset(p, members[member], expert, weight_row(p, column, part));
#pragma unroll
      for (int w = 0; w < WARPS; ++w) h[part] += partial[w][part][member][column - first];
    }
    p.out[i64(members[member]) * p.n + column] = narrow<T>(Activation::template at<T>(h[0], h[PARTS - 1]).value);
  }
};
