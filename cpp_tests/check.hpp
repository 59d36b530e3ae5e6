// Just enough of a test framework that the tests need nothing but the library.
#ifndef ROWFEED_TESTS_CHECK_HPP
#define ROWFEED_TESTS_CHECK_HPP

#include <ftw.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <rowfeed.hpp>
#include <stdexcept>
#include <string>

namespace test {

// One for each TEST, in a list that main() walks.
struct Case {
  Case(const char* its_name, void (*its_body)()) noexcept
      : name(its_name), body(its_body), next(first()) {
    first() = this;
  }
  static const Case*& first() noexcept {
    static const Case* head = nullptr;
    return head;
  }
  const char* name;
  void (*body)();
  const Case* next;
};

inline void expect(bool holds, int line, const std::string& what) {
  if (!holds) throw std::logic_error("line " + std::to_string(line) + ": " + what);
}

inline void expect_error(int line, rowfeed_status status, const std::string& part,
                         const std::function<void()>& call) {
  try {
    call();
  } catch (const rowfeed::Error& error) {
    const std::string message = error.what();
    expect(error.status() == status && message.find(part) != std::string::npos, line,
           "status " + std::to_string(error.status()) + ", " + message);
    return;
  }
  expect(false, line, "nothing was thrown");
}

// A new folder, which is removed with all that is in it.
class Folder {
 public:
  Folder() { expect(mkdtemp(&path_.front()) != nullptr, __LINE__, "cannot make " + path_); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    const auto erase = [](const char* path, const struct stat*, int, FTW*) { return remove(path); };
    nftw(path_.c_str(), erase, 8, FTW_DEPTH | FTW_PHYS);
  }

  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_ = "/tmp/rowfeed-test-XXXXXX";
};

}  // namespace test

#define TEST(name)                                  \
  static void name();                               \
  static const test::Case name##_case(#name, name); \
  static void name()

#define CHECK(...) test::expect((__VA_ARGS__), __LINE__, #__VA_ARGS__)

// The statement throws a rowfeed::Error with that status, and `part` in its message.
#define CHECK_ERROR(status, part, ...) \
  test::expect_error(__LINE__, status, part, [&] { __VA_ARGS__; })

#endif  // ROWFEED_TESTS_CHECK_HPP
