// GPUs through the C++ wrapper, on whichever libcuda.so.1 the loader finds.
#include <dlfcn.h>

#include <numeric>

#include "check.hpp"

namespace {

template <class... Arguments>
void driver(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  CHECK(library != nullptr);
  CHECK(reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...) == 0);
}

// A vector on GPU 0, whose context stays current.
template <class T>
class OnGpu {
 public:
  explicit OnGpu(const std::vector<T>& values) : size_(values.size()) {
    void* context = nullptr;
    driver("cuInit", 0);
    driver("cuDevicePrimaryCtxRetain", &context, 0);
    driver("cuCtxSetCurrent", context);
    driver("cuMemAlloc_v2", &data_, size_ * sizeof(T));
    driver("cuMemcpyHtoD_v2", data_, values.data(), size_ * sizeof(T));
  }
  OnGpu(const OnGpu&) = delete;
  ~OnGpu() { driver("cuMemFree_v2", data_); }

  rowfeed::Array array() const {
    return {
        data_, rowfeed::dtype_of<T>(), {static_cast<int64_t>(size_)}, {}, {ROWFEED_DEVICE_CUDA, 0}};
  }

  std::vector<T> read() const {
    std::vector<T> values(size_);
    driver("cuMemcpyDtoH_v2", values.data(), data_, size_ * sizeof(T));
    return values;
  }

 private:
  void* data_ = nullptr;
  size_t size_;
};

using Ids = std::vector<int64_t>;
using Values = std::vector<float>;

}  // namespace

TEST(borrowed_copied_and_host_shards_gather_into_device_memory) {
  const OnGpu<float> lent({1, 2}), out(Values(4));
  const rowfeed::Tensor borrowed = rowfeed::Tensor::borrow(lent.array());
  const rowfeed::Tensor host{rowfeed::Array(Values{3, 4})}, copied = host.to_device(0);
  const rowfeed::Tensor tensor = rowfeed::Tensor::concat({&borrowed, &host, &copied});
  tensor.prepare(0);
  tensor.gather(OnGpu<int64_t>({5, 0, 6, 2}).array(), out.array());
  CHECK(out.read() == Values{4, 1, 0, 3});
  CHECK_ERROR(ROWFEED_ERROR_BAD_ID, "ids[2] is 6", tensor.check(0));
  CHECK_ERROR(ROWFEED_ERROR_DEVICE, "no GPU 99", host.to_device(99));
}

TEST(an_imported_store_serves_its_hot_rows_from_the_gpu) {
  Values values(100);
  std::iota(values.begin(), values.end(), 0.0F);
  const rowfeed::Array rows(values);
  const int32_t gpu = 0, group_size = 1;
  rowfeed::StoreOptions options;
  options.hotness = rows.get();
  options.split_ratio = 0.1;
  options.group_devices = &gpu;
  options.group_sizes = &group_size;
  options.group_count = 1;
  const rowfeed::Store exporter(rowfeed::Tensor(rows), options);
  const rowfeed::Store store = rowfeed::Store::from_handle(exporter.export_handle());
  const OnGpu<float> out(Values(3));
  store.prepare(gpu);
  store.gather(Ids{90, 89, 99}, out.array());
  store.check(gpu);
  CHECK(out.read() == Values{90, 89, 99});
  CHECK(store.stats().gpu_hits == 2 && store.stats().pinned_hits == 1);
}

TEST(a_store_without_a_host_copy_outlives_its_source_and_takes_a_capped_gather) {
  Values values(100);
  std::iota(values.begin(), values.end(), 0.0F);
  rowfeed::StoreOptions options;
  options.split_ratio = 0.9;
  options.device = 0;
  options.no_host_copy = 1;
  const rowfeed::Store store(rowfeed::Tensor::borrow(rowfeed::Array(values)), options);
  values.assign(100, -1);
  CHECK(store.stats().gpu_only_bytes == 360 && store.stats().shared_bytes == 40);

  Values on_host(3);
  store.gather(Ids{90, 89, 1}, on_host);
  CHECK(on_host == Values{90, 89, 1});
  rowfeed::GatherOptions capped;
  capped.max_sms = 1;
  const OnGpu<float> out(Values(3));
  store.lookup(Ids{90, 89, 1}, capped, out.array());
  CHECK(out.read() == on_host);
}

TEST(clustering_on_a_gpu_gives_what_the_cpu_gives) {
  const Values values{0, 1, 1, 0, 9, 8, 8, 9, 0, 0};
  const rowfeed::Tensor host{rowfeed::Array(values.data(), {5, 2})};
  const int32_t gpus[] = {0, 99}, cpu = ROWFEED_ON_CPU;
  rowfeed::KMeansOptions options;
  options.devices = gpus;
  options.device_count = 1;
  const rowfeed::KMeans found(host, 2, options), expected(host, 2);
  CHECK(found.centroids() == expected.centroids());
  const OnGpu<int64_t> labels(Ids(5, -1));
  found.predict(host, labels.array().get(), nullptr);
  CHECK(labels.read() == expected.predict(host));
  options.device_count = 2;
  CHECK_ERROR(ROWFEED_ERROR_DEVICE, "no GPU 99", rowfeed::KMeans(host, 2, options));

  rowfeed::AssignerOptions on_cpu;
  on_cpu.devices = &cpu;
  on_cpu.device_count = 1;
  for (const rowfeed::AssignerOptions& where : {rowfeed::AssignerOptions(), on_cpu}) {
    const rowfeed::Assigner assigner(host.to_device(0), where);
    const rowfeed::Assignment step = assigner.assign(rowfeed::Array(&values[2], {2, 2}));
    CHECK(step.labels == Ids{0, 0, 1, 1, 0});
    CHECK(step.sums == std::vector<double>{1, 1, 17, 17});
  }
}
