// One instruction set's Python module. Buffers arrive as addresses, so nothing here links against torch.
#include <nanobind/nanobind.h>

#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

#include "kernels.h"
#include "threads.h"

#if defined(__GLIBC__)
#include <malloc.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace nb = nanobind;

namespace {

template <class T>
using Passed = std::conditional_t<std::is_pointer_v<T>, uintptr_t, T>;

// While a thread records, the kernels that it runs are also listed, with their arguments.
thread_local bool is_recording = false;
thread_local std::vector<std::function<void()>> recorded_calls;

template <class Result, class... Args>
void bind(nb::module_& module, const char* name, Result (*kernel)(Args...)) {
  auto call = [kernel](Passed<Args>... args) {
    if (is_recording) recorded_calls.push_back([=] { kernel((Args)args...); });
    return kernel((Args)args...);
  };
  module.def(name, call, nb::call_guard<nb::gil_scoped_release>());
}

// One function that repeats the calls recorded since this was last asked. None if there were none.
nb::object take_recorded_calls() {
  if (recorded_calls.empty()) return nb::none();
  auto repeat = [calls = std::exchange(recorded_calls, {})] {
    for (const auto& call : calls) call();
  };
  return nb::cpp_function(std::move(repeat), nb::call_guard<nb::gil_scoped_release>());
}

// Those of this CPU's features that some instruction set needs. Ask the portable module: the others may not load.
nb::dict cpu_features() {
  nb::dict has;
#if defined(__x86_64__)
  has["avx2"] = bool(__builtin_cpu_supports("avx2"));
  has["fma"] = bool(__builtin_cpu_supports("fma"));
  has["avx512bw"] = bool(__builtin_cpu_supports("avx512bw"));
  has["avx512dq"] = bool(__builtin_cpu_supports("avx512dq"));
  has["avx512vl"] = bool(__builtin_cpu_supports("avx512vl"));
  has["avx512vnni"] = bool(__builtin_cpu_supports("avx512vnni"));
  has["avx512bf16"] = bool(__builtin_cpu_supports("avx512bf16"));
  // Clang's __builtin_cpu_supports learned this one only lately.
  unsigned eax, ebx, ecx, edx;
  has["avxvnni"] = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
#elif defined(__aarch64__) && defined(__linux__)
  has["dotprod"] = bool(getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#elif defined(__aarch64__) && defined(__APPLE__)
  has["dotprod"] = true;
#endif
  return has;
}

// By default glibc returns each large tensor to the system, and the next one faults its pages in again.
void keep_freed_memory() {
#if defined(__GLIBC__)
  if (!mallopt(M_MMAP_THRESHOLD, 256 << 20)) mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 2047 << 20);
#endif
}

}  // namespace

#define QARL_DEFINE_MODULE(name) NB_MODULE(name, module)

QARL_DEFINE_MODULE(QARL_MODULE) {
  using namespace qarl;
  module.def("cpu_features", cpu_features);
  module.def("keep_freed_memory", keep_freed_memory);
  module.def("set_recording", [](bool on) { is_recording = on; });
  module.def("take_recorded_calls", take_recorded_calls);
  module.def("use_threads", [](uintptr_t address) { torch_parallel_for = (decltype(torch_parallel_for))address; });
  for_each_kernel([&](const char* name, auto kernel) { bind(module, name, kernel); });
}
