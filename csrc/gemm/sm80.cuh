// Runs an operation (operations.cuh) on any GPU from Ampere on: cp.async, ldmatrix and mma.sync.
//
// One block fills a multiprocessor, with as many STAGES as its shared memory holds. Its two warpgroups take
// neighbouring tiles, and share their boxes of A. Each warp owns 16 rows of both, as under wgmma, so the operations
// serve unchanged.
#pragma once
#include "gemm/operations.cuh"

template <class Op, int STAGES> struct Sm80 {
  using Params = GemmParams;
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1, N_BOXES = Op::N_BOXES;
  static_assert(Op::M_BOXES == 2 && N_BOXES <= 2 && !Op::PACKED);

  static int group() { return threadIdx.x / 128; }
  static u32 a(int stage, int i) {
    return shared_address(dynamic_shared) + ((2 + 2 * N_BOXES) * stage + i) * BOX_BYTES;
  }
  static u32 b(int stage, int j) { return a(stage, 2 + group() * N_BOXES + j); }

  // Writes boxes straight from registers. Four lanes trade pairs until each has a whole row of one 8 x 8 matrix.
  struct Store {
    const Params& p;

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

    template <bool FLIPPED> void write(Box whole, const Fragment (&fragments)[Op::OUTPUTS]) const {
#pragma unroll
      for (int output = 0; output < Op::OUTPUTS; ++output)
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair += 4) {
          const u32* const w = fragments[output] + pair;
          const uint4 chunk =
              FLIPPED ? trade(flip(w[0]), flip(w[1]), flip(w[2]), flip(w[3])) : trade(w[0], w[1], w[2], w[3]);
          const int down = threadIdx.x % 128 / 32 * 16 + lane_id() % 2 * 8, across = 4 * pair + lane_id() / 2 % 2 * 8;
          const Box box = Op::output_box(whole, output);
          const int row = box.row + (FLIPPED ? across : down) + lane_id() / 4;
          const int column = box.column + (FLIPPED ? down : across);
          const Matrix& to = p.out[output];
          if (row < box.row_end && column < to.width) *reinterpret_cast<uint4*>(to.at<short>(row, column)) = chunk;
        }
    }
  };

  // A warpgroup loads its own boxes of B, and one of A. It does so a box at a time, between the products.
  struct Loader {
    const Params& p;
    Tile tile;
    BoxCopy rows;

    void find_rows(int step) { rows = {Op::a_box(p, tile, step, group()), Op::GATHERS ? p.tokens : nullptr}; }

    static void copy(u32 to, const Matrix& from, Box box) { BoxCopy(box).start(to, from, box); }

    // Boxes 0 .. N_BOXES - 1 are B's, and the next is A's.
    void load(int step, int stage, int box) {
      const int lora_step = step - tile.steps();
      if (lora_step < 0) {
        if (box < N_BOXES) copy(b(stage, box), p.b, Op::b_box(p, tile, step, box));
        if (box == N_BOXES) rows.start(a(stage, group()), p.a, Op::a_box(p, tile, step, group()));
        if (box == N_BOXES && Op::A_TRANSPOSED) find_rows(step + 1);
      } else if constexpr (Op::LORA_STEPS > 0) {
        const bool left = lora_step < Op::LORA_STEPS;
        if (left && box < N_BOXES) copy(b(stage, box), p.lora_b, Op::lora_box(p, tile, lora_step, box));
        if (left && box == N_BOXES) rows.start(a(stage, group()), p.lora_a, lora_rows(lora_step));
      }
      if (box == N_BOXES) cp_async_commit();
    }

    Box lora_rows(int step) {
      const Box box = Op::a_box(p, tile, step, group());
      rows = box;
      return box;
    }

    template <class Schedule> void start_next(Schedule& schedule) {
      do tile = schedule.next(p);
      while (tile && !tile.m_end);
      if (!tile) return;
      tile.n += group() * Op::COLUMNS;
      find_rows(0);
#pragma unroll 1
      for (int step = 0; step < STAGES - 1; ++step)
#pragma unroll
        for (int box = 0; box <= N_BOXES; ++box) load(step, step, box);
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

  // Multiplies the first `slices` of a step, and meanwhile loads the stage that the step before has freed.
  template <bool B_TRANSPOSED>
  static void multiply(Accumulator (&sums)[2][N_BOXES], Loader& loader, u32 step, int slices) {
    const int stage = step % STAGES;
    cp_async_wait<STAGES - 2>();
    __syncthreads();
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      if (slice < slices) {
        u32 left[2][4], right[4];
#pragma unroll
        for (int i = 0; i < 2; ++i)
          read<Op::A_TRANSPOSED, true>(left[i], a(stage, i), threadIdx.x % 128 / 32 * 16, slice * SLICE);
#pragma unroll
        for (int n = 0; n < N_BOXES * BOX; n += 16) {
          read<B_TRANSPOSED, false>(right, b(stage, n / BOX), n % BOX, slice * SLICE);
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            float* const d = sums[i][n / BOX] + n % BOX / 2;
            mma<typename Op::Number>(d, left[i], right[0], right[1]);
            mma<typename Op::Number>(d + 4, left[i], right[2], right[3]);
          }
        }
      }
      loader.load(step + STAGES - 1, stage ? stage - 1 : STAGES - 1, slice);
    }
  }

  static void run(const Params& p) {
    grid_dependency_sync();
    typename Op::template Schedule<2 * Op::COLUMNS> schedule;
    Store store{p};
    Loader loader{p};
    loader.start_next(schedule);
    while (const Tile tile = loader.tile) {
      Accumulator sums[2][N_BOXES] = {};
      for (int step = 0; step < tile.steps(); ++step) multiply<Op::B_TRANSPOSED>(sums, loader, step, SLICES);
#pragma unroll
      for (int step = 0; step < Op::LORA_STEPS; ++step)
        multiply<true>(sums, loader, tile.steps() + step, Op::LORA_SLICES - step * SLICES);
      __syncthreads();  // no warp still reads a stage, so the next tile can load during this one's epilogue
      loader.start_next(schedule);
      if (tile.n < p.n) Op(p, tile).epilogue(p, tile, sums, store);
    }
  }
};
