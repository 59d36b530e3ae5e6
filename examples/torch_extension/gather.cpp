// PyTorch operators over objects that Python made: a store, a sampler and a partitioned store. Each
// takes the object's c_pointer.
//
// They use only PyTorch's stable ABI, so one build serves PyTorch 2.11 and later. They do not link
// rowfeed: the first call finds the library that `import rowfeed` loaded.
#define TORCH_TARGET_VERSION 0x020b000000000000ULL

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <rowfeed_dlopen.hpp>
#include <rowfeed_torch.hpp>

namespace {

namespace pytorch = rowfeed::pytorch;
using torch::stable::Tensor;

// The store knows row_shape and dtype, and checks them. They are arguments so that a compiled graph
// depends on them: PyTorch caches graphs on disk, and another store may one day have this address.
Tensor gather(int64_t pointer, const Tensor& ids, const std::vector<int64_t>& row_shape,
              pytorch::ScalarType dtype) {
  std::vector<int64_t> shape(ids.sizes().begin(), ids.sizes().end());
  shape.insert(shape.end(), row_shape.begin(), row_shape.end());
  Tensor rows = torch::stable::new_empty(ids, shape, dtype);
  const auto store = rowfeed::borrow<rowfeed::Store>(pointer);
  const rowfeed::Array wanted = pytorch::array(torch::stable::contiguous(ids));
  pytorch::with_python_errors(
      [&] { store.gather(wanted, pytorch::array(rows), pytorch::current_stream(rows)); });
  return rows;
}

// `count` of this rank's samples, from a position in an epoch on.
Tensor samples(int64_t pointer, int64_t epoch, int64_t position, int64_t count) {
  Tensor ids = torch::stable::empty({count}, pytorch::ScalarType::Long);
  const auto sampler = rowfeed::borrow<rowfeed::GroupSampler>(pointer);
  sampler.slice(static_cast<uint64_t>(epoch), position, pytorch::array(ids));
  return ids;
}

// Collective. The rows of `ids`, from the ranks that own them.
Tensor exchange(int64_t pointer, const std::string& table, const Tensor& ids) {
  const auto parts = rowfeed::borrow<rowfeed::PartitionedStore>(pointer);
  Tensor rows;
  std::vector<rowfeed::PartitionedStore::Lookup> lookups;
  try {
    const rowfeed::Array wanted = pytorch::array(torch::stable::contiguous(ids));
    rows = torch::stable::new_empty(ids, rowfeed::result_shape(wanted, parts.shape(table)),
                                    pytorch::scalar_type_of(parts.local(table).dtype()));
    lookups.push_back({table, wanted, pytorch::array(rows)});
  } catch (const std::exception& error) {
    parts.decline_exchange(error.what());  // or else the other ranks would wait
    throw;
  }
  pytorch::with_python_errors([&] { parts.exchange(lookups, pytorch::current_stream(rows)); });
  return rows;
}

}  // namespace

STABLE_TORCH_LIBRARY(rowfeed_example, m) {
  m.def("gather(int store, Tensor ids, int[] row_shape, ScalarType dtype) -> Tensor");
  m.def("samples(int sampler, int epoch, int position, int count) -> Tensor");
  m.def("exchange(int parts, str table, Tensor ids) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(rowfeed_example, CompositeExplicitAutograd, m) {
  m.impl("gather", TORCH_BOX(&gather));
  m.impl("samples", TORCH_BOX(&samples));
  m.impl("exchange", TORCH_BOX(&exchange));
}
