// x * sigmoid(x), for contiguous fp32 tensors on the CPU.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <cmath>

static float sigmoid(float x) { return 1.0f / (1.0f + std::exp(-x)); }

static at::Tensor forward(const at::Tensor& x) {
  TORCH_CHECK(x.is_contiguous(), "x must be contiguous");
  at::Tensor y = at::empty_like(x);
  const float* in = x.const_data_ptr<float>();
  float* out = y.mutable_data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) out[i] = in[i] * sigmoid(in[i]);
  return y;
}

static at::Tensor backward(const at::Tensor& upstream, const at::Tensor& x) {
  // Autograd hands over whatever layout the next operator produced.
  const at::Tensor dense = upstream.contiguous();
  at::Tensor dx = at::empty_like(x);
  const float* in = x.const_data_ptr<float>();
  const float* dy = dense.const_data_ptr<float>();
  float* out = dx.mutable_data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) {
    const float s = sigmoid(in[i]);
    out[i] = dy[i] * s * (1.0f + in[i] * (1.0f - s));
  }
  return dx;
}

TORCH_LIBRARY(example_swish, library) {
  library.def("forward", &forward);
  library.def("backward", &backward);
}
