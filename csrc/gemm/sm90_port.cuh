// How an epilogue reaches global memory on Hopper: through a warpgroup's own boxes of shared memory, which TMA empties
// and fills while the warpgroup computes.
#pragma once
#include "gemm/sm90_producer.cuh"

template <class Op> struct Sm90Port {
  using Stages = Pipeline<Op>;
  static constexpr int SETS = (Stages::PORT_BOXES - Op::INPUTS) / Op::OUTPUTS;
  static constexpr int SYNC = 1;  // the id of the first consumer's named barrier

  const GemmParams& p;
  int group;
  u32 set = 0, phase = 0;

  static bool leads() { return threadIdx.x % 128 == 0; }
  void sync() const { sync_threads(SYNC + group, 128); }
  auto* box(int i) const { return dynamic_shared + Stages::BYTES + (group * Stages::PORT_BOXES + i) * BOX_BYTES; }
  Barrier loaded() const { return {shared_address(dynamic_shared) + Stages::PORT_BARRIERS + 8 * group}; }

  // There is room for one request, which is free again once it has been read.
  void request(Box wanted) const {
    if (!leads()) return;
    const Saved<Op::INPUTS> saved(p, wanted);
    loaded().arrive_expecting(saved.bytes());
    if (saved.bytes()) bulk_load(shared_address(box(0)), saved.start, saved.bytes(), loaded());
  }

  template <int PARTS> void read(Box requested, Fragment (&h)[PARTS]) {
    loaded().wait(phase);
    phase ^= 1;
    Saved<PARTS>(p, requested).load(reinterpret_cast<const uint4*>(box(0)), h);
    sync();
  }

  template <bool FLIPPED> void write(Box to, const Fragment (&fragments)[Op::OUTPUTS]) {
    set = (set + 1) % SETS;
    const u32 staged = shared_address(box(Op::INPUTS + set * Op::OUTPUTS));
    const int lane = lane_id();
    if (leads()) await_tma_reads<SETS - 1>();
    sync();
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair += 4) {
      const int down = threadIdx.x % 128 / 32 * 2 + lane / 8 % 2, across = pair / 2 + lane / 16;  // in 8 x 8s
      const u32 row = FLIPPED ? swizzled(8 * across + lane % 8, down) : swizzled(8 * down + lane % 8, across);
#pragma unroll
      for (int output = 0; output < Op::OUTPUTS; ++output)
        store_matrices<FLIPPED>(staged + output * BOX_BYTES + row, fragments[output] + pair);
    }
    fence_async_proxy();
    sync();
    if (!leads()) return;
#pragma unroll
    for (int output = 0; output < Op::OUTPUTS; ++output)
      tma_store(p.out[output], Op::output_box(to, output), staged + output * BOX_BYTES);
    commit_tma_stores();
  }
};
