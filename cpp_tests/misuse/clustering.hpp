// The probes of the assigner and k-means.
#ifndef ROWFEED_TESTS_CLUSTERING_HPP
#define ROWFEED_TESTS_CLUSTERING_HPP

#include "probe.hpp"

namespace test {

inline rowfeed_assigner* assigner(World& w) {
  return w.make(rowfeed_assigner_free, rowfeed_assigner_new, w.tensor(), nullptr);
}

inline rowfeed_kmeans* kmeans(World& w) {
  rowfeed_kmeans** made = w.slot(rowfeed_kmeans_free);
  rowfeed::check(rowfeed_kmeans_new(w.tensor(), 2, nullptr, made, nullptr));
  return *made;
}

// It holds labels.
inline rowfeed_kmeans* capped_kmeans(World& w) {
  auto* options = w.options(rowfeed_kmeans_options_init);
  options->max_cluster_rows = kRows / 2;
  rowfeed_kmeans** made = w.slot(rowfeed_kmeans_free);
  rowfeed::check(rowfeed_kmeans_new(w.tensor(), 2, options, made, nullptr));
  return *made;
}

inline const char* kmeans_file(World& w) {
  const char* path = w.path();
  rowfeed::check(rowfeed_kmeans_save(capped_kmeans(w), path, nullptr));
  return path;
}

inline std::vector<uint8_t>& kmeans_bytes(World& w) {
  size_t size = 0;
  rowfeed::check(rowfeed_kmeans_serialize(kmeans(w), nullptr, 0, &size));
  auto& bytes = *w.keep(std::vector<uint8_t>(size));
  rowfeed::check(rowfeed_kmeans_serialize(kmeans(w), bytes.data(), size, &size));
  return bytes;
}

inline void kmeans_results() {
  PROBE_INIT(kmeans_save);
  PROBE(kmeans_save, capped_kmeans(w), w.path(), OPTIONS(kmeans_save));
  PROBE(kmeans_load, kmeans_file(w), OPTIONS(kmeans), w.slot(rowfeed_kmeans_free));
  PROBE(kmeans_serialize, kmeans(w), kmeans_bytes(w).data(), kmeans_bytes(w).size(),
        w.keep(size_t{}));
  PROBE(kmeans_deserialize, kmeans_bytes(w).data(), kmeans_bytes(w).size(), OPTIONS(kmeans),
        w.slot(rowfeed_kmeans_free));
  PROBE(kmeans_get_labels, capped_kmeans(w), maybe(w.ids(kRows)), maybe(w.array<float>({kRows})),
        nullptr);
  PROBE(kmeans_get_ids, kmeans(w), w.keep(static_cast<const int64_t*>(nullptr)));
  PROBE(kmeans_get_string_ids, kmeans(w), w.keep(rowfeed_strings{}));
}

inline void clustering() {
  PROBE_INIT(assigner);
  PROBE(assigner_new, w.tensor(), OPTIONS(assigner), w.slot(rowfeed_assigner_free));
  PROBE(assigner_get_count, assigner(w), w.keep(kRows));
  PROBE(assigner_subset, assigner(w), w.ids(), w.rows(2), nullptr);
  PROBE(assigner_assign, assigner(w), w.rows(2), maybe(w.ids(kRows)),
        maybe(w.array<float>({kRows})), maybe(w.array<double>({2, 2})), maybe(w.array<double>({2})),
        nullptr);
  PROBE_FREE(assigner);
  PROBE_INIT(kmeans);
  PROBE(kmeans_new, w.tensor(), 2, OPTIONS(kmeans), w.slot(rowfeed_kmeans_free), nullptr);
  PROBE(kmeans_get_info, kmeans(w), w.sized<rowfeed_kmeans_info>());
  PROBE(kmeans_get_stats, kmeans(w), 0, w.sized<rowfeed_kmeans_stats>());
  PROBE(kmeans_get_centroids, kmeans(w), w.rows(2), nullptr);
  PROBE(kmeans_predict, kmeans(w), w.tensor(), maybe(w.ids(kRows)), maybe(w.array<float>({kRows})),
        nullptr);
  PROBE(kmeans_from_centroids, w.rows(2), OPTIONS(kmeans), w.slot(rowfeed_kmeans_free), nullptr);
  PROBE(kmeans_checksum_rows, kmeans(w), w.tensor(), w.keep(uint64_t{}));
  PROBE_FREE(kmeans);
  kmeans_results();
}

}  // namespace test

#endif  // ROWFEED_TESTS_CLUSTERING_HPP
