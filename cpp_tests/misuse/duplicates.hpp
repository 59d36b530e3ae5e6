// The probes of the search for near-duplicates.
#ifndef ROWFEED_TESTS_DUPLICATES_HPP
#define ROWFEED_TESTS_DUPLICATES_HPP

#include "probe.hpp"

namespace test {

inline void duplicates() {
  PROBE_INIT(duplicates);
  PROBE(duplicates_find, w.tensor(), 0.95, OPTIONS(duplicates), w.ids(kRows),
        maybe(w.keep(int64_t{})), nullptr);
}

}  // namespace test

#endif  // ROWFEED_TESTS_DUPLICATES_HPP
