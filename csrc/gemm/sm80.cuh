// Runs an operation (operations.cuh) on any GPU from Ampere on: cp.async, ldmatrix and mma.sync.
//
// Four warps take tiles of 128 x 128, through three stages that fill 96 KB of shared memory. Each warp owns 16 rows of
// both boxes of A, as under wgmma, so the operations serve unchanged.
#pragma once
#include "gemm/operations.cuh"

template <class Op> struct Sm80 {
  using Params = GemmParams;
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 2, STAGES = 3;
  static_assert(Op::SLABS == 2 && Op::PIECES == 2);

  static u32 staged(int stage, int box) { return shared_address(dynamic_shared) + (4 * stage + box) * BOX_BYTES; }

  // Writes boxes straight from registers. Four lanes trade pairs until each has a whole row of one 8 x 8 matrix.
  struct Sink {
    const Params& p;
    Box box;

    static uint4 trade(u32 a, u32 b, u32 c, u32 d) {
      const auto swap = [](u32& low, u32& high, int reach) {
        const bool upper = lane_id() & reach;
        const u32 got = __shfl_xor_sync(WHOLE_WARP, upper ? low : high, reach);
        low = upper ? got : low, high = upper ? high : got;
      };
      swap(a, b, 1), swap(c, d, 1), swap(a, c, 2), swap(b, d, 2);
      return {a, b, c, d};
    }

    static u32 flip(u32 word) {
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
      return word;
    }

    void open(Box next) { box = next; }
    void close() {}

    template <bool FLIPPED = false> void put(int output, int first_pair, const u32* w) {
      const uint4 chunk =
          FLIPPED ? trade(flip(w[0]), flip(w[1]), flip(w[2]), flip(w[3])) : trade(w[0], w[1], w[2], w[3]);
      const int down = threadIdx.x / 32 * 16 + lane_id() % 2 * 8, across = 4 * first_pair + lane_id() / 2 % 2 * 8;
      const int row = box.row + (FLIPPED ? across : down) + lane_id() / 4;
      const int column = box.column + (FLIPPED ? down : across);
      const Matrix& to = p.out[output];
      if (row < box.row_end && column < to.width) *reinterpret_cast<uint4*>(to.at<short>(row, column)) = chunk;
    }
  };

  // Reads 16 vectors from `vector` on, and 16 terms from `term` on, as four 8 x 8 matrices. mma.sync wants those of A
  // with the vectors changing first, and those of B with the terms.
  template <bool TRANSPOSED, bool VECTORS_FIRST> static void read(u32 (&words)[4], u32 box, int vector, int term) {
    const int lane = lane_id(), fast = lane / 8 % 2 * 8, slow = lane / 16 * 8;
    vector += VECTORS_FIRST ? fast : slow, term += VECTORS_FIRST ? slow : fast;
    const u32 row = box + (TRANSPOSED ? swizzled(term + lane % 8, vector / 8) : swizzled(vector + lane % 8, term / 8));
#define LDMATRIX(FLIP)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" FLIP ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row))
    if constexpr (TRANSPOSED) LDMATRIX(".trans");
    else LDMATRIX("");
#undef LDMATRIX
  }

  static void multiply(Sums (&sums)[2][2], int stage) {
#pragma unroll
    for (int term = 0; term < BOX; term += 16) {
      u32 a[2][4], b[4];
#pragma unroll
      for (int slab = 0; slab < 2; ++slab)
        read<Op::A_TRANSPOSED, true>(a[slab], staged(stage, slab), threadIdx.x / 32 * 16, term);
#pragma unroll
      for (int n = 0; n < 2 * BOX; n += 16) {
        read<Op::B_TRANSPOSED, false>(b, staged(stage, 2 + n / BOX), n % BOX, term);
#pragma unroll
        for (int slab = 0; slab < 2; ++slab) {
          float* const d = sums[slab][n / BOX] + n % BOX / 2;
          mma<typename Op::Number>(d, a[slab], b[0], b[1]);
          mma<typename Op::Number>(d + 4, a[slab], b[2], b[3]);
        }
      }
    }
  }

  static void run(const Params& p) {
    take_turn();
    typename Op::Schedule schedule;
    Sink sink{p};
    while (const Tile tile = schedule.next(p)) {
      if (tile.m_end == 0) continue;
      const int steps = tile.steps();
      BoxCopy a[2], b;
      const auto find_a = [&](int step) {
#pragma unroll
        for (int slab = 0; slab < 2; ++slab)
          a[slab].find_rows(Op::a_box(p, tile, step, slab), Op::GATHERS ? p.tokens : nullptr);
      };
      const auto load = [&](int step) {
        if (step < steps) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            a[i].start(staged(step % STAGES, i), p.a, Op::a_box(p, tile, step, i));
            b.find_rows(Op::b_box(p, tile, step, i), nullptr);
            b.start(staged(step % STAGES, 2 + i), p.b, Op::b_box(p, tile, step, i));
          }
          if (Op::A_TRANSPOSED) find_a(step + 1);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
      };

      find_a(0);
      __syncthreads();  // no warp still reads the last tile's stages
      for (int step = 0; step < STAGES - 1; ++step) load(step);
      Sums sums[2][2] = {};
      for (int step = 0; step < steps; ++step) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
        load(step + STAGES - 1);
        multiply(sums, step % STAGES);
      }
      Op(p, tile).finish(p, tile, sums, sink);
    }
  }
};
