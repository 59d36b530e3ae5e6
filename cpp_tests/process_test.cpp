// Threads, callbacks and messages, as the program around the library sees them.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "check.hpp"

namespace {

// It is destroyed after main has returned, and after the main thread's thread-local objects.
struct FailsAtExit {
  ~FailsAtExit() {
    const bool failed = rowfeed_set_threads(-7) == ROWFEED_ERROR_INVALID_ARGUMENT;
    if (!failed || std::strstr(rowfeed_last_error(), "threads is -7") == nullptr) {
      std::puts("FAILED: there is no message in a static destructor");
      std::fflush(stdout);
      std::_Exit(1);
    }
  }
} const fails_at_exit;

int32_t remove_itself(void* calls) {
  ++*static_cast<int*>(calls);
  rowfeed_set_interrupt(nullptr, nullptr);
  return 0;
}

}  // namespace

TEST(a_thread_limit_holds_for_one_thread_and_one_scope) {
  rowfeed::set_threads(3);
  {
    const rowfeed::ThreadLimit limit(1);
    int32_t elsewhere = 0;
    std::thread([&] { elsewhere = rowfeed::get_threads(); }).join();
    CHECK(rowfeed::get_threads() == 1 && elsewhere == 3);
  }
  CHECK(rowfeed::get_threads() == 3);
  rowfeed::set_threads(0);
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "threads is -1", const rowfeed::ThreadLimit bad(-1));
}

TEST(an_interrupt_callback_that_removes_itself_is_not_asked_again) {
  std::vector<float> rows(4), out(1);
  std::vector<int64_t> ids(1);
  const rowfeed::Tensor table({rows.data(), {4, 1}});
  int calls = 0;
  rowfeed_set_interrupt(remove_itself, &calls);
  for (int turn = 0; turn < 3; ++turn) {
    std::this_thread::sleep_for(std::chrono::milliseconds(60));
    table.gather(ids, {out.data(), {1, 1}});
  }
  CHECK(calls == 1);
}

TEST(the_log_hears_of_a_fallback_once_and_may_call_the_library) {
  int heard = 0;
  rowfeed::set_log([&](const std::string& message) {
    if (message.find("in Fortran order") != std::string::npos) heard += rowfeed::get_threads() > 0;
  });
  for (int turn = 0; turn < 2; ++turn) {
    rowfeed::Tensor::open("tests/data/tables/fortran.npy").export_handle();
  }
  rowfeed::set_log(nullptr);
  CHECK(heard == 1);
}
