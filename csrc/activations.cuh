// Activations. at<T>(x) gives the value and the slope, accurate enough for a result stored as T.
#pragma once
#include "common.cuh"

struct Tangent { float value, slope; };

// sigmoid(2u). The hardware's tanh takes one special-function slot where exp and divide take two, and its error of
// 2^-11 vanishes in bf16, though not in fp16.
template <class T> inline float sigmoid_of_twice(float u) {
  if constexpr (SAME<T, bf16>) {
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(u));
    return 0.5f * tanh + 0.5f;
  } else {
    return __fdividef(1.f, 1.f + __expf(-2.f * u));
  }
}

struct Identity {
  template <class T> static Tangent at(float x) { return {x, 1.f}; }
};

struct Relu {
  template <class T> static Tangent at(float x) { return {x < 0.f ? 0.f : x, x > 0.f ? 1.f : 0.f}; }
};

struct Silu {
  template <class T> static Tangent at(float x) {
    const float gate = sigmoid_of_twice<T>(0.5f * x), value = x * gate;
    return {value, gate + value * (1.f - gate)};
  }
};

struct GeluTanh {
  template <class T> static Tangent at(float x) {
    constexpr float LINEAR = 0.7978845608f, CUBIC = 0.044715f * LINEAR;
    const float gate = sigmoid_of_twice<T>(x * (LINEAR + CUBIC * (x * x))), value = x * gate;
    return {value, gate + (value - value * gate) * (2.f * LINEAR + 6.f * CUBIC * (x * x))};
  }
};

struct Gelu {
  template <class T> static Tangent at(float x) {
    const float below = 0.5f + 0.5f * erff(0.7071067812f * x);
    return {x * below, below + x * 0.3989422804f * __expf(-0.5f * x * x)};
  }
};
