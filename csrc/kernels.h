// The native kernels. Buffers are dense and row-major, and the caller checks their sizes.
// src/qarl/kernels/protocol.py says what each one computes.
#pragma once

#include <cstdint>

namespace qarl {

enum class bf16 : uint16_t {};
enum Format : int { kBf16, kInt8, kInt4, kFp8 };
enum Activation : int { kSilu, kGeluTanh };

constexpr int kPageSize = 16;

// quantize.cpp
void quantize(const void* x, bool is_fp32, int64_t rows, int64_t width, int format, int64_t group,
              const float* divisors, int candidates, uint8_t* codes, bf16* scales);
void dequantize(const uint8_t* codes, const bf16* scales, int64_t rows, int64_t width, int format, int64_t group,
                void* out, bool is_fp32);

// pack.cpp and gemm.cpp. A weight is `experts` matrices of n x k. `offsets` gives each one's rows of x, and may be null for one.
int64_t panel_width();
void pack(const uint8_t* codes, int64_t experts, int64_t n, int64_t k, int format, uint32_t* packed);
void unpack(const uint32_t* packed, int64_t experts, int64_t n, int64_t k, int format, uint8_t* codes);
int64_t count_flips(const uint32_t* before, const uint32_t* after, int64_t words, int format);
void gemm(const bf16* x, int64_t m, const int32_t* offsets, const uint32_t* packed, const bf16* scales,
          int64_t experts, int64_t n, int64_t k, int format, int64_t group, int activations, const float* bias,
          const float* residual, float multiplier, void* out, bool is_fp32);

// attention.cpp. `layout` is [tokens, 3]: each token's position, slot and segment.
// `tables` is [segments, table_width]: the segment's prompt length, then its pages.
// `rope` is [positions, rotated], and a token sees `window` keys at most.
int64_t page_words(int64_t head_dim, int cache_format);
void attention(const bf16* qkv, int64_t tokens, int64_t heads, int64_t kv_heads, int64_t head_dim, const float* rope,
               int64_t rotated, float scale, int64_t window, const int32_t* layout, const int32_t* tables,
               int64_t table_width, int cache_format, uint32_t* cache, bf16* out);

// rowwise.cpp
void rms_norm(const float* x, const float* weight, int64_t rows, int64_t width, float eps, bf16* out);
void swiglu(const bf16* gate_up, int64_t rows, int64_t width, int activation, bf16* out);
void sigmoid_gate(const bf16* x, const bf16* gates, int64_t rows, int64_t width, int64_t gates_per_row, bf16* out);
void scale_columns(const bf16* x, const bf16* factors, int64_t rows, int64_t width, bf16* out);
void route(const float* logits, int64_t rows, int64_t experts, int64_t top_k, bool renormalize, int64_t* chosen,
           float* weights);
void combine(const bf16* outputs, const int64_t* places, const float* weights, const float* residual, int64_t rows,
             int64_t top_k, int64_t width, float multiplier, float* out);

// logits.cpp. With `uniforms` it draws `tokens`; without, it reads them.
void score(const float* logits, int64_t rows, int64_t vocabulary, float temperature, const double* uniforms,
           int64_t* tokens, float* logprobs, float* entropy);

// gradients.cpp. `to_weight` gets a partial sum for each of `blocks` runs of rows.
void rms_norm_gradient(const bf16* grad, const float* x, const float* weight, int64_t rows, int64_t width, float eps,
                       float* to_x, int64_t blocks, float* to_weight);
void swiglu_gradient(const bf16* grad, const bf16* gate_up, int64_t rows, int64_t width, int activation, bf16* out);
void sigmoid_gate_gradient(const bf16* grad, const bf16* x, const bf16* gates, int64_t rows, int64_t width,
                           int64_t gates_per_row, bf16* to_x, bf16* to_gates);

// attention_gradient.cpp. `segments` is [count, 5]: the first token and the number of tokens, those of a response's prompt
// (a prompt has length 0 there), and how many of the tokens are only keys, since earlier segments had their queries.
void attention_gradient(const bf16* grad, const bf16* qkv, int64_t heads, int64_t kv_heads, int64_t head_dim,
                        const float* rope, int64_t rotated, float scale, int64_t window, int cache_format,
                        const int32_t* segments, int64_t count, bf16* out);

// gemm_gradient.cpp. Each takes `n` outputs, from `first_output` on, of a gradient whose rows have `stride`.
// The codes are those of `quantize`: the weight's for the input's gradient, and the input's for the weight's.
bool has_pair_dot();
void add_input_gradient(const void* grad, bool is_fp32, int64_t stride, int64_t first_output, int64_t m,
                        const int32_t* offsets, int64_t experts, int64_t n, int64_t k, const uint8_t* codes,
                        const bf16* scales, int format, int64_t group, float* out);
void add_weight_gradient(const void* grad, bool is_fp32, int64_t stride, int64_t first_output, int64_t m,
                         const int32_t* offsets, int64_t experts, int64_t n, int64_t k, const uint8_t* codes,
                         const bf16* scales, int format, int64_t group, float* out);

// head_gradient.cpp. `columns` and `values` are [rows, capacity], and a row has `counts[row]` entries, in order.
// A count above `capacity` means that the row did not fit. The two products multiply each row by its `grad`.
void thin_softmax_gradient(const float* logits, int64_t rows, int64_t vocabulary, float temperature, const int64_t* tokens,
                           const float* logprobs, float share, int64_t capacity, int32_t* counts, int32_t* columns,
                           float* values);
void sparse_input_gradient(const float* grad, int64_t rows, int64_t capacity, const int32_t* counts, const int32_t* columns,
                           const float* values, const bf16* weight, int64_t width, float* out);
void add_sparse_weight_gradient(const float* grad, int64_t rows, int64_t capacity, const int32_t* counts,
                                const int32_t* columns, const float* values, const float* x, int64_t width,
                                int64_t vocabulary, float* out);

// delta.cpp. kernels/delta.py describes the weights, `States` and `Trace`, and kernels/batch.py the spans.
// `convolved` may be null.
void delta_mix(const bf16* qkvz, const float* gates, int64_t tokens, int64_t key_heads, int64_t value_heads,
               int64_t key_dim, int64_t value_dim, int64_t conv_size, const float* taps, const float* a_log,
               const float* dt_bias, const int32_t* layout, const int32_t* spans, int64_t segments, bf16* tails,
               float* mixed, float* factors, float* convolved);
void gated_norm(const float* outputs, const bf16* qkvz, int64_t tokens, int64_t qkvz_size, int64_t heads, int64_t dim,
                const float* weight, float eps, bf16* out);

// delta_scan.cpp. One head's state is `delta_state_size` floats. `updates` and `checkpoints` may be null.
int64_t delta_state_size(int64_t key_dim, int64_t value_dim);
void delta_scan(const float* mixed, const float* factors, int64_t tokens, int64_t key_heads, int64_t value_heads,
                int64_t key_dim, int64_t value_dim, const int32_t* spans, int64_t segments, float* states,
                float* outputs, float* updates, float* checkpoints);

// delta_scan_gradient.cpp. kernels/delta_gradient.py describes the runs. `sums` has a state for each run of responses.
// `grad_heads` gets the gradients of q, k and v for each token and value head, and `grad_logs` those of log(factors).
void delta_scan_gradient(const float* grad_outputs, const float* mixed, const float* factors, int64_t tokens,
                         int64_t key_heads, int64_t value_heads, int64_t key_dim, int64_t value_dim,
                         const int32_t* spans, const int32_t* run_table, int64_t response_runs, int64_t runs,
                         const float* states, const float* outputs, const float* updates, const float* checkpoints,
                         float* sums, float* grad_heads, float* grad_logs);

// delta_gradient.cpp. The first and the last each write their own columns of `grad_qkvz`, and a partial sum of their
// weight's gradient for each of `blocks` runs of rows. The second replaces `convolved` by its gradient.
void gated_norm_gradient(const bf16* grad, const float* outputs, const bf16* qkvz, int64_t tokens, int64_t qkvz_size,
                         int64_t heads, int64_t dim, const float* weight, float eps, float* grad_outputs,
                         bf16* grad_qkvz, int64_t blocks, float* grad_weight);
void delta_activation_gradient(const float* grad_heads, int64_t tokens, int64_t key_heads, int64_t value_heads,
                               int64_t key_dim, int64_t value_dim, float* convolved);
void convolution_gradient(const float* grad, const bf16* qkvz, int64_t tokens, int64_t qkvz_size, int64_t width,
                          int64_t conv_size, const float* taps, const int32_t* layout, const int32_t* spans,
                          const int32_t* followers, bf16* grad_qkvz, int64_t blocks, float* grad_taps);

template <class F>
void for_each_kernel(F f) {
  f("quantize", quantize);
  f("dequantize", dequantize);
  f("panel_width", panel_width);
  f("pack", pack);
  f("unpack", unpack);
  f("count_flips", count_flips);
  f("gemm", gemm);
  f("page_words", page_words);
  f("attention", attention);
  f("rms_norm", rms_norm);
  f("swiglu", swiglu);
  f("sigmoid_gate", sigmoid_gate);
  f("scale_columns", scale_columns);
  f("route", route);
  f("combine", combine);
  f("score", score);
  f("rms_norm_gradient", rms_norm_gradient);
  f("swiglu_gradient", swiglu_gradient);
  f("sigmoid_gate_gradient", sigmoid_gate_gradient);
  f("attention_gradient", attention_gradient);
  f("has_pair_dot", has_pair_dot);
  f("add_input_gradient", add_input_gradient);
  f("add_weight_gradient", add_weight_gradient);
  f("thin_softmax_gradient", thin_softmax_gradient);
  f("sparse_input_gradient", sparse_input_gradient);
  f("add_sparse_weight_gradient", add_sparse_weight_gradient);
  f("delta_mix", delta_mix);
  f("delta_state_size", delta_state_size);
  f("delta_scan", delta_scan);
  f("gated_norm", gated_norm);
  f("delta_scan_gradient", delta_scan_gradient);
  f("gated_norm_gradient", gated_norm_gradient);
  f("delta_activation_gradient", delta_activation_gradient);
  f("convolution_gradient", convolution_gradient);
}

}  // namespace qarl
