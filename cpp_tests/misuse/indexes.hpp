// The probes of indexes and their builder.
#ifndef ROWFEED_TESTS_INDEXES_HPP
#define ROWFEED_TESTS_INDEXES_HPP

#include "probe.hpp"

namespace test {

inline const char* index_file(World& w) {
  const char* path = w.path();
  rowfeed::check(rowfeed_index_build(w.tensor(), nullptr, "IVF2,Flat", path, nullptr, nullptr));
  return path;
}

inline rowfeed_index* opened(World& w) {
  return w.make(rowfeed_index_free, rowfeed_index_open, index_file(w));
}

inline rowfeed_index_builder* index_builder(World& w) {
  return w.make(rowfeed_index_builder_free, rowfeed_index_builder_new, "Flat", World::kColumns,
                w.path(), nullptr);
}

// It also refuses spoilt blocks. It has rows for one block only, and so ends a count that is huge.
inline int32_t read_block(void* /*context*/, int64_t start, int64_t stop,
                          rowfeed_index_block* block) {
  World w;
  const bool refused = CALL(index_block_set)(nullptr, w.rows(), nullptr) != ROWFEED_OK &&
                       CALL(index_block_set)(block, nullptr, nullptr) != ROWFEED_OK &&
                       CALL(index_block_set)(block, w.rows(0), w.ids(0)) != ROWFEED_OK;
  if (!refused) test::faults() += "\n  rowfeed_index_block_set took a spoilt argument";
  rowfeed_comm_agree(nullptr, ROWFEED_ERROR_IO, "stale");
  return start == 0 ? rowfeed_index_block_set(block, w.rows(stop), nullptr) : 1;
}

inline void indexes() {
  PROBE_INIT(index_builder);
  PROBE(index_build, w.tensor(), maybe(w.ids(kRows)), "IVF2,Flat", w.path(), maybe(w.path()),
        OPTIONS(index_builder));
  PROBE(index_add, index_file(w), w.tensor(), maybe(w.ids(kRows)), maybe(w.path()),
        OPTIONS(index_builder), maybe(w.keep(kRows)));
  PROBE(index_builder_new, "Flat", 2, w.path(), OPTIONS(index_builder),
        w.slot(rowfeed_index_builder_free));
  PROBE(index_builder_open, index_file(w), w.path(), OPTIONS(index_builder),
        w.slot(rowfeed_index_builder_free));
  PROBE(index_builder_train, index_builder(w), w.tensor());
  PROBE(index_builder_add, index_builder(w), w.tensor(), maybe(w.ids(kRows)));
  PROBE(index_builder_add_blocks, index_builder(w), kRows, read_block, nullptr, maybe(w.ids(kRows)),
        maybe("print"));
  PROBE(index_builder_write, index_builder(w), w.path());
  PROBE(index_builder_get_count, index_builder(w), w.keep(kRows));
  PROBE_FREE(index_builder);
  PROBE_INIT(index_search);
  PROBE(index_open, index_file(w), w.slot(rowfeed_index_free));
  PROBE(index_get_info, opened(w), w.sized<rowfeed_index_info>());
  PROBE(index_search, opened(w), w.rows(3), 2, OPTIONS(index_search), w.rows(3),
        w.array<int64_t>({3, 2}), nullptr);
  PROBE(index_recall, opened(w), w.tensor(), maybe(w.ids(kRows)), w.rows(3), 2,
        OPTIONS(index_search), w.keep(0.0));
  PROBE(index_checksum, opened(w), w.keep(uint64_t{}));
  PROBE_FREE(index);
}

}  // namespace test

#endif  // ROWFEED_TESTS_INDEXES_HPP
