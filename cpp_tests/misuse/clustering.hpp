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
}

}  // namespace test

#endif  // ROWFEED_TESTS_CLUSTERING_HPP
