// Part of rowfeed.hpp: host memory that a lookup allocates for its result.
#ifndef ROWFEED_ROWS_HPP
#define ROWFEED_ROWS_HPP

#include <limits>

#include "core.hpp"

namespace rowfeed {

// Pooled host memory for a large output.
class Buffer : public detail::Owner<rowfeed_buffer, rowfeed_buffer_free> {
 public:
  Buffer() = default;

  // Takes over a C handle. It is a template so that Buffer(0) is a size and not a null pointer.
  template <class T, class = typename std::enable_if<std::is_same<T, Handle>::value>::type>
  explicit Buffer(T* handle) : Owner(handle) {}

  // Takes that many bytes from the pool. See rowfeed_buffer_new.
  explicit Buffer(size_t bytes)
      : Owner(detail::create<rowfeed_buffer>(rowfeed_buffer_new, bytes)) {}

  // The first byte.
  void* data() const { return rowfeed_buffer_get_data(get()); }
};

namespace detail {

inline Shape shape_of(const rowfeed_layout& layout) {
  return Shape(layout.shape, layout.shape + layout.ndim);
}

inline Shape shape_of(const rowfeed_array& array) {
  return Shape(array.shape, array.shape + array.ndim);
}

// The bytes of an array of that shape.
inline size_t byte_size(const Shape& shape, size_t element_bytes) {
  const auto is_negative = [](int64_t length) { return length < 0; };
  if (std::any_of(shape.begin(), shape.end(), is_negative)) {
    throw Error(ROWFEED_ERROR_INVALID_ARGUMENT, "a shape has a negative length");
  }
  if (std::count(shape.begin(), shape.end(), 0) > 0) return 0;
  size_t bytes = element_bytes;
  for (const int64_t length : shape) {
    if (bytes > static_cast<size_t>(std::numeric_limits<int64_t>::max() / length)) {
      throw Error(ROWFEED_ERROR_OUT_OF_MEMORY, "the result would have over 2^63 bytes");
    }
    bytes *= static_cast<size_t>(length);
  }
  return bytes;
}

}  // namespace detail

// The shape of a lookup's result: that of the ids, then that of a row of a table of that shape.
inline Shape result_shape(const Array& ids, const Shape& table_shape) {
  const rowfeed_array& given = *ids.get();
  const bool has_shape = given.shape && given.ndim >= 0 && given.ndim <= detail::kMostAxes;
  // Ids without one are a single id, or the library's to refuse.
  Shape shape = has_shape ? detail::shape_of(given) : Shape();
  if (!table_shape.empty()) shape.insert(shape.end(), table_shape.begin() + 1, table_shape.end());
  return shape;
}

// A contiguous array in pooled host memory. Copies share that memory. It serves as an input or an
// output of any call.
class Rows : public Array {
 public:
  // An array with no elements.
  Rows() : Array(static_cast<uint8_t*>(nullptr), Shape{0}) {}

  // Allocates an array of that dtype and shape. Its values are not set.
  Rows(rowfeed_dtype type, const Shape& lengths)
      : Rows(std::make_shared<Buffer>(detail::byte_size(lengths, type.bits / 8U)), type, lengths) {}

  // The length of each axis.
  Shape shape() const { return detail::shape_of(*get()); }

  // The type of the elements.
  rowfeed_dtype dtype() const { return get()->dtype; }

  // The number of elements.
  size_t size() const { return detail::byte_size(shape(), 1); }

  // The first element.
  void* data() const { return get()->data; }

  // The first element. It throws unless the elements are of type T.
  template <class T>
  T* data() const {
    if (!ROWFEED_SAME_DTYPE(dtype_of<T>(), dtype())) {
      throw Error(ROWFEED_ERROR_BAD_DTYPE,
                  "the rows have dtype code " + std::to_string(dtype().code) + " and " +
                      std::to_string(dtype().bits) +
                      " bits, which is not the type asked for; compare dtype() first");
    }
    return static_cast<T*>(data());
  }

  // A copy of the elements, in row-major order. It throws unless they are of type T.
  template <class T>
  std::vector<T> to_vector() const {
    return std::vector<T>(data<T>(), data<T>() + size());
  }

 private:
  Rows(const std::shared_ptr<Buffer>& memory, rowfeed_dtype type, const Shape& lengths)
      : Array(Array(memory->data(), type, lengths), memory) {}
};

}  // namespace rowfeed

#endif  // ROWFEED_ROWS_HPP
