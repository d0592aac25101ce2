// Many copies in one launch, for the values that enter and leave a CUDA graph.
#pragma once
#include "common.cuh"

// Each copy has its own blocks, from `first_block` on. The copies must not overlap.
struct Copies {
  static constexpr int MOST = 32;
  struct Copy {
    const char* from;  // or null for zeros
    char* to;
    i64 bytes;
    int first_block;
  };
  struct Params {
    Copy copies[MOST];
    int count;
  };
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 6, IN_FLIGHT = 4, BLOCK_BYTES = THREADS * IN_FLIGHT * 16;

  static void run(const Params& p) {
    const Copy& copy = p.copies[last_at_most(blockIdx.x, p.count, [&](int i) { return p.copies[i].first_block; })];
    const i64 begin = i64(blockIdx.x - copy.first_block) * BLOCK_BYTES;
    const int bytes = min(copy.bytes - begin, i64(BLOCK_BYTES));
    const char* const from = copy.from ? copy.from + begin : nullptr;
    char* const to = copy.to + begin;
    const int vectors = (u64(from) | u64(to)) % 16 ? 0 : bytes / 16;
    grid_dependency_sync();

    uint4 values[IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (const int at = i * THREADS + threadIdx.x; from && at < vectors)
        values[i] = reinterpret_cast<const uint4*>(from)[at];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (const int at = i * THREADS + threadIdx.x; at < vectors) reinterpret_cast<uint4*>(to)[at] = values[i];
    for (int at = 16 * vectors + threadIdx.x; at < bytes; at += THREADS) to[at] = from ? from[at] : 0;
  }
};
