// AVX-512 with VNNI and without BF16, for the products alone. They have the bits of AVX2's.
#pragma once

#include "simd/x86_512.h"

namespace qarl {

// As in AVX2.
constexpr int kNibbleChunk = 8;

}  // namespace qarl

#include "simd/fp32_dot.h"
