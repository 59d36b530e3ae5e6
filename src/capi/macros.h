/* Whether this header is of that release or a later one. It works in #if. */
#define ROWFEED_VERSION_AT_LEAST(major, minor, patch)                                         \
  (ROWFEED_VERSION_MAJOR * 1000000 + ROWFEED_VERSION_MINOR * 1000 + ROWFEED_VERSION_PATCH >= \
   (major) * 1000000 + (minor) * 1000 + (patch))

#ifdef __cplusplus
#define ROWFEED_MAKE_DTYPE(code, bits) (rowfeed_dtype{code, bits, 1})
#else
#define ROWFEED_MAKE_DTYPE(code, bits) ((rowfeed_dtype){code, bits, 1})
#endif

/* Every rowfeed_dtype. */
#define ROWFEED_BOOL ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_BOOL, 8)
#define ROWFEED_INT8 ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_INT, 8)
#define ROWFEED_INT16 ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_INT, 16)
#define ROWFEED_INT32 ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_INT, 32)
#define ROWFEED_INT64 ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_INT, 64)
#define ROWFEED_UINT8 ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_UINT, 8)
#define ROWFEED_UINT16 ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_UINT, 16)
#define ROWFEED_UINT32 ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_UINT, 32)
#define ROWFEED_UINT64 ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_UINT, 64)
#define ROWFEED_FLOAT16 ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_FLOAT, 16)
#define ROWFEED_FLOAT32 ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_FLOAT, 32)
#define ROWFEED_FLOAT64 ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_FLOAT, 64)
#define ROWFEED_BFLOAT16 ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_BFLOAT, 16)
#define ROWFEED_COMPLEX64 ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_COMPLEX, 64)
#define ROWFEED_COMPLEX128 ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_COMPLEX, 128)
#define ROWFEED_FLOAT8_E4M3FN ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_FLOAT8_E4M3FN, 8)
#define ROWFEED_FLOAT8_E4M3FNUZ ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_FLOAT8_E4M3FNUZ, 8)
#define ROWFEED_FLOAT8_E5M2 ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_FLOAT8_E5M2, 8)
#define ROWFEED_FLOAT8_E5M2FNUZ ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_FLOAT8_E5M2FNUZ, 8)
#define ROWFEED_FLOAT8_E8M0FNU ROWFEED_MAKE_DTYPE(ROWFEED_DTYPE_FLOAT8_E8M0FNU, 8)

/* Whether two dtypes are the same. It evaluates each more than once. */
#define ROWFEED_SAME_DTYPE(a, b) \
  ((a).code == (b).code && (a).bits == (b).bits && (a).lanes == (b).lanes)

/*
 * A contiguous array in host memory, from its data, its dtype and the length of each axis:
 *
 *   rowfeed_store_gather(store, &ROWFEED_ARRAY(ids, ROWFEED_INT64, n),
 *                        &ROWFEED_ARRAY(out, ROWFEED_FLOAT32, n, 128), NULL);
 *
 * To keep one, declare it as rowfeed_array in C, where it lasts until the end of the block, and as
 * auto in C++. In both languages, & gives what the functions take.
 */
#define ROWFEED_ARRAY(data, dtype, ...) \
  ROWFEED_ARRAY_ON(ROWFEED_DEVICE_CPU, 0, data, dtype, __VA_ARGS__)

/* The same in the memory of the GPU with that ordinal. */
#define ROWFEED_GPU_ARRAY(gpu, data, dtype, ...) \
  ROWFEED_ARRAY_ON(ROWFEED_DEVICE_CUDA, gpu, data, dtype, __VA_ARGS__)

#ifdef __cplusplus
extern "C++" {
/* C++ has no compound literals, so this holds the shape. It neither throws nor allocates. */
template <size_t Axes>
class rowfeed_shaped_array {
 public:
  template <class... Lengths>
  rowfeed_shaped_array(rowfeed_device device, const void *data, rowfeed_dtype dtype,
                       Lengths... lengths)
      : shape_{static_cast<int64_t>(lengths)...},
        array_{const_cast<void *>(data), device, Axes, dtype, shape_, nullptr, 0} {}

  rowfeed_shaped_array(const rowfeed_shaped_array &other) { *this = other; }

  rowfeed_shaped_array &operator=(const rowfeed_shaped_array &other) {  // NOLINT: safe on itself
    for (size_t axis = 0; axis < Axes; ++axis) shape_[axis] = other.shape_[axis];
    array_ = other.array_;
    array_.shape = shape_;
    return *this;
  }

  const rowfeed_array *operator&() const { return &array_; }

 private:
  int64_t shape_[Axes];
  rowfeed_array array_;
};

struct rowfeed_shaped_arrays {
  template <class... Lengths>
  static rowfeed_shaped_array<sizeof...(Lengths)> make(rowfeed_device device, const void *data,
                                                       rowfeed_dtype dtype, Lengths... lengths) {
    return {device, data, dtype, lengths...};
  }
};
}
#define ROWFEED_ARRAY_ON(type, id, data, dtype, ...) \
  rowfeed_shaped_arrays::make(rowfeed_device{type, id}, data, dtype, __VA_ARGS__)
#else
#define ROWFEED_ARRAY_ON(type, id, data, dtype, ...)                                 \
  ((rowfeed_array){(void *)(data), {type, id},                                       \
                   (int32_t)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)),    \
                   dtype, (const int64_t[]){__VA_ARGS__}, NULL, 0})
#endif
