// How an epilogue reaches global memory on Hopper: through a warpgroup's own boxes of shared memory, which TMA empties
// and fills while the warpgroup computes. Starting a copy holds a warp up, so none starts more than one at a time.
#pragma once
#include "gemm/sm90_producer.cuh"

template <class Op> struct Sm90Port {
  using Stages = Pipeline<Op>;
  static constexpr int SETS = (Stages::PORT_BOXES - Op::INPUTS) / Op::OUTPUTS;
  static constexpr int SYNC = 1;  // the id of the first consumer's named barrier

  const GemmParams& p;
  int group;
  int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32 % 4, 0);
  u32 set = 0, phase = 0;

  void sync() const { sync_threads(SYNC + group, 128); }
  auto* box(int i) const { return dynamic_shared + Stages::BYTES + (group * Stages::PORT_BOXES + i) * BOX_BYTES; }
  static Barrier loaded(int group) { return {shared_address(dynamic_shared) + Stages::PORT_BARRIERS + 8 * group}; }

  // Shared memory holds one request at a time, and is free again once that has been read.
  void request(Box wanted) const {
    if (warp != 3 || lane_id() != 0) return;
    const Saved<Op::INPUTS> saved(p, wanted);
    loaded(group).arrive_expecting(saved.bytes());
    if (saved.bytes()) bulk_load(shared_address(box(0)), saved.start, saved.bytes(), loaded(group));
  }

  template <int PARTS> void read(Box requested, Fragment (&h)[PARTS]) {
    loaded(group).wait(phase);
    phase ^= 1;
    Saved<PARTS>(p, requested).load(reinterpret_cast<const uint4*>(box(0)), h);
    fence_async_proxy();  // or the next request could overtake these loads, which the barrier does not wait for
    sync();
  }

  template <bool FLIPPED> void write(Box to, const Fragment* fragments) {
    const u32 staged = free_boxes();
    const int lane = lane_id();
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair += 4) {
      const int down = threadIdx.x % 128 / 32 * 2 + lane / 8 % 2, across = pair / 2 + lane / 16;  // in 8 x 8s
      const u32 row = FLIPPED ? swizzled(8 * across + lane % 8, down) : swizzled(8 * down + lane % 8, across);
#pragma unroll
      for (int output = 0; output < Op::OUTPUTS; ++output)
        store_matrices<FLIPPED>(staged + output * BOX_BYTES + row, fragments[output] + pair);
    }
    send([&](int output) { tma_store(p.out[output], Op::output_box(to, output), staged + output * BOX_BYTES); });
  }

  // To TMA, a float is two 16-bit numbers.
  template <bool FLIPPED> void write_floats(Box to, const Accumulator& sums) {
    const auto offset = [](int down, int across) {
      const int row = FLIPPED ? across : down, column = FLIPPED ? down : across;
      return column / 32 * BOX_BYTES + swizzled(row, column / 4 % 8) + column % 4 * 4;
    };
    // The swizzle is an exclusive or, so that one register serves all the addresses.
    const u32 staged = free_boxes(), own = staged + offset(pair_row(0), pair_column(0));
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; i += FLIPPED ? 1 : 2) {
      const u32 moved = offset(i / 2 % 2 * 8, i / 4 * 8 + i % 2);
      const u32 address = (own ^ moved % ROW_BYTES) + moved / ROW_BYTES * ROW_BYTES;
      if constexpr (FLIPPED) store_shared(address, sums[i]);
      else store_shared(address, sums[i], sums[i + 1]);
    }
    send([&](int half) {
      tma_store(p.out[0], {to.row, to.row_end, 2 * to.column + half * BOX}, staged + half * BOX_BYTES);
    });
  }

  // Returns the next OUTPUTS boxes, once TMA has emptied them.
  u32 free_boxes() {
    set = (set + 1) % SETS;
    await_tma_reads<SETS - 1>();
    sync();
    return shared_address(box(Op::INPUTS + set * Op::OUTPUTS));
  }

  template <class Store> void send(Store store) const {
    fence_async_proxy();
    sync();
    if (warp >= Op::OUTPUTS || lane_id() != 0) return;
    store(Op::OUTPUTS == 1 ? 0 : warp);
    commit_tma_stores();
  }
};
