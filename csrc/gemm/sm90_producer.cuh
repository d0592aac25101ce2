// The pipeline of Hopper's GEMMs, and the warpgroup that fills it.
//
// TMA brings what it can. Rows in token order are gathered by cp.async, and packed weights are left to the consumers
// (sm90_decoder.cuh). Where partner blocks need the same boxes of B, each loads half of them for both.
#pragma once
#include "gemm/operations.cuh"
#include "gemm/sm90_ptx.cuh"

// Shared memory holds 28 boxes, then the barriers. Each consumer's port (sm90_port.cuh) has four boxes, or two if the
// widest tile then gains a fourth stage, or more if it needs them. The stages take the rest.
template <class Op> struct Pipeline {
  static constexpr int BARRIERS = 28 * BOX_BYTES, PORT_BARRIERS = BARRIERS + 112, NEEDED = Op::INPUTS + Op::OUTPUTS;
  static constexpr int PORT_BOXES = NEEDED > 4 ? NEEDED : Op::N_BOXES == 4 && NEEDED <= 2 ? 2 : 4;
  static constexpr int BYTES = BARRIERS - 2 * PORT_BOXES * BOX_BYTES;
  static constexpr int STAGE_BYTES = (2 + Op::N_BOXES) * BOX_BYTES, STAGES = BYTES / STAGE_BYTES;

  int stage = 0;
  u32 phase = 0;

  u32 a(int i) const { return shared_address(dynamic_shared) + stage * STAGE_BYTES + i * BOX_BYTES; }
  u32 b(int j) const { return a(2 + j); }
  Barrier full() const { return {shared_address(dynamic_shared) + BARRIERS + 16 * stage}; }
  Barrier empty() const { return {full().address + 8}; }

  void acquire() const { empty().wait(phase ^ 1); }

  // wgmma reads shared memory through the async proxy, which sees a warp's own writes only after its fence.
  void publish() const {
    fence_async_proxy();
    __syncwarp();
    if (elected()) full().arrive();
  }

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
  static constexpr int ARRIVALS = 1 + (Op::PACKED ? 8 : Op::GATHERS ? 1 : 0);
  static constexpr int REGISTERS = Op::PACKED || Op::GATHERS ? 56 : 40;  // of the 168 that each thread starts with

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
      pipeline.publish();
    }
  }

  // Asks for the codes and scales of a tile's next PREFETCHED steps, which then come from L2.
  static constexpr int PREFETCHED = 4;
  void prefetch(const Tile& tile, int step) const {
    using Format = typename Op::Packing;
    constexpr int DOWN = Op::B_TRANSPOSED ? PREFETCHED : Op::N_BOXES, ACROSS = PREFETCHED * Op::N_BOXES / DOWN * BOX;
#pragma unroll 1
    for (int row = lane_id(); row < DOWN * BOX; row += 32) {
      Box box = Op::B_TRANSPOSED ? Op::b_box(p, tile, step + row / BOX, 0) : Op::b_box(p, tile, step, row / BOX);
      if ((box.row += row % BOX) >= box.row_end || box.column >= p.packed.width) continue;
      prefetch_to_l2(Format::scale_at(p.packed, tile.expert, box.row, box.column));
#pragma unroll
      for (int across = 0; across < ACROSS; across += 128 * 8 / Format::BITS)
        if (box.column + across < p.packed.width)
          prefetch_to_l2(p.packed.template at<Format::BITS>(box.row, box.column + across));
    }
  }

  void feed_decoders(const Tile& tile, const Tile& following) {
    for (int step = 0, steps = tile.steps(); step < steps; ++step, pipeline.advance()) {
      pipeline.acquire();
      if (elected()) {
        pipeline.full().arrive_expecting(tile.boxes() * BOX_BYTES);
        load_a(p.a, tile, step);
      }
      if (step % PREFETCHED) continue;
      if (step + PREFETCHED < steps) prefetch(tile, step + PREFETCHED);
      else if (following) prefetch(following, 0);
    }
  }

  void copy_lora(const Tile& tile) {
#pragma unroll 1
    for (int step = 0; step < Op::LORA_STEPS; ++step, pipeline.advance()) {
      if (!leads()) continue;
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
    if (!Op::GATHERS && warp > 0) return;
    typename Op::template Schedule<Op::COLUMNS> schedule;
    [[maybe_unused]] Tile following = Op::PACKED ? schedule.next(p) : Tile{};
    while (const Tile tile = Op::PACKED ? following : schedule.next(p)) {
      if constexpr (Op::PACKED) feed_decoders(tile, following = schedule.next(p));
      else if constexpr (Op::GATHERS) gather_tile(tile);
      else copy_tile(tile);
      if constexpr (Op::LORA_STEPS > 0) copy_lora(tile);
    }
    // The partner still signals this block's barriers, so its shared memory must outlast that.
    for (int i = 0; i < pipeline.STAGES; ++i, pipeline.advance())
      if (leads()) pipeline.acquire();
  }
};
