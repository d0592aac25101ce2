// The middle of low-rank experts, where a token's k choices share one pre-activation and differ by a delta.
//
//   h[t, j] = shared[t] + delta[t, j]                 (T, k, PARTS * n), the gate first if PARTS is 2
//   weighted[t, j] = weights[t, j] * activation(h)    (T, k, n)
//   mixed[t] = the sum over j of weighted[t, j]       (T, n)
//
// One block to a token. n is a multiple of 8.
#pragma once
#include "activations.cuh"

template <class T, class Activation, int PARTS> struct Mix {
  struct Params {
    const T *shared, *delta;
    const float* weights;
    T *h, *weighted, *mixed;  // h may be null
    int top_k, n;
  };
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 3;

  static void run(const Params& p) {
    take_turn();
    const i64 token = blockIdx.x;
    for (int column = 8 * threadIdx.x; column < p.n; column += 8 * THREADS) {
      Vector<T, 8> shared[PARTS];
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
        shared[part] = Vector<T, 8>::load(p.shared + (token * PARTS + part) * p.n + column);
      Floats<8> mixed{};
      for (i64 row = token * p.top_k; row < (token + 1) * p.top_k; ++row) {
        const float weight = p.weights[row];
        Floats<8> h[PARTS], a;
#pragma unroll
        for (int part = 0; part < PARTS; ++part)
          h[part] = Floats<8>::load(p.delta + (row * PARTS + part) * p.n + column);
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
          h[part].add(shared[part], 1.f);
          if (p.h) h[part].store(p.h + (row * PARTS + part) * p.n + column);
        }
#pragma unroll
        for (int i = 0; i < 8; ++i)
          a.at[i] = weight * Activation::template at<T>(h[0][i]).value * (PARTS == 2 ? h[PARTS - 1][i] : 1.f);
        a.store(p.weighted + row * p.n + column);
        mixed.add(a, 1.f);
      }
      mixed.store(p.mixed + token * p.n + column);
    }
  }
};

// Shared memory: k floats for each warp.
template <class T, class Activation, int PARTS> struct MixGradient {
  struct Params {
    const T* h;
    const float* weights;
    const T *d_weighted, *d_mixed;
    T *d_shared, *d_delta;
    float* d_weights;
    int top_k, n;
  };
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 3, WARPS = THREADS / 32;

  // Takes 8 columns of one choice. Adds to d_shared, and returns their share of the weight's gradient.
  static float differentiate(const Params& p, i64 row, int column, const Vector<T, 8>& d_mixed, Floats<8>* d_shared) {
    const float weight = p.weights[row];
    const auto d_weighted = Vector<T, 8>::load(p.d_weighted + row * p.n + column);
    const auto gate = Vector<T, 8>::load(p.h + row * PARTS * p.n + column);
    const auto values = Vector<T, 8>::load(p.h + (row * PARTS + PARTS - 1) * p.n + column);
    Floats<8> dh[PARTS];
    float dot = 0.f;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Tangent x = Activation::template at<T>(gate[i]);
      const float g = d_weighted[i] + d_mixed[i], value = PARTS == 2 ? values[i] : 1.f;
      dot += g * x.value * value;
      dh[0].at[i] = weight * g * value * x.slope;
      if constexpr (PARTS == 2) dh[1].at[i] = weight * g * x.value;
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      dh[part].store(p.d_delta + (row * PARTS + part) * p.n + column);
      d_shared[part].add(dh[part], 1.f);
    }
    return dot;
  }

  static void run(const Params& p) {
    float* const dots = reinterpret_cast<float*>(dynamic_shared);
    for (int i = threadIdx.x; i < WARPS * p.top_k; i += THREADS) dots[i] = 0.f;
    __syncthreads();
    take_turn();
    const i64 token = blockIdx.x;
    for (int column = 8 * threadIdx.x; column - 8 * lane_id() < p.n; column += 8 * THREADS) {
      const bool inside = column < p.n;
      const auto d_mixed = inside ? Vector<T, 8>::load(p.d_mixed + token * p.n + column) : Vector<T, 8>{};
      Floats<8> d_shared[PARTS] = {};
      for (int j = 0; j < p.top_k; ++j) {
        const float dot = lane_sum(inside ? differentiate(p, token * p.top_k + j, column, d_mixed, d_shared) : 0.f);
        if (lane_id() == 0) dots[j * WARPS + threadIdx.x / 32] += dot;
      }
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
        if (inside) d_shared[part].store(p.d_shared + (token * PARTS + part) * p.n + column);
    }
    __syncthreads();
    for (int j = threadIdx.x; j < p.top_k; j += THREADS) {
      float sum = 0.f;
      for (int warp = 0; warp < WARPS; ++warp) sum += dots[j * WARPS + warp];
      p.d_weights[token * p.top_k + j] = sum;
    }
  }
};
