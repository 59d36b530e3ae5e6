// Part of rowfeed.hpp: errors, array views and the ownership of handles.
#ifndef ROWFEED_CORE_HPP
#define ROWFEED_CORE_HPP

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "../rowfeed.h"
#include "functions.h"

namespace rowfeed {

// What a failed call throws.
class Error : public std::runtime_error {
 public:
  Error(rowfeed_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  rowfeed_status status() const { return status_; }

 private:
  rowfeed_status status_;
};

inline void check(rowfeed_status status) {
  if (status != ROWFEED_OK) throw Error(status, rowfeed_last_error());
}

inline void set_threads(int32_t threads) { check(rowfeed_set_threads(threads)); }

inline int32_t get_threads() {
  int32_t threads = 0;
  check(rowfeed_get_threads(&threads));
  return threads;
}

using Shape = std::vector<int64_t>;

// The dtype of an arithmetic type. Spell the others out: {ROWFEED_DTYPE_BFLOAT, 16, 1}.
template <class T>
constexpr rowfeed_dtype dtype_of() {
  static_assert(std::is_arithmetic<T>::value, "give this type's rowfeed_dtype explicitly");
  return {std::is_same<const T, const bool>::value ? ROWFEED_DTYPE_BOOL
          : std::is_floating_point<T>::value       ? ROWFEED_DTYPE_FLOAT
          : std::is_signed<T>::value               ? ROWFEED_DTYPE_INT
                                                   : ROWFEED_DTYPE_UINT,
          8 * sizeof(T), 1};
}

namespace detail {

// The stride of each array that owns its values, whose address tells those from all others.
inline const int64_t* owning_stride() {
  static const int64_t one = 1;
  return &one;
}

constexpr int32_t kMostAxes = 32;

// What Array::get() points to. Over const memory, raw.shape is `shape` and `mark` is &raw, so that
// the plain pointer still tells that the array must not be filled.
struct MarkedArray {
  rowfeed_array raw;
  const rowfeed_array* mark;
  int64_t shape[kMostAxes];
};

inline bool is_const(const rowfeed_array* raw) {
  const auto start = reinterpret_cast<uintptr_t>(raw);
  const uintptr_t shape = start + offsetof(MarkedArray, shape);
  if (!raw || reinterpret_cast<uintptr_t>(raw->shape) != shape) return false;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return *reinterpret_cast<const rowfeed_array* const*>(start + offsetof(MarkedArray, mark)) == raw;
}

inline void ensure_fillable(const rowfeed_array* raw) {
  if (is_const(raw) && raw->data) {
    throw Error(ROWFEED_ERROR_INVALID_ARGUMENT,
                "an output is const or a temporary, so it cannot be filled");
  }
}

}  // namespace detail

// A view of memory that it does not own, except that it keeps a temporary vector alive.
class Array {
 public:
  // Strides are in elements; none means contiguous row-major.
  Array(const void* data, rowfeed_dtype dtype, Shape shape, Shape strides = {},
        rowfeed_device device = {ROWFEED_DEVICE_CPU, 0})
      : view_(std::make_shared<View>(View{std::move(shape), std::move(strides), {}, {}})) {
    if (!view_->strides.empty() && view_->strides.size() != view_->shape.size()) {
      throw Error(ROWFEED_ERROR_INVALID_ARGUMENT, "an array needs one stride for each axis");
    }
    view_->marked.raw = {const_cast<void*>(data),
                         device,
                         static_cast<int32_t>(view_->shape.size()),
                         dtype,
                         view_->shape.data(),
                         view_->strides.empty() ? nullptr : view_->strides.data(),
                         0};
    set_const(true);
  }

  template <class T>
  Array(T* data, rowfeed_dtype dtype, Shape shape, Shape strides = {},
        rowfeed_device device = {ROWFEED_DEVICE_CPU, 0})
      : Array(static_cast<const void*>(data), dtype, std::move(shape), std::move(strides), device) {
    set_const(std::is_const<T>::value);
  }

  template <class T>
  Array(T* data, Shape shape) : Array(data, dtype_of<T>(), std::move(shape)) {}

  template <class T>
  Array(std::vector<T>& values) : Array(values.data(), {length(values)}) {}

  template <class T>
  Array(const std::vector<T>& values) : Array(values.data(), {length(values)}) {}

  template <class T>
  Array(std::vector<T>&& values)
      : Array(std::make_shared<const std::vector<T>>(std::move(values)), Owning()) {}

  template <class T>
  Array(const std::vector<T>&& values) : Array(std::vector<T>(values)) {}

  // From a C array or a DLTensor, whose shape and strides it copies.
  Array(const rowfeed_array& raw)
      : view_(std::make_shared<View>(
            View{axes(raw, raw.shape), axes(raw, raw.strides), {raw, nullptr, {}}, {}})) {
    if (!view_->shape.empty()) view_->marked.raw.shape = view_->shape.data();
    if (!view_->strides.empty()) view_->marked.raw.strides = view_->strides.data();
    set_const(detail::is_const(&raw));
    if (raw.strides == detail::owning_stride() && raw.ndim == 1) {  // its owner may be about to go
      const auto* first = static_cast<const uint8_t*>(raw.data) + raw.byte_offset;
      const auto copy = std::make_shared<std::vector<uint8_t>>(
          first, first + raw.shape[0] * (raw.dtype.bits / 8));
      view_->marked.raw.data = copy->data();
      view_->marked.raw.byte_offset = 0;
      own(copy);
    }
  }

  const rowfeed_array* get() const { return &view_->marked.raw; }

 private:
  struct View {
    Shape shape, strides;
    detail::MarkedArray marked;
    std::shared_ptr<const void> values;
  };
  struct Owning {};

  template <class T>
  Array(const std::shared_ptr<const std::vector<T>>& values, Owning /*tag*/) : Array(*values) {
    own(values);
  }

  void own(std::shared_ptr<const void> values) {
    view_->values = std::move(values);
    view_->marked.raw.strides = detail::owning_stride();
    set_const(true);
  }

  void set_const(bool is_const) {
    detail::MarkedArray& marked = view_->marked;
    marked.mark = is_const ? &marked.raw : nullptr;
    if (is_const && marked.raw.ndim <= detail::kMostAxes) {  // the library refuses more
      std::copy(view_->shape.begin(), view_->shape.end(), marked.shape);
      marked.raw.shape = marked.shape;
    }
  }

  template <class T>
  static int64_t length(const std::vector<T>& values) {
    return static_cast<int64_t>(values.size());
  }

  // Empty for a count of axes that the library will refuse.
  static Shape axes(const rowfeed_array& raw, const int64_t* values) {
    return values && raw.ndim > 0 && raw.ndim <= detail::kMostAxes
               ? Shape(values, values + raw.ndim)
               : Shape();
  }

  std::shared_ptr<View> view_;
};

// An array that a call fills. Const memory or a temporary vector does not compile as one, and an
// Array that was made from such a thing throws.
class Output : public Array {
 public:
  Output(void* data, rowfeed_dtype dtype, Shape shape, Shape strides = {},
         rowfeed_device device = {ROWFEED_DEVICE_CPU, 0})
      : Array(data, dtype, std::move(shape), std::move(strides), device) {}

  template <class T, class = typename std::enable_if<!std::is_const<T>::value>::type>
  Output(T* data, Shape shape) : Array(data, std::move(shape)) {}

  template <class T>
  Output(std::vector<T>& values) : Array(values) {}

  template <class T>
  Output(const std::vector<T>& values) = delete;

  Output(const rowfeed_array& raw) : Output(Array(raw)) {}

  Output(const Array& array) : Array(array) { detail::ensure_fillable(get()); }
};

namespace detail {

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

// One overload of retain() for each kind of handle.
#define ROWFEED_RETAIN(kind) \
  inline void retain(const rowfeed_##kind* handle) { check(rowfeed_##kind##_retain(handle)); }
ROWFEED_FOR_EACH_HANDLE(ROWFEED_RETAIN)
#undef ROWFEED_RETAIN

// One reference to a C handle, or none. A copy is another reference to the same object. The library
// refuses a call on an empty one, as it refuses NULL.
template <class T, void (*Free)(T*)>
class Owner {
 public:
  using Handle = T;

  Owner() noexcept = default;

  // Takes over a reference from the C interface. To leave it to its owner, use borrow().
  explicit Owner(T* handle) noexcept : handle_(handle) {}

  Owner(const Owner& other) : handle_(other.handle_) {
    if (handle_) retain(handle_);
  }

  Owner(Owner&& other) noexcept : handle_(other.release()) {}

  Owner& operator=(const Owner& other) {
    if (this != &other) *this = Owner(other);
    return *this;
  }

  Owner& operator=(Owner&& other) noexcept {
    reset(other.release());
    return *this;
  }

  ~Owner() { reset(nullptr); }

  explicit operator bool() const noexcept { return handle_ != nullptr; }

  T* get() const noexcept { return handle_; }

  // Leaves this one empty, and its reference for the caller to free.
  T* release() noexcept {
    T* const handle = handle_;
    handle_ = nullptr;
    return handle;
  }

 private:
  void reset(T* handle) noexcept {
    T* const earlier = release();
    handle_ = handle;
    if (earlier) Free(earlier);
  }

  T* handle_ = nullptr;
};

// Calls a function whose last argument receives a new handle.
template <class T, class Function, class... Arguments>
T* create(Function function, Arguments... arguments) {
  T* handle = nullptr;
  check(function(arguments..., &handle));
  return handle;
}

// Calls a function whose last argument is a struct for it to fill.
template <class T, class Function, class... Arguments>
T filled(Function function, Arguments... arguments) {
  T value{};
  value.struct_size = sizeof value;
  check(function(arguments..., &value));
  return value;
}

// Calls a function whose last arguments are a buffer, its capacity and the length needed.
template <class T, class Function, class... Arguments>
std::vector<T> listed(Function function, Arguments... arguments) {
  size_t length = 0;
  check(function(arguments..., nullptr, 0, &length));
  std::vector<T> values(length);
  check(function(arguments..., values.data(), values.size(), &length));
  return values;
}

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

// A further reference to a handle that stays its owner's: borrow<Store>(pointer).
template <class Wrapper>
Wrapper borrow(const typename Wrapper::Handle* handle) {
  detail::retain(handle);
  return Wrapper(const_cast<typename Wrapper::Handle*>(handle));
}

// The same from an address, such as a Python object's c_pointer.
template <class Wrapper, class Address,
          class = typename std::enable_if<std::is_integral<Address>::value>::type>
Wrapper borrow(Address address) {
  static_assert(sizeof(Address) >= sizeof(void*), "an address does not fit this type");
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return borrow<Wrapper>(reinterpret_cast<const typename Wrapper::Handle*>(address));
}

// What rowfeed finds on this machine, as JSON.
inline std::string describe_system() {
  return detail::listed<char>(rowfeed_system_describe).data();
}

inline void check_gpu(int32_t device) { check(rowfeed_system_check_gpu(device)); }

// Frees the GPU memory and the pinned memory that rowfeed keeps for later calls.
inline void release_scratch() { check(rowfeed_gpu_release_scratch()); }

}  // namespace rowfeed

#endif  // ROWFEED_CORE_HPP
