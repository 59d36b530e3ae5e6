// Part of rowfeed.hpp: what every other part needs, and the calls that belong to no handle.
#ifndef ROWFEED_CORE_HPP
#define ROWFEED_CORE_HPP

#include <string>

#include "array.hpp"
#include "error.hpp"
#include "handle.hpp"
#include "options.hpp"

namespace rowfeed {

// Sets how many threads a call may use, for the whole process. See rowfeed_set_threads.
inline void set_threads(int32_t threads) { check(rowfeed_set_threads(threads)); }

// The number of threads that a call may use. See rowfeed_get_threads.
inline int32_t get_threads() {
  int32_t threads = 0;
  check(rowfeed_get_threads(&threads));
  return threads;
}

// What rowfeed finds on this machine, as JSON.
inline std::string describe_system() {
  return detail::listed<char>(rowfeed_system_describe).data();
}

// Throws unless that GPU gathers the same rows as the CPU. See rowfeed_system_check_gpu.
inline void check_gpu(int32_t device) { check(rowfeed_system_check_gpu(device)); }

// Frees the GPU memory and the pinned memory that rowfeed keeps for later calls.
inline void release_scratch() { check(rowfeed_gpu_release_scratch()); }

}  // namespace rowfeed

#endif  // ROWFEED_CORE_HPP
