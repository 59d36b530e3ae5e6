// rowfeed_torch.hpp with at::Tensor, in a program that links rowfeed. test_torch_extension.py runs
// it.
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>

#include <rowfeed_torch.hpp>

#undef CHECK  // PyTorch has one too
#include "../../cpp_tests/check.hpp"

namespace pytorch = rowfeed::pytorch;

int main() {
  // Only the table holds this transposed tensor.
  const auto table = rowfeed::Tensor::borrow(pytorch::array(at::arange(6.0).view({2, 3}).t()));
  const at::Tensor wide = at::arange(6.0).zero_().view({2, 3});
  const at::Tensor columns = wide.narrow(1, 1, 2);
  table.gather(pytorch::array(at::arange(1, 3)), pytorch::array(columns),
               pytorch::current_stream(columns));
  const float* values = wide.data_ptr<float>();
  CHECK(std::vector<float>(values, values + 6) == std::vector<float>{0, 1, 4, 0, 2, 5});
  CHECK(pytorch::scalar_type_of(table.dtype()) == at::kFloat);

  const auto invalid = ROWFEED_ERROR_INVALID_ARGUMENT;
  CHECK_ERROR(invalid, "undefined", pytorch::array(at::Tensor()));
  CHECK_ERROR(invalid, "conjugated", pytorch::array(wide.to(at::kComplexFloat).conj()));
  CHECK_ERROR(invalid, "neither on the CPU", pytorch::array(wide.to(at::kMeta)));
  CHECK_ERROR(ROWFEED_ERROR_BAD_DTYPE, "QInt8", pytorch::dtype_of(at::kQInt8));
  std::puts("all is well");
}
