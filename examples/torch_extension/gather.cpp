// A PyTorch operator, rowfeed_example::gather, over a store that Python made.
//
// It uses only PyTorch's stable ABI, so one build serves PyTorch 2.11 and later, and it does not
// link rowfeed: it finds the library when it is first called.
#define TORCH_TARGET_VERSION 0x020b000000000000ULL

#include <dlfcn.h>
#include <rowfeed.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <stdexcept>
#include <vector>

namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

struct Library {
  // The loader knows a library by its SONAME, so this is the very copy that `import rowfeed`
  // loaded. A pointer means nothing to any other.
  void* handle = dlopen("librowfeed.so.1", RTLD_NOW | RTLD_NOLOAD);
  decltype(&rowfeed_store_gather) store_gather = find("rowfeed_store_gather");
  decltype(&rowfeed_last_error) last_error = find("rowfeed_last_error");

  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol find(const char* name) const {
    STD_TORCH_CHECK(handle != nullptr, "librowfeed.so.1 is not loaded; import rowfeed first");
    void* address = dlsym(handle, name);
    STD_TORCH_CHECK(address != nullptr, "this rowfeed has no ", name);
    return {address};
  }
};

rowfeed_dtype dtype_of(const Tensor& tensor) {
  const auto of = [&](uint8_t code) {
    return rowfeed_dtype{code, static_cast<uint8_t>(8 * tensor.element_size()), 1};
  };
  switch (tensor.scalar_type()) {
    case ScalarType::Char:
    case ScalarType::Short:
    case ScalarType::Int:
    case ScalarType::Long:
      return of(ROWFEED_DTYPE_INT);
    case ScalarType::Byte:
    case ScalarType::UInt16:
    case ScalarType::UInt32:
    case ScalarType::UInt64:
      return of(ROWFEED_DTYPE_UINT);
    case ScalarType::Half:
    case ScalarType::Float:
    case ScalarType::Double:
      return of(ROWFEED_DTYPE_FLOAT);
    case ScalarType::ComplexFloat:
    case ScalarType::ComplexDouble:
      return of(ROWFEED_DTYPE_COMPLEX);
    case ScalarType::BFloat16:
      return of(ROWFEED_DTYPE_BFLOAT);
    case ScalarType::Bool:
      return of(ROWFEED_DTYPE_BOOL);
    case ScalarType::Float8_e4m3fn:
      return of(ROWFEED_DTYPE_FLOAT8_E4M3FN);
    case ScalarType::Float8_e4m3fnuz:
      return of(ROWFEED_DTYPE_FLOAT8_E4M3FNUZ);
    case ScalarType::Float8_e5m2:
      return of(ROWFEED_DTYPE_FLOAT8_E5M2);
    case ScalarType::Float8_e5m2fnuz:
      return of(ROWFEED_DTYPE_FLOAT8_E5M2FNUZ);
    case ScalarType::Float8_e8m0fnu:
      return of(ROWFEED_DTYPE_FLOAT8_E8M0FNU);
    default:
      throw std::invalid_argument("rowfeed has no such dtype");
  }
}

// This call of the stable ABI is in PyTorch's CUDA library, which a build for CPUs does not have.
void* current_stream(int32_t gpu) {
  using Function = AOTITorchError(int32_t, void**);
  static void* const library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  STD_TORCH_CHECK(library != nullptr, "libtorch_cuda.so is not loaded");
  static auto* const get =
      reinterpret_cast<Function*>(dlsym(library, "aoti_torch_get_current_cuda_stream"));
  void* stream = nullptr;
  STD_TORCH_CHECK(get != nullptr && get(gpu, &stream) == 0, "PyTorch gave no current stream");
  return stream;
}

// A view of a contiguous tensor.
rowfeed_array array_of(const Tensor& tensor) {
  const rowfeed_device device = tensor.is_cuda()
                                    ? rowfeed_device{ROWFEED_DEVICE_CUDA, tensor.get_device_index()}
                                    : rowfeed_device{ROWFEED_DEVICE_CPU, 0};
  const auto ndim = static_cast<int32_t>(tensor.dim());
  return {tensor.data_ptr(), device, ndim, dtype_of(tensor), tensor.sizes().data(), nullptr, 0};
}

// The store knows row_shape and dtype, and checks them. They are arguments so that a compiled graph
// depends on them: PyTorch caches graphs on disk, and another store may one day have this address.
Tensor gather(int64_t store, const Tensor& ids, const std::vector<int64_t>& row_shape,
              ScalarType dtype) {
  static const Library library;
  const Tensor packed = torch::stable::contiguous(ids);
  std::vector<int64_t> shape(ids.sizes().begin(), ids.sizes().end());
  shape.insert(shape.end(), row_shape.begin(), row_shape.end());
  Tensor rows = torch::stable::new_empty(ids, shape, dtype);

  void* stream = ids.is_cuda() ? current_stream(ids.get_device_index()) : nullptr;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): an operator's schema has no pointer type.
  const auto* pointer = reinterpret_cast<const rowfeed_store*>(store);
  const rowfeed_array wanted = array_of(packed), out = array_of(rows);
  const rowfeed_status status = library.store_gather(pointer, &wanted, &out, stream);
  // In Python these are IndexError and RuntimeError.
  if (status == ROWFEED_ERROR_BAD_ID) throw std::out_of_range(library.last_error());
  if (status != ROWFEED_OK) throw std::runtime_error(library.last_error());
  return rows;
}

}  // namespace

STABLE_TORCH_LIBRARY(rowfeed_example, m) {
  m.def("gather(int store, Tensor ids, int[] row_shape, ScalarType dtype) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(rowfeed_example, CPU, m) { m.impl("gather", TORCH_BOX(&gather)); }

STABLE_TORCH_LIBRARY_IMPL(rowfeed_example, CUDA, m) { m.impl("gather", TORCH_BOX(&gather)); }
