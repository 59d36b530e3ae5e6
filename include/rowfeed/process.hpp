// Part of rowfeed.hpp: how rowfeed behaves inside the program around it.
#ifndef ROWFEED_PROCESS_HPP
#define ROWFEED_PROCESS_HPP

#include <atomic>
#include <functional>

#include "core.hpp"

namespace rowfeed {

// Caps the threads of this thread's calls while it lives. Other threads keep theirs.
class ThreadLimit {
 public:
  // Sets the cap, which the destructor takes back. See rowfeed_limit_threads.
  explicit ThreadLimit(int32_t threads) { check(rowfeed_limit_threads(threads, &previous_)); }
  ~ThreadLimit() { rowfeed_limit_threads(previous_, nullptr); }
  ThreadLimit(const ThreadLimit&) = delete;
  ThreadLimit& operator=(const ThreadLimit&) = delete;

 private:
  int32_t previous_ = 0;
};

// A function that receives each message of the log.
using Log = std::function<void(const std::string& message)>;

// Has `log` hear of each fallback that costs speed or memory. An empty one removes it. What it
// throws is dropped. It is kept until the process ends, since another thread may be calling it.
inline void set_log(Log log) {
  struct Kept {
    Log log;
    Kept* earlier;
  };
  static std::atomic<Kept*> latest{nullptr};
  if (!log) return rowfeed_set_log(nullptr, nullptr);
  Kept* kept = new Kept{std::move(log), nullptr};
  kept->earlier = latest.exchange(kept);
  const auto call = [](void* context, const char* message) {
    try {
      static_cast<Kept*>(context)->log(message);
    } catch (...) {  // NOLINT(bugprone-empty-catch): it must not unwind through the library
    }
  };
  rowfeed_set_log(call, kept);
}

}  // namespace rowfeed

#endif  // ROWFEED_PROCESS_HPP
