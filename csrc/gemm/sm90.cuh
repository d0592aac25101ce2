// Runs an operation (operations.cuh) on Hopper: persistent blocks in clusters of two, three warpgroups each.
//
// One warpgroup loads boxes into a ring of stages: by TMA, or by cp.async where rows are gathered. Two multiply with
// wgmma and finish the sums. With SLABS = 1 they split each tile, which takes the least loading per product. With
// SLABS = 2 they take whole tiles in turn, so that one finishes its sums while the other has the tensor cores.
// Partner blocks keep in step: a stage is refilled when both have done with it, since either may load B for the two.
#pragma once
#include "gemm/operations.cuh"
#include "gemm/sm90_ptx.cuh"

template <class Op> struct Sm90 {
  using Params = GemmParams;
  static constexpr int THREADS = 384, BLOCKS_PER_SM = 1;
  static constexpr bool IN_TURN = Op::SLABS == 2;

  // Shared memory holds 28 boxes, then the barriers. Each multiplying warpgroup gets four boxes for what it writes, or
  // two if the widest tile then gains a fourth stage. The stages take the rest.
  static constexpr int BARRIERS = 28 * BOX_BYTES, OUTGOING = Op::PIECES == 4 && Op::OUTPUTS <= 2 ? 2 : 4;
  static constexpr int RING_BYTES = BARRIERS - 2 * OUTGOING * BOX_BYTES;
  static constexpr int STAGE_BYTES = (2 + Op::PIECES) * BOX_BYTES, STAGES = RING_BYTES / STAGE_BYTES;
  static constexpr int LOADING_REGISTERS = Op::GATHERS ? 56 : 40;  // of the 168 that each thread starts with
  static constexpr int SINK_SYNC = 1, TURN_SYNC = 3;  // ids of named barriers, one for each of the two warpgroups

  struct Ring {
    int stage = 0;
    u32 phase = 0;

    u32 a(int slab) const { return shared_address(dynamic_shared) + stage * STAGE_BYTES + slab * BOX_BYTES; }
    u32 b(int piece) const { return a(2 + piece); }
    Barrier filled() const { return {shared_address(dynamic_shared) + BARRIERS + 16 * stage}; }
    Barrier emptied() const { return {filled().address + 8}; }

    void advance() {
      if (++stage == STAGES) stage = 0, phase ^= 1;
    }

    void skip(u32 steps) {
      phase ^= (stage + steps) / STAGES % 2;
      stage = (stage + steps) % STAGES;
    }
  };

  // Writes boxes through shared memory, so that TMA stores one set while the warpgroup makes the next.
  struct Sink {
    static constexpr int SETS = OUTGOING / Op::OUTPUTS;
    const Params& p;
    int group;
    u32 set = 0;
    Box box;

    u32 staged(int output) const {
      return shared_address(dynamic_shared) + RING_BYTES + (group * OUTGOING + set * Op::OUTPUTS + output) * BOX_BYTES;
    }

    void open(Box next) {
      box = next, set = (set + 1) % SETS;
      if (threadIdx.x % 128 == 0) await_tma_reads<SETS - 1>();
      sync_threads(SINK_SYNC + group, 128);
    }

    template <bool FLIPPED = false> void put(int output, int first_pair, const u32* words) {
      const int lane = lane_id();
      const int down = threadIdx.x % 128 / 32 * 2 + lane / 8 % 2, across = first_pair / 2 + lane / 16;  // in 8 x 8s
      const u32 row = FLIPPED ? swizzled(8 * across + lane % 8, down) : swizzled(8 * down + lane % 8, across);
      store_matrices<FLIPPED>(staged(output) + row, words);
    }

    void close() {
      show_shared_to_tma();
      sync_threads(SINK_SYNC + group, 128);
      if (threadIdx.x % 128 != 0) return;
#pragma unroll
      for (int output = 0; output < Op::OUTPUTS; ++output) tma_store(p.out[output], box, staged(output));
      commit_tma_stores();
    }
  };

  static void load(const Params& p) {
    const bool first_warp = __shfl_sync(WHOLE_WARP, threadIdx.x % 128 < 32, 0);
    if (!Op::GATHERS && !first_warp) return;
    typename Op::Schedule schedule;
    Ring ring;
    while (const Tile tile = schedule.next(p)) {
      BoxCopy copy[2];
      for (int step = 0, steps = tile.steps(); step < steps; ++step, ring.advance()) {
        if (Op::GATHERS && (Op::A_TRANSPOSED || step == 0)) {
          copy[0].find_rows(Op::a_box(p, tile, step, 0), p.tokens);
          if constexpr (!Op::A_TRANSPOSED) copy[1].find_rows(Op::a_box(p, tile, step, 1), p.tokens);
        }
        ring.emptied().wait(ring.phase ^ 1);
        if constexpr (Op::GATHERS) {
#pragma unroll
          for (int slab = 0; slab < 2; ++slab)
            copy[Op::A_TRANSPOSED ? 0 : slab].start(ring.a(slab), p.a, Op::a_box(p, tile, step, slab));
          ring.filled().arrive_after_copies();
        }
        if (first_warp && elected()) {
          const int slabs = Op::GATHERS ? 0 : tile.slabs();
          ring.filled().arrive_expecting((slabs + Op::PIECES) * BOX_BYTES);
#pragma unroll
          for (int piece = 0; piece < Op::PIECES; ++piece) {
            const Box box = Op::b_box(p, tile, step, piece);
            if (!tile.shares_b) tma_load(ring.b(piece), p.b, box, ring.filled());
            else if (piece % 2 == blockIdx.x % 2) tma_load_for_both(ring.b(piece), p.b, box, ring.filled());
          }
#pragma unroll
          for (int slab = 0; slab < 2; ++slab)
            if (slab < slabs) tma_load(ring.a(slab), p.a, Op::a_box(p, tile, step, slab), ring.filled());
        }
      }
    }
    // The partner still signals this block's barriers, so its shared memory must outlast that.
    for (int i = 0; i < STAGES; ++i, ring.advance()) ring.emptied().wait(ring.phase ^ 1);
  }

  static void release(Barrier emptied) {
    if (lane_id() < 2) emptied.arrive_in(lane_id());
  }

  // Makes the first SLABS boxes of A, of those that this warpgroup holds, into results. Rows past an expert's end thus
  // cost no products. `meanwhile` runs in the shadow of the last ones.
  template <int SLABS, class Meanwhile>
  static void make_tile(const Params& p, const Tile& tile, Ring& ring, Sink& sink, Meanwhile meanwhile) {
    const int group = sink.group;
    Op op(p, tile);
    // wgmma could ignore what these hold at first, but the compiler would not know, and would never free them.
    Sums sums[SLABS][Op::PIECES] = {};
    pin(sums);
    Barrier previous;
    if (IN_TURN) sync_threads(TURN_SYNC + group, 256);
    for (int step = 0, steps = tile.steps(); step < steps; ++step, ring.advance()) {
      ring.filled().wait(ring.phase);
      wgmma_begin();
#pragma unroll
      for (int slice = 0; slice < BOX / 16; ++slice)
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab)
          wgmma<typename Op::Number, Op::A_TRANSPOSED, Op::B_TRANSPOSED>(
              sums[slab], describe<Op::A_TRANSPOSED>(ring.a(IN_TURN ? slab : group), slice),
              describe<Op::B_TRANSPOSED>(ring.b(0), slice));
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) release(previous);
      previous = ring.emptied();
    }
    meanwhile();
    wgmma_wait<0>();
    release(previous);
    pin(sums);
    op.finish(p, tile, sums, sink);
  }

  static void multiply(const Params& p, int group) {
    typename Op::Schedule schedule;
    Ring ring;
    Sink sink{p, group};
    const auto own_next = [&](bool after_other) {
      Tile tile = schedule.next(p);
      if (IN_TURN && after_other && tile) ring.skip(tile.steps()), tile = schedule.next(p);
      if (!IN_TURN) tile.m += group * BOX;
      return tile;
    };
    const auto pass_turn = [&] { signal_threads(TURN_SYNC + 1 - group, 256); };
    if (IN_TURN && group == 1) pass_turn();

    for (Tile tile = own_next(group == 1), next; tile; tile = next) {
      if constexpr (IN_TURN) {
        if (tile.slabs() == 2) make_tile<2>(p, tile, ring, sink, pass_turn);
        else make_tile<1>(p, tile, ring, sink, pass_turn);
        next = own_next(true);
      } else if (tile.slabs()) {
        make_tile<1>(p, tile, ring, sink, [&] { next = own_next(true); });
      } else {
        for (int step = 0; step < tile.steps(); ++step, ring.advance()) {
          ring.filled().wait(ring.phase);
          release(ring.emptied());
        }
        next = own_next(true);
      }
    }
    if (threadIdx.x % 128 == 0) await_tma_stores();
  }

  static void run(const Params& p) {
    if (threadIdx.x < STAGES) {
      const Ring ring{int(threadIdx.x)};
      ring.filled().init(Op::GATHERS ? 1 + 128 : 1);
      ring.emptied().init(2 * (IN_TURN ? 4 : 8));  // the warps that read a stage, in both blocks
    }
    __syncthreads();
    publish_barriers_to_cluster();
    // An independent GEMM fills the multiprocessors that the one before leaves idle. It waits at its end instead, so
    // that whatever waits for it has waited for both.
    if (!p.independent) await_previous_kernel();
    admit_next_kernel();

    const int group = __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0);
    if (group == 2) {
      shrink_registers<LOADING_REGISTERS>();
      load(p);
      if (p.independent) await_previous_kernel();
    } else {
      grow_registers<(3 * 168 - LOADING_REGISTERS) / 2>();
      multiply(p, group);
    }
  }
};
