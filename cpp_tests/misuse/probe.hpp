// Calls a function once with good arguments, and then with each argument spoilt in every way that
// its type allows. What may be done to a type, and what must come of it, is said here once.
#ifndef ROWFEED_TESTS_PROBE_HPP
#define ROWFEED_TESTS_PROBE_HPP

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <set>
#include <tuple>
#include <type_traits>
#include <vector>

#include "world.hpp"

namespace test {

// No call may crash, hang, leak or report an internal error, whatever is expected of it.
enum class Expect : uint8_t { kSuccess, kFailure, kEither };

template <class T>
struct Variant {
  std::string how;
  Expect expect;
  T value;
};

// A pointer that the header allows to be NULL.
template <class T>
struct Maybe {
  T value;
};
template <class T>
Maybe<T> maybe(T value) {
  return {value};
}

template <class T, class = void>
constexpr bool kSized = false;
template <class T>
constexpr bool kSized<T, std::void_t<decltype(T::struct_size)>> = true;

template <class T>
void add_numbers(std::vector<Variant<T>>& all) {
  using Limits = std::numeric_limits<T>;
  all.push_back({"0", Expect::kEither, 0});
  if constexpr (std::is_signed_v<T>) all.push_back({"-1", Expect::kEither, -1});
  if constexpr (std::is_floating_point_v<T>) all.push_back({"NaN", Expect::kFailure, NAN});
  // A large size_t would be a lie about a buffer, which no callee can detect.
  if constexpr (std::is_signed_v<T>) {
    all.push_back({"the least", Expect::kEither, Limits::lowest()});
    all.push_back({"the greatest", Expect::kEither, Limits::max()});
  }
}

inline void add_arrays(World& world, const rowfeed_array& good,
                       std::vector<Variant<const rowfeed_array*>>& all) {
  const auto add = [&](const char* how, Expect expect) -> rowfeed_array& {
    rowfeed_array* copy = world.keep(good);
    all.push_back({how, expect, copy});
    return *copy;
  };
  add("all zeros", Expect::kFailure) = {};
  add("without data", Expect::kFailure).data = nullptr;
  add("without a shape", Expect::kFailure).shape = nullptr;
  add("of no axes", Expect::kEither).ndim = 0;
  add("of -1 axes", Expect::kFailure).ndim = -1;
  add("of 0 bits", Expect::kFailure).dtype.bits = 0;
  add("on no device", Expect::kFailure).device.device_type = 0;
  for (int32_t axis = 0; axis < good.ndim; ++axis) {
    for (const int64_t length : {0, -1}) {
      auto* shape = world.keep(std::vector<int64_t>(good.shape, good.shape + good.ndim));
      shape->data()[axis] = length;
      rowfeed_array& empty = add("empty", length == 0 ? Expect::kEither : Expect::kFailure);
      empty.shape = shape->data();
      empty.data = nullptr;
    }
  }
}

// Each copy has exactly its size on the heap, so that the sanitizer sees a step past it.
template <class T>
void add_sizes(World& world, T* good, std::vector<Variant<T*>>& all) {
  const auto add = [&](const std::string& how, Expect expect, size_t size) {
    auto* words = world.keep(std::vector<size_t>(std::max<size_t>(size / sizeof(size_t), 1)));
    std::memcpy(words->data(), good, std::min(size, sizeof(T)));
    words->front() = size;
    all.push_back({how, expect, reinterpret_cast<T*>(words->data())});
    return words;
  };
  // Collectives have no defaults to stand in for what a short struct lacks.
  const bool optional = !std::is_same_v<T, const rowfeed_collectives>;
  add("of size 0", Expect::kFailure, 0);
  for (size_t size = sizeof(size_t); size < sizeof(T); size += sizeof(size_t)) {
    const std::string at = std::to_string(size);
    add("cut to " + at + " bytes", optional ? Expect::kSuccess : Expect::kEither, size);
    add("with zeros at byte " + at, Expect::kEither, sizeof(T))->at(size / sizeof(size_t)) = 0;
  }
  add("longer", Expect::kSuccess, sizeof(T) + 64);
  add("longer and in use", std::is_const_v<T> ? Expect::kFailure : Expect::kSuccess, sizeof(T) + 64)
      ->back() = 1;
}

// The good value comes first. `Given` is what the probe wrote, and `T` the parameter's type.
template <class T, class Given>
std::vector<Variant<T>> variants(World& world, const Given& given) {
  std::vector<Variant<T>> all{{"good", Expect::kSuccess, static_cast<T>(given)}};
  const T good = all[0].value;
  if constexpr (std::is_arithmetic_v<T>) {
    add_numbers(all);
  } else if constexpr (!std::is_pointer_v<T>) {
    all.push_back({"all zeros", Expect::kFailure, T{}});
  } else if (good != nullptr) {
    all.push_back({"NULL", Expect::kFailure, nullptr});
    if constexpr (std::is_same_v<Given, const char*>) all.push_back({"empty", Expect::kEither, ""});
    if constexpr (std::is_same_v<T, const rowfeed_array*>) add_arrays(world, *good, all);
    if constexpr (kSized<std::remove_pointer_t<T>> && !std::is_same_v<Given, Unfilled>) {
      add_sizes(world, good, all);
    }
    if constexpr (std::is_same_v<Given, List>) {
      all.push_back({"holding NULL", Expect::kFailure, static_cast<T>(world.list(nullptr))});
    }
  }
  return all;
}

template <class T, class Given>
std::vector<Variant<T>> variants(World& world, const Maybe<Given>& given) {
  std::vector<Variant<T>> all = variants<T>(world, given.value);
  all.at(1).expect = Expect::kEither;
  return all;
}

// The functions that have been called.
inline std::set<std::string>& probed() {
  static std::set<std::string> names;
  return names;
}

// What has gone wrong, a line for each call.
inline std::string& faults() {
  static std::string lines;
  return lines;
}

template <class T, class Given>
T good(const Given& given) {
  return static_cast<T>(given);
}

template <class T, class Given>
T good(const Maybe<Given>& given) {
  return static_cast<T>(given.value);
}

// Whether a call has left its new handle, if `argument` receives one, NULL exactly if it failed.
template <class T>
bool settled(T argument, bool failed) {
  if constexpr (std::is_pointer_v<T>) {
    using Target = std::remove_pointer_t<T>;
    if constexpr (std::is_pointer_v<Target> && std::is_class_v<std::remove_pointer_t<Target>> &&
                  !std::is_const_v<Target>) {
      return argument == nullptr || (*argument == nullptr) == failed;
    }
  }
  return true;
}

template <class Result, class... Parameters>
void judge(const std::string& what, Expect expected, Result (*function)(Parameters...),
           const std::tuple<Parameters...>& arguments) {
  if constexpr (std::is_same_v<Result, rowfeed_status>) {
    rowfeed_comm_agree(nullptr, ROWFEED_ERROR_IO, "stale");
    const rowfeed_status status = std::apply(function, arguments);
    const std::string message = rowfeed_last_error();
    const bool failed = status != ROWFEED_OK;
    const bool explained = !message.empty() && message.find("stale") != message.size() - 5;
    const auto tidy = [&](auto... each) { return (settled(each, failed) && ...); };
    if (status == ROWFEED_ERROR_INTERNAL || failed != explained || !std::apply(tidy, arguments) ||
        expected == (failed ? Expect::kSuccess : Expect::kFailure)) {
      faults() += "\n  " + what + " gave status " + std::to_string(status) + ": " + message;
    }
  } else {
    std::apply(function, arguments);
  }
}

// Each call has a world of its own, since it may close or use up what it is given.
template <size_t Spoilt, class Result, class... Parameters, class Make, size_t... All>
void spoil(const std::string& name, Result (*function)(Parameters...), Make make,
           std::index_sequence<All...> /*unused*/) {
  using T = std::tuple_element_t<Spoilt, std::tuple<Parameters...>>;
  for (size_t next = Spoilt == 0 ? 0 : 1;; ++next) {
    World world;
    const auto given = make(world);
    const std::vector<Variant<T>> all = variants<T>(world, std::get<Spoilt>(given));
    if (next >= all.size()) return;
    std::tuple<Parameters...> arguments{good<Parameters>(std::get<All>(given))...};
    std::get<Spoilt>(arguments) = all[next].value;
    judge(name + " with argument " + std::to_string(Spoilt + 1) + " " + all[next].how,
          all[next].expect, function, arguments);
  }
}

template <class Result, class... Parameters, class Make, size_t... All>
void probe(const char* name, Result (*function)(Parameters...), Make make,
           std::index_sequence<All...> all) {
  probed().insert(name);
  (spoil<All>(name, function, make, all), ...);
}

template <class Result, class... Parameters, class Make>
void probe(const char* name, Result (*function)(Parameters...), Make make) {
  probe(name, function, make, std::index_sequence_for<Parameters...>());
}

constexpr int64_t kRows = World::kRows;
constexpr size_t kOne = 1, kRoom = 4096;
constexpr rowfeed_dtype kFloat = rowfeed::dtype_of<float>();

inline char* room(World& w) { return w.keep(std::vector<char>(kRoom))->data(); }

}  // namespace test

// Frees NULL. Every world frees the handles that it has made.
#define PROBE_FREE(name) \
  (rowfeed_##name##_free(nullptr), test::probed().insert("rowfeed_" #name "_free"))

#define PROBE_INIT(name)                                             \
  PROBE(name##_options_init, w.unfilled<rowfeed_##name##_options>(), \
        sizeof(rowfeed_##name##_options))

// For a function that a test calls in its own way.
#define CALL(name) (test::probed().insert("rowfeed_" #name), rowfeed_##name)

// An options struct with its defaults.
#define OPTIONS(name) test::maybe(w.options(rowfeed_##name##_options_init))

// The arguments may use `w`, a test::World.
#define PROBE(name, ...)                        \
  test::probe("rowfeed_" #name, rowfeed_##name, \
              []([[maybe_unused]] test::World& w) { return std::make_tuple(__VA_ARGS__); })

#endif  // ROWFEED_TESTS_PROBE_HPP
