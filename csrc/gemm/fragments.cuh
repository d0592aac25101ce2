// What epilogues do with a box of results while it is in registers.
#pragma once
#include "gemm/operands.cuh"

template <class T> inline void round_to(Fragment& fragment, const Accumulator& sums) {
#pragma unroll
  for (int i = 0; i < PAIRS; ++i) fragment[i] = pack<T>(sums[2 * i], sums[2 * i + 1]);
}

template <class T> inline void widen_to(Accumulator& sums, const Fragment& fragment) {
#pragma unroll
  for (int i = 0; i < PAIRS; ++i) sums[2 * i] = unpack<T>(fragment[i]).x, sums[2 * i + 1] = unpack<T>(fragment[i]).y;
}

// Two neighbouring boxes whose columns alternate between gate and up hold as much as one box of either. The four lanes
// that share a row trade words to get from the one form to the other.
struct Interleaving {
  bool odd = lane_id() % 2, upper = lane_id() & 2;

  static int swap_low_bits(int lane) { return (lane & 28) | (lane & 1) << 1 | (lane & 2) >> 1; }

  // Which of the interleaved words holds pair i's first four columns; its last four are two words on.
  static u32& word(Fragment* boxes, int i, int next) { return boxes[i / 8][i % 8 / 2 * 4 + i % 2 + next]; }

  void separate(Fragment* boxes) const {
    Fragment mixed[2];
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; ++i) mixed[i / PAIRS][i % PAIRS] = boxes[i / PAIRS][i % PAIRS];
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      const u32 first = word(mixed, i, 0), second = word(mixed, i, 2);
      const u32 a = __shfl_sync(WHOLE_WARP, odd ? second : first, swap_low_bits(lane_id()));
      const u32 b = __shfl_sync(WHOLE_WARP, odd ? first : second, swap_low_bits(lane_id()) ^ 1);
      boxes[0][i] = permute(a, b, upper ? 0x1054 : 0x5410), boxes[1][i] = permute(a, b, upper ? 0x3276 : 0x7632);
    }
  }

  void interleave(Fragment* boxes) const {
    Fragment apart[2];
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; ++i) apart[i / PAIRS][i % PAIRS] = boxes[i / PAIRS][i % PAIRS];
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      const u32 gate = apart[0][i], up = apart[1][i];
      const u32 a = __shfl_sync(WHOLE_WARP, permute(gate, up, upper ? 0x7632 : 0x5410), swap_low_bits(lane_id()));
      const u32 b = __shfl_sync(WHOLE_WARP, permute(gate, up, upper ? 0x5410 : 0x7632), swap_low_bits(lane_id() ^ 1));
      word(boxes, i, 0) = odd ? b : a, word(boxes, i, 2) = odd ? a : b;
    }
  }
};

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

  static void store(const GemmParams& p, Box box, int part, const Fragment& h) {
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      const u32* const own = h + q / 2 * 8 + q % 2;
      if (uint4* const to = at(p, box, part, q)) __stcs(to, uint4{own[0], own[2], own[4], own[6]});
    }
  }

  static void load(const GemmParams& p, Box box, Fragment (&h)[PARTS]) {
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

  // The four lanes that share two rows each ask for one quarter's line.
  static void prefetch(const GemmParams& p, Box box) {
    if (const uint4* const from = at(p, box, 0, lane_id() % 4)) prefetch_to_l2(from);
  }
};
