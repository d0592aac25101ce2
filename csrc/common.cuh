// Number formats and warp tools for every kernel. NVRTC compiles these files with no toolkit header.
//
// Shapes: T tokens, H model width, I expert width, E experts, k experts per token, R = T * k routed rows.
// A kernel is a struct with Params, THREADS, BLOCKS_PER_SM and run(); entry.cu makes one of them launchable.
// Sums are kept in float32 and taken in a fixed order, so results repeat bit for bit.
#pragma once

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct bf16 { unsigned short bits; };
struct fp16 { unsigned short bits; };

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

template <bool FIRST, class A, class B> struct Either { using Type = A; };
template <class A, class B> struct Either<false, A, B> { using Type = B; };

constexpr u32 ALL_LANES = 0xffffffffu;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
inline int lane_id() { return threadIdx.x % 32; }

// Puts two 16-bit numbers in one word, `low` first in memory.
template <class T> inline u32 pack(float low, float high) {
  u32 word;
  if constexpr (SAME<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

inline float widen(float x) { return x; }
inline float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
inline float widen(fp16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

template <class T> inline T narrow(float x) {
  if constexpr (SAME<T, float>) return x;
  else return T{static_cast<unsigned short>(pack<T>(x, 0.f))};
}

template <class T> inline float2 unpack(u32 word) {
  if constexpr (SAME<T, bf16>) return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
  else return {widen(T{static_cast<unsigned short>(word)}), widen(T{static_cast<unsigned short>(word >> 16)})};
}

// Byte i of the result is the one of (low, high) that nibble i of `selector` names, or its sign if the nibble's top
// bit is set.
inline u32 permute(u32 low, u32 high, u32 selector) {
  u32 word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
  return word;
}

inline u32 choose_bits(u32 mask, u32 if_set, u32 if_clear) { return (if_set & mask) | (if_clear & ~mask); }

inline void prefetch_to_l2(const void* address, bool wanted) {  // an `if` would cost a branch
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0];}" ::"l"(address), "r"(u32(wanted)));
}

// N neighbouring numbers as they lie in memory. N is 8, at an address aligned to 16 bytes, or 1.
template <class T, int N> struct alignas(N == 1 ? sizeof(T) : 16) Vector {
  static_assert(N == 1 || N == 8);
  static constexpr bool PAIRED = N == 8 && sizeof(T) == 2;
  typename Either<PAIRED, u32, T>::Type words[PAIRED ? N / 2 : N];

  static Vector load(const T* from) { return *reinterpret_cast<const Vector*>(from); }

  float operator[](int i) const {
    if constexpr (PAIRED) return i % 2 ? unpack<T>(words[i / 2]).y : unpack<T>(words[i / 2]).x;
    else return widen(words[i]);
  }
};

// N neighbouring numbers, widened to float32.
template <int N> struct Floats {
  float at[N];

  template <class T> static Floats load(const T* from) {
    const auto stored = Vector<T, N>::load(from);
    Floats wide;
#pragma unroll
    for (int i = 0; i < N; ++i) wide.at[i] = stored[i];
    return wide;
  }

  float operator[](int i) const { return at[i]; }

  template <class T> uint4 packed() const {
    return {pack<T>(at[0], at[1]), pack<T>(at[2], at[3]), pack<T>(at[4], at[5]), pack<T>(at[6], at[7])};
  }

  template <class T> void store(T* to) const {
    if constexpr (N == 1) {
      *to = narrow<T>(at[0]);
    } else if constexpr (SAME<T, float>) {
      reinterpret_cast<float4*>(to)[0] = {at[0], at[1], at[2], at[3]};
      reinterpret_cast<float4*>(to)[1] = {at[4], at[5], at[6], at[7]};
    } else {
      *reinterpret_cast<uint4*>(to) = packed<T>();
    }
  }

  // A store that L2 need not keep. Scattered rows then reach memory a fifth sooner.
  template <class T> void stream(T* to) const {
    if constexpr (Vector<T, N>::PAIRED) __stcs(reinterpret_cast<uint4*>(to), packed<T>());
    else store(to);
  }

  template <class Numbers> void add(const Numbers& other, float scale) {
#pragma unroll
    for (int i = 0; i < N; ++i) at[i] += scale * other[i];
  }
};

// Gives each aligned group of LANES lanes its sum.
template <int LANES = 32> inline float lane_sum(float x) {
#pragma unroll
  for (int reach = LANES / 2; reach; reach /= 2) x += __shfl_xor_sync(ALL_LANES, x, reach);
  return x;
}

// Returns this lane's share of <a, b>, which LANES lanes compute together. `size` is a multiple of 8.
template <int LANES, class A, class B> inline float partial_dot(const A* a, const B* b, int size) {
  float sum = 0.f;
#pragma unroll 4
  for (int at = threadIdx.x % LANES * 8; at < size; at += LANES * 8) {
    const auto left = Vector<A, 8>::load(a + at);
    const auto right = Vector<B, 8>::load(b + at);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += left[i] * right[i];
  }
  return sum;
}

template <class T> inline T lane_max(T x) {
#pragma unroll
  for (int reach = 16; reach; reach /= 2) x = max(x, __shfl_xor_sync(ALL_LANES, x, reach));
  return x;
}

// Returns the sum over this lane and those before it.
inline int lane_scan(int x) {
#pragma unroll
  for (int reach = 1; reach < 32; reach *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, x, reach);
    if (lane_id() >= reach) x += earlier;
  }
  return x;
}

// Returns the last i below `count` with key(i) <= value, or 0 if there is none. The key must never fall.
template <class Key> inline int last_at_most(int value, int count, Key key) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (key(middle) <= value ? low : high) = middle;
  }
  return low;
}

// The range of an expert's rows. Offsets can come from the caller, so they are clamped to the matrix. A dense layer has
// no offsets, and is one expert that takes all the rows.
struct Span {
  int begin, end;

  static Span of(const int* offsets, int expert, int rows) {
    if (!offsets) return {0, rows};
    const int begin = min(max(offsets[expert], 0), rows);
    return {begin, min(max(offsets[expert + 1], begin), rows)};
  }

  // Returns one of `count` nearly equal pieces of the range, cut at multiples of `step`.
  Span split(int index, int count, int step) const {
    const int size = ceil_div(end - begin, count * step) * step;
    return {min(begin + index * size, end), min(begin + (index + 1) * size, end)};
  }
};

// From Hopper on, a kernel is launched while the one before it still runs (programmatic dependent launch). It may
// touch global memory only after await_previous_grid(), which leaves no launch gap between the two.
inline void await_previous_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

inline void launch_dependent_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// An `independent` kernel touches nothing that the one just before it writes, and fills the multiprocessors that it
// leaves idle. It waits at its end instead, so that whatever waits for it has waited for both.
inline void begin_beside(bool independent) {
  if (!independent) await_previous_grid();
  launch_dependent_grid();
}

inline void end_beside(bool independent) {
  if (independent && blockIdx.x == gridDim.x - 1) await_previous_grid();
}

inline void grid_dependency_sync() { begin_beside(false); }

// d += a b on the tensor cores of any GPU from Ampere on: a is 16 x 16, b is 16 x 8.
template <class T> inline void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(TYPE)                                                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                                  \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                               \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (SAME<T, bf16>) MMA("bf16");
  else MMA("f16");
#undef MMA
}

extern __shared__ __align__(1024) unsigned char dynamic_shared[];
