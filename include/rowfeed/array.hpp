// Part of rowfeed.hpp: dtypes, and views of the caller's memory.
#ifndef ROWFEED_ARRAY_HPP
#define ROWFEED_ARRAY_HPP

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "error.hpp"

// Whether two dtypes are the same. It is a template so that a program's own operator is preferred.
template <class = void>
constexpr bool operator==(rowfeed_dtype one, rowfeed_dtype other) {
  return ROWFEED_SAME_DTYPE(one, other);
}

// Whether two dtypes differ.
template <class = void>
constexpr bool operator!=(rowfeed_dtype one, rowfeed_dtype other) {
  return !ROWFEED_SAME_DTYPE(one, other);
}

namespace rowfeed {

// The length of each axis of an array, or the stride along each.
using Shape = std::vector<int64_t>;

// The dtype of an arithmetic type. The others have constants, such as ROWFEED_BFLOAT16.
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

// The element of std::span, or of any view like it. Containers have no element_type.
template <class Span>
using SpanElement = typename std::enable_if<
    std::is_same<decltype(std::declval<const Span&>().data()), typename Span::element_type*>::value,
    typename Span::element_type>::type;

template <class T>
using IfMutable = typename std::enable_if<!std::is_const<T>::value>::type;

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

// An array that a call reads. It is a view of memory that it does not own, except that it keeps a
// temporary vector or std::array alive.
class Array {
 public:
  // A view of any memory. Strides are in elements; none means contiguous row-major.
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

  // A view of contiguous host memory, with the dtype of T.
  template <class T>
  Array(T* data, Shape shape) : Array(data, dtype_of<T>(), std::move(shape)) {}

  // A view with one axis, of a std::vector, a std::array, a C array or a std::span.
  template <class T>
  Array(std::vector<T>& values) : Array(values.data(), {length(values)}) {}

  template <class T>
  Array(const std::vector<T>& values) : Array(values.data(), {length(values)}) {}

  template <class T>
  Array(std::vector<T>&& values)
      : Array(std::make_shared<const std::vector<T>>(std::move(values)), Owning()) {}

  template <class T>
  Array(const std::vector<T>&& values) : Array(std::vector<T>(values)) {}

  template <class T, size_t Length>
  Array(std::array<T, Length>& values) : Array(values.data(), {length(values)}) {}

  template <class T, size_t Length>
  Array(const std::array<T, Length>& values) : Array(values.data(), {length(values)}) {}

  template <class T, size_t Length>
  Array(const std::array<T, Length>&& values)
      : Array(std::vector<T>(values.begin(), values.end())) {}

  template <class T, size_t Length>
  Array(T (&values)[Length]) : Array(&values[0], {static_cast<int64_t>(Length)}) {}

  template <class Span, class = detail::SpanElement<Span>>
  Array(const Span& values) : Array(values.data(), {length(values)}) {}

  // A copy of a few ids: {3, 5}.
  Array(std::initializer_list<int64_t> values) : Array(std::vector<int64_t>(values)) {}

  // The same view, which also keeps `owner` alive.
  Array(const Array& view, std::shared_ptr<const void> owner) : Array(view) {
    owner_ = std::make_shared<const Owners>(view.owner_, std::move(owner));
  }

  // From a rowfeed_array or a DLTensor, whose shape and strides it copies.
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

  // The view as the C interface takes it. It is valid while this Array or a copy of it lives.
  const rowfeed_array* get() const { return &view_->marked.raw; }

 private:
  struct View {
    Shape shape, strides;
    detail::MarkedArray marked;
    std::shared_ptr<const void> values;
  };
  struct Owning {};
  using Owners = std::pair<std::shared_ptr<const void>, std::shared_ptr<const void>>;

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

  template <class Values>
  static int64_t length(const Values& values) {
    return static_cast<int64_t>(values.size());
  }

  // Empty for a count of axes that the library will refuse.
  static Shape axes(const rowfeed_array& raw, const int64_t* values) {
    return values && raw.ndim > 0 && raw.ndim <= detail::kMostAxes
               ? Shape(values, values + raw.ndim)
               : Shape();
  }

  std::shared_ptr<View> view_;
  std::shared_ptr<const void> owner_;
};

// An array that a call fills. It has the result's shape, or one axis with as many elements. Const
// memory or a temporary container does not compile as one, and an Array made from such a thing
// throws.
class Output : public Array {
 public:
  // Takes what an Array is made from, if that can be written to.
  Output(void* data, rowfeed_dtype dtype, Shape shape, Shape strides = {},
         rowfeed_device device = {ROWFEED_DEVICE_CPU, 0})
      : Array(data, dtype, std::move(shape), std::move(strides), device) {}

  template <class T, class = detail::IfMutable<T>>
  Output(T* data, Shape shape) : Array(data, std::move(shape)) {}

  template <class T>
  Output(std::vector<T>& values) : Array(values) {}

  template <class T>
  Output(const std::vector<T>& values) = delete;

  template <class T, size_t Length, class = detail::IfMutable<T>>
  Output(std::array<T, Length>& values) : Array(values) {}

  template <class T, size_t Length>
  Output(const std::array<T, Length>& values) = delete;

  template <class T, size_t Length, class = detail::IfMutable<T>>
  Output(T (&values)[Length]) : Array(values) {}

  template <class Span, class = detail::IfMutable<detail::SpanElement<Span>>>
  Output(const Span& values) : Array(values) {}

  Output(const rowfeed_array& raw) : Output(Array(raw)) {}

  Output(const Array& array) : Array(array) { detail::ensure_fillable(get()); }
};

}  // namespace rowfeed

#endif  // ROWFEED_ARRAY_HPP
