// Linear's activations as an op of their own, and their gradient. Training keeps the GEMM's output for it.
#pragma once

#include <span>

#include "core/op.h"
#include "ops/activation/functions.h"

namespace ortops {

struct NamedActivation {
  const char* name;
  Activation activation;
  bool gated;  // y = activation(first half of the columns) * second half
};

// From the attribute `activation`.
const NamedActivation& read_activation(const Call& call);

// Checks the input x, and gives the shape of the activation's result.
Shape activated_shape(const Call& call);

// In place, on the CPU. Gives the part of the row that has the result: with a gate, its first half.
std::span<float> activate_row(Activation activation, bool gated, std::span<float> row);

// Pointers to what does not apply are null.
struct ActivationParams {
  const void *x, *up;  // [rows, cols], with rows that lie `pitch` apart; with `up`, x is the gate
  const void* dy;      // [rows, cols]
  void *dx, *dup;      // as x and up
  void* y;             // as dy
  int64_t rows, cols, pitch;
  DType dtype;
  Activation activation;
};

void activation_cpu(const ActivationParams& params, Context& context);
void activation_cuda(const ActivationParams& params, Context& context);
void activation_grad_cpu(const ActivationParams& params, Context& context);
void activation_grad_cuda(const ActivationParams& params, Context& context);

}  // namespace ortops
