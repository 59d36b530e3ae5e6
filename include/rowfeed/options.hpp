// Part of rowfeed.hpp: options structs that keep what is assigned to their pointers.
#ifndef ROWFEED_OPTIONS_HPP
#define ROWFEED_OPTIONS_HPP

#include <memory>
#include <string>

#include "array.hpp"

namespace rowfeed {

namespace detail {

// An options struct that starts out with the defaults.
template <class T, rowfeed_status (*Init)(T*, size_t)>
struct Options : T {
  Options() : T() { check(Init(this, sizeof(T))); }
};

// A C string would end silently at a NUL.
inline const char* text(const std::string& value) {
  if (value.find('\0') != std::string::npos) {
    throw Error(ROWFEED_ERROR_INVALID_ARGUMENT, "a path or a name has a NUL character in it");
  }
  return value.c_str();
}

// Refers to a field of the struct that it is part of. It keeps the distance to that field, which
// unlike an address is right in a copy of the struct too.
template <class T>
class Sibling {
 public:
  explicit Sibling(T& field) : offset_(address(field) - address(*this)) {}

  T& operator()() const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return *reinterpret_cast<T*>(address(*this) + offset_);
  }

 private:
  template <class U>
  static uintptr_t address(const U& object) {
    return reinterpret_cast<uintptr_t>(&object);
  }

  uintptr_t offset_;
};

// Takes the place of an options struct's array field, and keeps what is assigned to it. Declare it
// under the field's own name, in a struct derived from the options:
//
//   ArrayOption ids{rowfeed_store_options::ids};
class ArrayOption {
 public:
  explicit ArrayOption(const rowfeed_array*& field) : field_(field) {}
  ArrayOption(const ArrayOption& other) = default;
  ~ArrayOption() = default;

  ArrayOption& operator=(const ArrayOption& other) {
    if (this != &other) {
      array_ = other.array_;
      field_() = other;
    }
    return *this;
  }

  ArrayOption& operator=(const Array& array) {
    array_ = std::make_shared<const Array>(array);
    field_() = array_->get();
    return *this;
  }

  ArrayOption& operator=(const rowfeed_array* raw) {
    array_ = raw ? std::make_shared<const Array>(*raw) : nullptr;
    field_() = raw ? array_->get() : nullptr;
    return *this;
  }

  operator const rowfeed_array*() const { return field_(); }
  const rowfeed_array* operator->() const { return field_(); }

 private:
  Sibling<const rowfeed_array*> field_;
  std::shared_ptr<const Array> array_;
};

// As ArrayOption, for a path or an address. It keeps a copy, so the string that it was given may be
// a temporary.
class TextOption {
 public:
  explicit TextOption(const char*& field) : field_(field) {}
  TextOption(const TextOption& other) = default;
  ~TextOption() = default;

  TextOption& operator=(const TextOption& other) {
    if (this != &other) {
      value_ = other.value_;
      field_() = other.field_();
    }
    return *this;
  }

  TextOption& operator=(const std::string& value) { return *this = text(value); }

  TextOption& operator=(const char* value) {
    value_ = value ? std::make_shared<const std::string>(value) : nullptr;
    field_() = value ? value_->c_str() : nullptr;
    return *this;
  }

  operator const char*() const { return field_(); }

 private:
  Sibling<const char*> field_;
  std::shared_ptr<const std::string> value_;
};

}  // namespace detail

}  // namespace rowfeed

#endif  // ROWFEED_OPTIONS_HPP
