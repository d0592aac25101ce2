// Quantized weights (E, height, width), laid out as hf_moe/kernels/formats/ describes, and their decoding.
//
// A format's object holds one run of 32 neighbouring weights of a row, with their scales. decode() gives exactly the
// float32 product of each code's value and its scale, rounded to T. Widths are multiples of the run.
#pragma once
#include "common.cuh"

constexpr int RUN = 32;
using Run = uint4[RUN / 8];

struct QuantizedMatrix {
  const unsigned char* codes;
  const void* scales;
  int height, width;
};

template <class Number> inline Number load_read_only(const Number* from) { return __ldg(from); }
inline bf16 load_read_only(const bf16* from) { return {__ldg(&from->bits)}; }

// What most formats share: BITS to a code, and one Scale for each block of BLOCK_ROWS x BLOCK_COLUMNS weights.
template <int BITS_, class Scale, int BLOCK_ROWS, int BLOCK_COLUMNS> struct Coded {
  static constexpr int BITS = BITS_;
  uint4 codes[BITS / 4];
  Scale scale;

  struct Address {
    const unsigned char* codes;
    const Scale* scale;

    static Address of(const QuantizedMatrix& from, u64 expert, u32 row, u32 column) {
      const u64 blocks = u32(ceil_div(from.height, BLOCK_ROWS) * ceil_div(from.width, BLOCK_COLUMNS));
      const Address first = {from.codes + expert * u32(from.height) * (u32(from.width) / (8 / BITS)),
                             static_cast<const Scale*>(from.scales) + expert * blocks};
      return first.moved(from, row, column);
    }

    // The result is right only if the move crosses as many borders of blocks as it would from a block's corner.
    Address moved(const QuantizedMatrix& from, u32 down, u32 across) const {
      const u32 width = from.width, blocks_across = (width + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS;
      return {codes + (down * (width / (8 / BITS)) + across / (8 / BITS)),
              scale + (down / BLOCK_ROWS * blocks_across + across / BLOCK_COLUMNS)};
    }
  };

  // Loads the run, or zeros unless it is `wanted`.
  void load(Address from, bool wanted = true) {
    const uint4* const chunks = reinterpret_cast<const uint4*>(from.codes);
#pragma unroll
    for (int i = 0; i < BITS / 4; ++i) codes[i] = wanted ? __ldg(chunks + i) : uint4{};
    scale = wanted ? load_read_only(from.scale) : Scale{};
  }
};

struct Unquantized {};

// Eight scaled values, with their low and high bytes apart, so that one permute looks up four of either.
template <class T> struct Table {
  u32 low[2], high[2];

  Table(const float (&values)[8], float scale) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float* const four = values + 4 * i;
      const u32 first = pack<T>(four[0] * scale, four[1] * scale), second = pack<T>(four[2] * scale, four[3] * scale);
      low[i] = permute(first, second, 0x6420), high[i] = permute(first, second, 0x7531);
    }
  }

  // Returns the low bytes, and the high ones, for the four indexes in the low nibbles of `indexes`.
  uint2 operator[](u32 indexes) const { return {permute(low[0], low[1], indexes), permute(high[0], high[1], indexes)}; }
};

// Decodes 4-bit codes. `look_up` takes the low three bits of four of them, a byte filled with each one's top bit, and
// which half of the run they are in.
template <bool LOW_NIBBLE_FIRST, class LookUp> inline void decode_nibbles(uint4 codes, Run& run, LookUp look_up) {
  constexpr u32 FIRST = LOW_NIBBLE_FIRST ? 0x5140 : 0x4051, SECOND = FIRST + 0x2222;
  const u32 words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 indexes = words[i] & 0x77777777, raised = words[i] << 4;
    const uint2 a = look_up(indexes, permute(raised, words[i], 0xd9c8), i / 2);
    const uint2 b = look_up(indexes >> 16, permute(raised, words[i], 0xfbea), i / 2);
    run[i] = {permute(a.x, a.y, FIRST), permute(a.x, a.y, SECOND), permute(b.x, b.y, FIRST), permute(b.x, b.y, SECOND)};
  }
}

// Decodes codes that stand for any 16 values: the `lower` eight, and the `upper` eight.
template <bool LOW_NIBBLE_FIRST, class T>
inline void decode_by_tables(uint4 codes, Run& run, const Table<T>& lower, const Table<T>& upper) {
  decode_nibbles<LOW_NIBBLE_FIRST>(codes, run, [&](u32 indexes, u32 top, int) {
    const uint2 a = lower[indexes], b = upper[indexes];
    return uint2{choose_bits(top, b.x, a.x), choose_bits(top, b.y, a.y)};
  });
}

template <class T> inline Table<T> e2m1_magnitudes(float scale) {
  return Table<T>({0.f, 0.5f, 1.f, 1.5f, 2.f, 3.f, 4.f, 6.f}, scale);
}

inline float2 unpack_e4m3(unsigned short pair) {
#if __CUDA_ARCH__ >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return unpack<fp16>(halves);
#else
  const u32 halves = permute(pair, 0, 0x1404);  // moved into fp16's fields, a code is worth 2^-8 of its value
  const float2 small = unpack<fp16>((halves & 0x80008000) | (halves >> 1 & 0x3f803f80));
  return {small.x * 256.f, small.y * 256.f};
#endif
}

// Returns a / b, correctly rounded, by a step of Newton's method and a correction. The operator would add a call for
// numbers near the ends of float32's range, which no scale is.
inline float quotient(float a, float b) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(b));
  reciprocal = fmaf(reciprocal, fmaf(-b, reciprocal, 1.f), reciprocal);
  const float estimate = a * reciprocal;
  return fmaf(reciprocal, fmaf(-b, estimate, a), estimate);
}

struct Nf4 : Coded<4, float, 1, 64> {
  template <class T> void decode(Run& run) const {
    const Table<T> lower({-1.f, -0.6961928009986877f, -0.5250730514526367f, -0.39491748809814453f,
                          -0.28444138169288635f, -0.18477343022823334f, -0.09105003625154495f, 0.f}, scale);
    const Table<T> upper({0.07958029955625534f, 0.16093020141124725f, 0.24611230194568634f, 0.33791524171829224f,
                          0.44070982933044434f, 0.5626170039176941f, 0.7229568362236023f, 1.f}, scale);
    decode_by_tables<false>(codes[0], run, lower, upper);
  }
};

template <class Scale, int GROUP> struct Int4 : Coded<4, Scale, 1, GROUP> {
  template <class T> void decode(Run& run) const {
    const float step = widen(this->scale);
    const Table<T> lower({-8.f, -7.f, -6.f, -5.f, -4.f, -3.f, -2.f, -1.f}, step);
    const Table<T> upper({0.f, 1.f, 2.f, 3.f, 4.f, 5.f, 6.f, 7.f}, step);
    decode_by_tables<true>(this->codes[0], run, lower, upper);
  }
};

struct Mxfp4 : Coded<4, unsigned char, 1, 32> {
  template <class T> void decode(Run& run) const {
    const float power = __uint_as_float(max(u32(scale) << 23, 1u << 22));  // the least, 2^-127, is subnormal
    const Table<T> magnitudes = e2m1_magnitudes<T>(power);
    decode_nibbles<true>(codes[0], run, [&](u32 indexes, u32 sign, int) {
      const uint2 bytes = magnitudes[indexes];
      return uint2{bytes.x, bytes.y | (sign & 0x80808080)};
    });
  }
};

// Each half of a run has an E4M3 scale. Those of a row are all multiplied by one float32, and divided by another.
struct Nvfp4 {
  static constexpr int BITS = 4;
  uint4 codes;
  unsigned short scales;
  float2 factors;

  struct Address {
    const unsigned char* codes;
    const unsigned short* scale;
    const float2* factors;

    static Address of(const QuantizedMatrix& from, u64 expert, u32 row, u32 column) {
      const u32 height = from.height, width = from.width;
      const char* const own = static_cast<const char*>(from.scales) + expert * height * (sizeof(float2) + width / 16);
      const float2* const factors = reinterpret_cast<const float2*>(own);
      const Address first = {from.codes + expert * height * (width / 2),
                             reinterpret_cast<const unsigned short*>(factors + height), factors};
      return first.moved(from, row, column);
    }

    Address moved(const QuantizedMatrix& from, u32 down, u32 across) const {
      const u32 runs = down * (u32(from.width) / RUN) + across / RUN;
      return {codes + runs * (RUN / 2), scale + runs, factors + down};
    }
  };

  void load(Address from, bool wanted = true) {
    codes = wanted ? __ldg(reinterpret_cast<const uint4*>(from.codes)) : uint4{};
    scales = wanted ? __ldg(from.scale) : 0;
    factors = wanted ? __ldg(from.factors) : float2{1.f, 1.f};
  }

  template <class T> void decode(Run& run) const {
    const float2 stored = unpack_e4m3(scales);
    const Table<T> magnitudes[] = {e2m1_magnitudes<T>(quotient(stored.x * factors.x, factors.y)),
                                   e2m1_magnitudes<T>(quotient(stored.y * factors.x, factors.y))};
    decode_nibbles<true>(codes, run, [&](u32 indexes, u32 sign, int half) {
      const uint2 bytes = magnitudes[half][indexes];
      return uint2{bytes.x, bytes.y ^ (sign & 0x80808080)};
    });
  }
};

template <int BLOCK_ROWS, int BLOCK_COLUMNS> struct Fp8 : Coded<8, float, BLOCK_ROWS, BLOCK_COLUMNS> {
  template <class T> u32 decode_pair(unsigned short pair) const {
    const float2 values = unpack_e4m3(pair);
    return pack<T>(values.x * this->scale, values.y * this->scale);
  }

  template <class T> void decode(Run& run) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4& chunk = this->codes[i / 2];
      const u32 a = i % 2 ? chunk.z : chunk.x, b = i % 2 ? chunk.w : chunk.y;
      run[i] = {decode_pair<T>(a), decode_pair<T>(a >> 16), decode_pair<T>(b), decode_pair<T>(b >> 16)};
    }
  }
};

using BlockFp8 = Fp8<128, 128>;
using ChannelFp8 = Fp8<1, 1 << 30>;

// Decodes all of `weight` into out. Each warp trades its runs through shared memory, to store full cache lines.
template <class T, class Format> struct Dequantize {
  struct Params {
    QuantizedMatrix weight;
    uint4* out;
    int experts;
  };
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 6;

  static void run(const Params& p) {
    __shared__ uint4 traded[THREADS / 32][128];
    grid_dependency_sync();
    const u32 across = p.weight.width / RUN, runs = p.weight.height * across;
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    const int expert = blockIdx.y, lane = lane_id();
    uint4* const own = traded[threadIdx.x / 32];
    if (index < runs) {
      Run run;
      Format coded;
      coded.load(Format::Address::of(p.weight, expert, index / across, index % across * RUN));
      coded.template decode<T>(run);
#pragma unroll
      for (int i = 0; i < 4; ++i) own[4 * lane + (i ^ lane / 2 % 4)] = run[i];
    }
    __syncwarp();
    uint4* const out = p.out + 4 * (u64(expert) * runs + index - lane);
#pragma unroll
    for (int at = lane; at < 128; at += 32)
      if (index - lane + at / 4 < runs) out[at] = own[at ^ at / 8 % 4];
  }
};
