// Clusters six numbers, and prints the sum of each batch of one cluster, the least first.
#include <cstdio>
#include <rowfeed.hpp>
#include <set>

int main() {
  const std::vector<float> rows = {1, 100, 2, 101, 3, 102};
  const rowfeed::Tensor table(rowfeed::Array(rows.data(), {6, 1}));
  rowfeed::GroupSampler::Options options;
  options.batch_size = 3;
  const rowfeed::GroupSampler sampler(rowfeed::KMeans(table, 2).predict(table), options);
  const auto found = rowfeed::Store(table).gather<float>(sampler.indices(0));
  const std::set<float> sums = {found[0] + found[1] + found[2], found[3] + found[4] + found[5]};
  for (const float sum : sums) std::printf("%g\n", sum);
}
