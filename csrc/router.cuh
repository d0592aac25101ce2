// The router: softmax, top-k and the sums behind the losses, one warp to a token.
//
// logits (T, E) float32 give index and weights (T, k), best first, ties to the lower expert. A token whose mask is
// false gets index E and weight 0, and is left out of the totals. A token whose k forced ids all name experts takes
// those, in that order, in place of its best.
// Totals, 2E + 3: counts (E), probabilities (E), squared logsumexp, entropy, tokens.
#pragma once
#include "common.cuh"

// Computes the logits, x (T, H) weight (E, H)^T + bias, for the few tokens of generation. One warp to a logit. cuBLAS
// would be as quick, but needs float32 copies of both first, and each launch costs the host more than the product does.
template <class In, class Weight> struct Logits {
  struct Params {
    const In* x;
    const Weight *weight, *bias;  // bias may be null
    float* out;
    int tokens, experts, width;  // a multiple of 8
  };
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 8;

  static void run(const Params& p) {
    grid_dependency_sync();
    const int logit = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
    const int token = logit / p.experts, expert = logit % p.experts;
    if (token >= p.tokens) return;
    const float sum = lane_sum(partial_dot<32>(p.x + i64(token) * p.width, p.weight + i64(expert) * p.width, p.width));
    if (lane_id() == 0) p.out[logit] = sum + (p.bias ? widen(p.bias[expert]) : 0.f);
  }
};

struct Softmax {
  const float* logits;
  float peak, sum;

  Softmax(const float* logits, int experts) : logits(logits), peak(logits[0]), sum(0.f) {
    for (int e = lane_id(); e < experts; e += 32) peak = max(peak, logits[e]);
    peak = lane_max(peak);
    for (int e = lane_id(); e < experts; e += 32) sum += expf(logits[e] - peak);
    sum = lane_sum(sum);
  }

  float probability(int e) const { return expf(logits[e] - peak) / sum; }
  float logsumexp() const { return peak + logf(sum); }
};

// Each block writes one row of totals. Shared memory holds a row of totals for each warp.
struct TopK {
  struct Params {
    const float* logits;
    const bool* mask;   // (T), or null
    const i64* forced;  // (T, k), or null
    i64* index;
    float *weights, *totals;
    int tokens, experts, top_k, normalize;
  };
  static constexpr int THREADS = 512, BLOCKS_PER_SM = 2;

  // Orders as (logit, -expert) does, with NaN above all, so that every token gets k different, real experts.
  static u64 key(float logit, int expert) {
    const u32 bits = __float_as_uint(logit + 0.f);  // -0 becomes 0, and any NaN the positive one
    return u64(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | (0x7fffffffu - expert);
  }

  // Returns the best expert whose key is below `last`, and sets `last` to that key. The entire warp must call this.
  static int next_best(const float* logits, int experts, u64& last) {
    u64 best = 0;
    for (int e = lane_id(); e < experts; e += 32)
      if (const u64 candidate = key(logits[e], e); candidate < last) best = max(best, candidate);
    last = lane_max(best);
    return 0x7fffffffu - u32(last);
  }

  static void run(const Params& p) {
    const int width = 2 * p.experts + 3, warps = blockDim.x / 32, warp = threadIdx.x / 32, lane = lane_id();
    float* const by_warp = reinterpret_cast<float*>(dynamic_shared);
    float *const counts = by_warp + warp * width, *const probabilities = counts + p.experts;
    for (int i = lane; i < width; i += 32) counts[i] = 0.f;
    __syncwarp();
    grid_dependency_sync();

    float z = 0.f, entropy = 0.f, tokens = 0.f;
    for (i64 t = blockIdx.x * warps + warp; t < p.tokens; t += gridDim.x * warps) {
      i64* const index = p.index + t * p.top_k;
      float* const weights = p.weights + t * p.top_k;
      if (p.mask && !p.mask[t]) {
        for (int j = lane; j < p.top_k; j += 32) index[j] = p.experts, weights[j] = 0.f;
        continue;
      }
      const i64* const forced = p.forced + t * p.top_k;
      bool names_experts = p.forced != nullptr;
      for (int j = lane; p.forced && j < p.top_k; j += 32) names_experts &= u64(forced[j]) < u64(p.experts);

      const Softmax softmax(p.logits + t * p.experts, p.experts);
      for (int e = lane; e < p.experts; e += 32) {
        const float probability = softmax.probability(e);
        probabilities[e] += probability;
        if (probability != 0.f) entropy -= probability * logf(probability);
      }
      z += softmax.logsumexp() * softmax.logsumexp();
      tokens += 1.f;

      const bool is_forced = __all_sync(ALL_LANES, names_experts);
      u64 last = ~0ull;
      float chosen = 0.f;
      for (int j = 0; j < p.top_k; ++j) {
        const int expert = is_forced ? int(forced[j]) : next_best(softmax.logits, p.experts, last);
        const float probability = softmax.probability(expert);
        chosen += probability;
        if (lane == expert % 32) counts[expert] += 1.f;
        if (lane == j % 32) index[j] = expert, weights[j] = probability;
      }
      if (p.normalize)
        for (int j = lane; j < p.top_k; j += 32) weights[j] /= chosen;
    }
    entropy = lane_sum(entropy);
    if (lane == 0) counts[width - 3] = z, counts[width - 2] = entropy, counts[width - 1] = tokens;
    __syncthreads();

    for (int i = threadIdx.x; i < width; i += blockDim.x) {
      float total = 0.f;
      for (int w = 0; w < warps; ++w) total += by_warp[w * width + i];
      p.totals[blockIdx.x * width + i] = total;
    }
  }
};

// Finds the k highest of each token's scores (T, E), in TopK's order, for a router that has its own formula for them.
struct Highest {
  struct Params {
    const float* scores;
    i64* index;
    int tokens, experts, top_k;
  };
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 4;

  static void run(const Params& p) {
    grid_dependency_sync();
    const i64 t = blockIdx.x * i64(THREADS / 32) + threadIdx.x / 32;
    if (t >= p.tokens) return;
    u64 last = ~0ull;
    for (int j = 0; j < p.top_k; ++j) {
      const int expert = TopK::next_best(p.scores + t * p.experts, p.experts, last);
      if (lane_id() == 0) p.index[t * p.top_k + j] = expert;
    }
  }
};

// Computes the gradient of the logits, from those of the weights and of the summed probabilities and squared logsumexp.
// A lone normalised weight counts as p / p.detach(), so that a top-1 router still learns.
struct TopKGradient {
  struct Params {
    const float* logits;
    const i64* index;
    const float *d_weights, *d_totals;  // either may be null
    float* d_logits;
    int tokens, experts, top_k, normalize;
  };
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 4;

  static void run(const Params& p) {
    grid_dependency_sync();
    const i64 t = blockIdx.x * i64(THREADS / 32) + threadIdx.x / 32;
    if (t >= p.tokens) return;
    const int lane = lane_id(), choices = p.d_weights ? p.top_k : 0;
    const i64* const index = p.index + t * p.top_k;
    const float* const d_weights = p.d_weights + t * p.top_k;
    float* const d_logits = p.d_logits + t * p.experts;
    if (index[0] == p.experts) {
      for (int e = lane; e < p.experts; e += 32) d_logits[e] = 0.f;
      return;
    }
    const Softmax softmax(p.logits + t * p.experts, p.experts);

    // With g the gradient of the probabilities p, that of the logits is p * (g - <p, g>).
    float chosen = 0.f, pull = 0.f;
    for (int j = lane; j < choices; j += 32) {
      chosen += softmax.probability(index[j]);
      pull += softmax.probability(index[j]) * d_weights[j];
    }
    const float scale = p.normalize && choices ? 1.f / lane_sum(chosen) : 1.f;
    pull = lane_sum(pull) * scale;
    const bool coupled = p.normalize && p.top_k > 1;  // the chosen weights then ignore all other logits
    float mean = 0.f;
    if (p.d_totals) {
      for (int e = lane; e < p.experts; e += 32) mean += softmax.probability(e) * p.d_totals[p.experts + e];
      mean = lane_sum(mean) - 2.f * softmax.logsumexp() * p.d_totals[2 * p.experts];
    }
    if (!coupled) mean += pull;

    for (int e = lane; e < p.experts; e += 32) {
      float g = p.d_totals ? p.d_totals[p.experts + e] : 0.f;
      for (int j = 0; j < choices; ++j)
        if (index[j] == e) g += scale * (d_weights[j] - (coupled ? pull : 0.f));
      d_logits[e] = softmax.probability(e) * (g - mean);
    }
  }
};
