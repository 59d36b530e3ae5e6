// Part of rowfeed.hpp: string ids.
#ifndef ROWFEED_STRINGS_HPP
#define ROWFEED_STRINGS_HPP

#include "core.hpp"

namespace rowfeed {

// String ids, copied end to end in the form that the library takes.
class Strings {
 public:
  // Copies the strings, which are UTF-8.
  Strings(const std::vector<std::string>& strings) : packed_(std::make_shared<Packed>()) {
    std::string& text = packed_->text;
    std::vector<int64_t>& offsets = packed_->offsets;
    offsets.push_back(0);
    for (const std::string& one : strings) {
      text += one;
      offsets.push_back(static_cast<int64_t>(text.size()));
    }
    packed_->raw = {text.data(), text.size(), offsets.data(), offsets.data() + 1, strings.size()};
  }

  // The strings as the C interface takes them. They are valid while this object or a copy lives.
  const rowfeed_strings* get() const { return &packed_->raw; }

 private:
  struct Packed {
    std::string text;
    std::vector<int64_t> offsets;
    rowfeed_strings raw{};
  };
  std::shared_ptr<Packed> packed_;
};

namespace detail {

inline std::vector<std::string> copy_of(const rowfeed_strings& strings) {
  std::vector<std::string> copies;
  copies.reserve(strings.count);
  for (size_t i = 0; i < strings.count; ++i) {
    copies.emplace_back(strings.text + strings.starts[i], strings.text + strings.ends[i]);
  }
  return copies;
}

// As ArrayOption, for strings.
class StringsOption {
 public:
  explicit StringsOption(const rowfeed_strings*& field) : field_(field) {}
  StringsOption(const StringsOption& other) = default;
  ~StringsOption() = default;

  StringsOption& operator=(const StringsOption& other) {
    if (this != &other) {
      strings_ = other.strings_;
      field_() = other.field_();
    }
    return *this;
  }

  StringsOption& operator=(const Strings& strings) {
    strings_ = std::make_shared<const Strings>(strings);
    field_() = strings_->get();
    return *this;
  }

 private:
  Sibling<const rowfeed_strings*> field_;
  std::shared_ptr<const Strings> strings_;
};

}  // namespace detail
}  // namespace rowfeed

#endif  // ROWFEED_STRINGS_HPP
