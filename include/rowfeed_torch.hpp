// PyTorch's tensors, dtypes and current stream as rowfeed's, for an extension in C++.
//
//   store.gather(pytorch::array(ids), pytorch::array(out), pytorch::current_stream(out));
//
// A tensor is an at::Tensor or a torch::stable::Tensor; include the header of the one that you use.
// This needs no CUDA toolkit. To leave rowfeed unlinked, also include rowfeed_dlopen.hpp.
#ifndef ROWFEED_TORCH_HPP
#define ROWFEED_TORCH_HPP

#include <dlfcn.h>
#include <torch/headeronly/core/ScalarType.h>

#include <stdexcept>

#include "rowfeed.hpp"

// It is not called torch, which `using namespace rowfeed` would make ambiguous.
namespace rowfeed::pytorch {

// PyTorch's type for a dtype, in both its stable ABI and ATen.
using ScalarType = ::torch::headeronly::ScalarType;

namespace detail {

struct SameType {
  ScalarType theirs;
  rowfeed_dtype ours;
};

inline constexpr SameType kTypes[] = {
    {ScalarType::Bool, ROWFEED_BOOL},
    {ScalarType::Char, ROWFEED_INT8},
    {ScalarType::Short, ROWFEED_INT16},
    {ScalarType::Int, ROWFEED_INT32},
    {ScalarType::Long, ROWFEED_INT64},
    {ScalarType::Byte, ROWFEED_UINT8},
    {ScalarType::UInt16, ROWFEED_UINT16},
    {ScalarType::UInt32, ROWFEED_UINT32},
    {ScalarType::UInt64, ROWFEED_UINT64},
    {ScalarType::Half, ROWFEED_FLOAT16},
    {ScalarType::Float, ROWFEED_FLOAT32},
    {ScalarType::Double, ROWFEED_FLOAT64},
    {ScalarType::BFloat16, ROWFEED_BFLOAT16},
    {ScalarType::ComplexFloat, ROWFEED_COMPLEX64},
    {ScalarType::ComplexDouble, ROWFEED_COMPLEX128},
    {ScalarType::Float8_e4m3fn, ROWFEED_FLOAT8_E4M3FN},
    {ScalarType::Float8_e4m3fnuz, ROWFEED_FLOAT8_E4M3FNUZ},
    {ScalarType::Float8_e5m2, ROWFEED_FLOAT8_E5M2},
    {ScalarType::Float8_e5m2fnuz, ROWFEED_FLOAT8_E5M2FNUZ},
    {ScalarType::Float8_e8m0fnu, ROWFEED_FLOAT8_E8M0FNU},
};

// Whether the tensor's values are not those in its memory. The stable ABI cannot ask, but
// PyTorch resolves such a tensor before it calls an operator.
template <class TorchTensor>
auto is_lazy(const TorchTensor& tensor, int /*preferred*/) -> decltype(tensor.is_conj()) {
  return tensor.is_conj() || tensor.is_neg();
}

template <class TorchTensor>
bool is_lazy(const TorchTensor& /*tensor*/, long /*otherwise*/) {
  return false;
}

// This call of the stable ABI is in PyTorch's CUDA library, which a build for CPUs does not have.
using GetStream = int32_t (*)(int32_t gpu, void** stream);
inline GetStream find_get_stream() {
  void* const library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  void* const found = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
  if (!found) throw Error(ROWFEED_ERROR_DEVICE, "this process has no PyTorch with CUDA");
  return reinterpret_cast<GetStream>(found);
}

}  // namespace detail

// rowfeed's dtype for one of PyTorch's. It throws if there is none.
inline rowfeed_dtype dtype_of(ScalarType type) {
  for (const detail::SameType& same : detail::kTypes) {
    if (same.theirs == type) return same.ours;
  }
  throw Error(ROWFEED_ERROR_BAD_DTYPE, std::string("rowfeed has no dtype for ") +
                                           ::torch::headeronly::toString(type) +
                                           "; convert the tensor");
}

// PyTorch's dtype for one of rowfeed's. It throws if there is none.
inline ScalarType scalar_type_of(rowfeed_dtype type) {
  for (const detail::SameType& same : detail::kTypes) {
    if (ROWFEED_SAME_DTYPE(same.ours, type)) return same.theirs;
  }
  throw Error(ROWFEED_ERROR_BAD_DTYPE, "PyTorch has no dtype of code " + std::to_string(type.code) +
                                           " and " + std::to_string(type.bits) + " bits");
}

// Where the tensor's memory is. It throws unless that is the CPU or a CUDA device.
template <class TorchTensor>
rowfeed_device device_holding(const TorchTensor& tensor) {
  if (tensor.is_cuda()) return {ROWFEED_DEVICE_CUDA, static_cast<int32_t>(tensor.get_device())};
  if (tensor.is_cpu()) return {ROWFEED_DEVICE_CPU, 0};
  throw Error(ROWFEED_ERROR_INVALID_ARGUMENT,
              "a tensor is neither on the CPU nor on a CUDA device; move it to one");
}

// A view of the tensor, with its strides, as an input or an output. It keeps the tensor alive.
template <class TorchTensor>
Array array(const TorchTensor& tensor) {
  if (!tensor.defined()) throw Error(ROWFEED_ERROR_INVALID_ARGUMENT, "a tensor is undefined");
  if (detail::is_lazy(tensor, 0)) {
    throw Error(ROWFEED_ERROR_INVALID_ARGUMENT,
                "a tensor is a conjugated or negated view; call resolve_conj and resolve_neg");
  }
  const rowfeed_device place = device_holding(tensor);
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  const Array view(tensor.data_ptr(), dtype_of(tensor.scalar_type()),
                   Shape(sizes.begin(), sizes.end()), Shape(strides.begin(), strides.end()), place);
  return Array(view, std::make_shared<const TorchTensor>(tensor));
}

// This thread's current stream on the tensor's GPU, or null for a tensor on the CPU.
template <class TorchTensor>
void* current_stream(const TorchTensor& tensor) {
  if (!tensor.is_cuda()) return nullptr;
  static const detail::GetStream get = detail::find_get_stream();
  void* stream = nullptr;
  if (get(device_holding(tensor).device_id, &stream) != 0) {
    throw Error(ROWFEED_ERROR_DEVICE, "PyTorch gave no current stream");
  }
  return stream;
}

// Returns work(). A bad id leaves it as std::out_of_range, which Python raises as an IndexError.
// Any other Error is a RuntimeError there.
template <class Work>
auto with_python_errors(Work work) {
  try {
    return work();
  } catch (const Error& error) {
    if (error.status() == ROWFEED_ERROR_BAD_ID) throw std::out_of_range(error.what());
    throw;
  }
}

}  // namespace rowfeed::pytorch

#endif  // ROWFEED_TORCH_HPP
