// Attention's sums across lanes. They are the only part of it whose bits depend on the width of a vector, so they are
// compiled apart from its products: see CMakeLists.txt.
#pragma once

#include <cstdint>

namespace qarl {

// Turns scores into weights that are not yet normalised, and returns their sum. It works in whole vectors.
float exponentiate(float* scores, int64_t length, float scale);

// Scores become probabilities, and their gradients become those of the scores. Outside `begin` to `end` both are zero.
void through_softmax(float* scores, float* grads, int64_t begin, int64_t end, int64_t length, float scale);

}  // namespace qarl
