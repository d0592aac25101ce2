// Packed weights on their way from global to shared memory, on Hopper.
//
// Decoding is bound by the integer pipes, which one warp to a scheduler cannot fill. So it falls to the eight warps
// that multiply: each decodes its share of the next step while the tensor cores work on this one.
#pragma once
#include "gemm/sm90_producer.cuh"

template <class Op, class Format = typename Op::Packing> struct Decoder {
  static_assert(Op::M_BOXES == 1 && Op::N_BOXES == 4);
  const GemmParams& p;
  const Tile& tile;
  int group;
  Format next[2];  // a thread takes one run of each of its warpgroup's two boxes

  static int row() { return threadIdx.x % 128 / 2; }
  static int half() { return threadIdx.x % 2; }

  Decoder(const GemmParams& p, const Tile& tile, int group) : p(p), tile(tile), group(group) { fetch(0); }

  void fetch(int step) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Box box = Op::b_box(p, tile, step, 2 * group + i);
      box.row += row(), box.column += half() * RUN;
      const bool held = box.row < box.row_end && box.column < p.packed.width;
      next[i] = held ? Format::load(p.packed, tile.expert, box.row, box.column) : Format{};
    }
  }

  // The fence waits for loads in flight, so those of the next step start before this one is decoded.
  void fill(Pipeline<Op> pipeline, int step) {
    const Format runs[2] = {next[0], next[1]};
    fetch(step + 1);
    pipeline.acquire();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Run run;
      runs[i].template decode<typename Op::Number>(run);
#pragma unroll
      for (int chunk = 0; chunk < 4; ++chunk)
        store_shared(pipeline.b(2 * group + i) + swizzled(row(), 4 * half() + chunk), run[chunk]);
    }
    pipeline.publish();
  }
};

template <class Op> struct Decoder<Op, Unpacked> {
  Decoder(const GemmParams&, const Tile&, int) {}
  void fill(Pipeline<Op>, int) {}
};
