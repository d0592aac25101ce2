// The pipeline of Hopper's GEMMs, and the warpgroup that fills it.
//
// TMA brings what it can. Rows in token order are gathered by cp.async, and packed weights are decoded on their way
// from global to shared memory. Where partner blocks need the same boxes of B, each provides half of them to both.
#pragma once
#include "gemm/operations.cuh"
#include "gemm/sm90_ptx.cuh"

// Shared memory holds 28 boxes, then the barriers. Each consumer stages its results in four boxes, or in two if the
// widest tile then gains a fourth stage. The stages take the rest.
template <class Op> struct Pipeline {
  static constexpr int BARRIERS = 28 * BOX_BYTES, OUTGOING = Op::N_BOXES == 4 && Op::OUTPUTS <= 2 ? 2 : 4;
  static constexpr int BYTES = BARRIERS - 2 * OUTGOING * BOX_BYTES;
  static constexpr int STAGE_BYTES = (2 + Op::N_BOXES) * BOX_BYTES, STAGES = BYTES / STAGE_BYTES;

  int stage = 0;
  u32 phase = 0;

  u32 a(int i) const { return shared_address(dynamic_shared) + stage * STAGE_BYTES + i * BOX_BYTES; }
  u32 b(int j) const { return a(2 + j); }
  Barrier full() const { return {shared_address(dynamic_shared) + BARRIERS + 16 * stage}; }
  Barrier empty() const { return {full().address + 8}; }

  void acquire() const { empty().wait(phase ^ 1); }

  void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }

  void skip(u32 steps) {
    phase ^= (stage + steps) / STAGES % 2;
    stage = (stage + steps) % STAGES;
  }
};

template <class Op> struct Producer {
  static_assert(!(Op::GATHERS && Op::PACKED));
  // Beside the thread that starts TMA: each warp that decodes a stage, or the one that gathers it.
  static constexpr int ARRIVALS = 1 + (Op::PACKED ? 4 : Op::GATHERS ? 1 : 0);
  static constexpr int REGISTERS = Op::PACKED ? 88 : Op::GATHERS ? 56 : 40;  // of the 168 that each thread starts with

  const GemmParams& p;
  int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32 % 4, 0);
  Pipeline<Op> pipeline;

  // A gathering warp fills whole stages, always the same ones. Otherwise the first warp starts all TMA.
  bool leads() const { return warp == (Op::GATHERS ? pipeline.stage % 4 : 0); }

  void load_a(const Matrix& from, const Tile& tile, int step) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (i < tile.boxes()) tma_load(pipeline.a(i), from, Op::a_box(p, tile, step, i), pipeline.full());
  }

  void load_b(const Matrix& from, const Tile& tile, Box box, int j) const {
    if (!tile.shares_b) tma_load(pipeline.b(j), from, box, pipeline.full());
    else if (j % 2 == blockIdx.x % 2) tma_multicast(pipeline.b(j), from, box, pipeline.full());
  }

  void start_tma(const Tile& tile, int step) const {
    if (!elected()) return;
    pipeline.full().arrive_expecting(((Op::GATHERS ? 0 : tile.boxes()) + Op::N_BOXES) * BOX_BYTES);
#pragma unroll
    for (int j = 0; j < Op::N_BOXES; ++j) load_b(p.b, tile, Op::b_box(p, tile, step, j), j);
    if constexpr (!Op::GATHERS) load_a(p.a, tile, step);
  }

  void copy_tile(const Tile& tile) {
    for (int step = 0, steps = tile.steps(); step < steps; ++step, pipeline.advance()) {
      pipeline.acquire();
      start_tma(tile, step);
    }
  }

  // Each lane looks up one row in 32, and they pass these round.
  void gather_tile(const Tile& tile) {
    constexpr int ROWS = Op::A_TRANSPOSED ? BOX : 2 * BOX;
    constexpr u32 NONE = ~0u;
    u32 starts[ROWS / 32];  // in chunks of 16 bytes
    const auto look_up = [&](Box box) {
#pragma unroll
      for (int i = 0; i < ROWS / 32; ++i) {
        const int row = box.row + 32 * i + lane_id();
        starts[i] = row < box.row_end ? u32(p.tokens[row]) * (u32(p.a.stride) / 8) : NONE;
      }
    };
    if constexpr (!Op::A_TRANSPOSED) look_up(Op::a_box(p, tile, 0, 0));
    for (int step = 0, steps = tile.steps(); step < steps; ++step, pipeline.advance()) {
      if (!leads()) continue;
      const Box box = Op::a_box(p, tile, step, 0);
      if constexpr (Op::A_TRANSPOSED) look_up(box);
      pipeline.acquire();
      start_tma(tile, step);
      const int column = box.column + lane_id() % 8 * 8;
      const uint4* const from = p.a.template at<uint4>(0, column / 8);
#pragma unroll
      for (int i = 0; i < ROWS / 4; ++i) {
        const int row = 4 * i + lane_id() / 8;
        const u32 start = __shfl_sync(WHOLE_WARP, starts[i / 8], row % 32);
        const u32 to = pipeline.a(0) + i / 2 * 8 * ROW_BYTES + swizzled(row % 8, lane_id() % 8);
#pragma unroll
        for (int j = 0; j < 2 * BOX / ROWS; ++j)
          cp_async(to + j * BOX_BYTES, from + start + j * 8, start != NONE && column + j * BOX < p.a.width);
      }
      cp_async_commit();
      cp_async_wait<0>();
      publish();
    }
  }

  // wgmma and TMA read shared memory through the async proxy, which sees a thread's writes only after its fence.
  void publish() const {
    fence_async_proxy();
    __syncwarp();
    if (elected()) pipeline.full().arrive();
  }

  // A thread decodes one run of each box. A round takes every other box of a step: both rounds fall to a block on its
  // own, and one to each of two partners. The fence waits for loads in flight, so those start a whole round ahead.
  void decode_tile(const Tile& tile) {
    using Format = typename Op::Packing;
    constexpr int BOXES = (Op::N_BOXES + 1) / 2, PREFETCHED = 4;
    const int row = threadIdx.x % 128 / 2, half = threadIdx.x % 2, rounds = 2 * tile.steps();
    const int first = tile.shares_b ? blockIdx.x % 2 : 0, stride = tile.shares_b ? 2 : 1;
    Format next[BOXES];
    const auto fetch = [&](int round) {
#pragma unroll
      for (int i = 0; i < BOXES; ++i) {
        const int j = 2 * i + round % 2;
        const Box box = Op::b_box(p, tile, round / 2, j), later = Op::b_box(p, tile, round / 2 + PREFETCHED, j);
        const auto holds = [&](Box box) {
          return j < Op::N_BOXES && box.row + row < box.row_end && box.column + half * RUN < p.packed.width;
        };
        next[i] = holds(box) ? Format::load(p.packed, tile.expert, box.row + row, box.column + half * RUN) : Format{};
        if (holds(later) && !half) prefetch_to_l2(p.packed.template at<Format::BITS>(later.row + row, later.column));
      }
    };
    fetch(first);
    for (int round = first; round < rounds; round += stride) {
      Format runs[BOXES];
#pragma unroll
      for (int i = 0; i < BOXES; ++i) runs[i] = next[i];
      fetch(round + stride);
      const int parity = round % 2;
      if (parity == first) {
        pipeline.acquire();
        if (leads() && elected()) {
          const int from_partner = tile.shares_b ? (Op::N_BOXES + parity) / 2 : 0;
          pipeline.full().arrive_expecting((tile.boxes() + from_partner) * BOX_BYTES);
          load_a(p.a, tile, round / 2);
        }
      }
#pragma unroll
      for (int i = 0; i < BOXES; ++i) {
        if (2 * i + parity >= Op::N_BOXES) break;
        Run run;
        runs[i].template decode<typename Op::Number>(run);
#pragma unroll
        for (int chunk = 0; chunk < 4; ++chunk)
          store_shared(pipeline.b(2 * i + parity) + swizzled(row, 4 * half + chunk), run[chunk]);
      }
      if (parity + stride < 2) continue;
      publish();
      if (tile.shares_b && elected()) {
#pragma unroll
        for (int i = 0; i < BOXES; ++i)
          if (2 * i + parity < Op::N_BOXES)
            copy_to_partner(pipeline.b(2 * i + parity) + warp * BOX_BYTES / 4, BOX_BYTES / 4, pipeline.full());
      }
      pipeline.advance();
    }
  }

  void copy_lora(const Tile& tile) {
#pragma unroll 1
    for (int step = 0; step < Op::LORA_STEPS; ++step, pipeline.advance()) {
      if (!leads()) {
        if (Op::PACKED) pipeline.acquire();
        continue;
      }
      pipeline.acquire();
      if (!elected()) continue;
      pipeline.full().arrive_expecting((tile.boxes() + Op::N_BOXES) * BOX_BYTES);
#pragma unroll
      for (int j = 0; j < Op::N_BOXES; ++j) load_b(p.lora_b, tile, Op::lora_box(p, tile, step, j), j);
      load_a(p.lora_a, tile, step);
      if constexpr (ARRIVALS > 1) pipeline.full().arrive(ARRIVALS - 1);
    }
  }

  void run() {
    if (ARRIVALS == 1 && warp > 0) return;
    typename Op::template Schedule<Op::COLUMNS> schedule;
    while (const Tile tile = schedule.next(p)) {
      if constexpr (Op::PACKED) decode_tile(tile);
      else if constexpr (Op::GATHERS) gather_tile(tile);
      else copy_tile(tile);
      if constexpr (Op::LORA_STEPS > 0) copy_lora(tile);
    }
    // The partner still signals this block's barriers, so its shared memory must outlast that.
    for (int i = 0; i < pipeline.STAGES; ++i, pipeline.advance())
      if (leads()) pipeline.acquire();
  }
};
