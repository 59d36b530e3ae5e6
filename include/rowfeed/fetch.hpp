// Part of rowfeed.hpp: lookups whose rows arrive in the background, from a disk or from other
// ranks.
#ifndef ROWFEED_FETCH_HPP
#define ROWFEED_FETCH_HPP

#include "core.hpp"

namespace rowfeed {

// A lookup in progress. Destroying its last copy cancels it.
class Fetch : public detail::Owner<rowfeed_fetch, rowfeed_fetch_free> {
 public:
  using Owner::Owner;

  // Whether it is over, well or badly, within that time.
  bool wait(double seconds) const {
    int32_t over = 0;
    check(rowfeed_fetch_wait(get(), seconds, &over));
    return over != 0;
  }

  // Whether it is over now.
  bool poll() const { return wait(0); }

  // Waits until it is over, and throws its failure or fills `out`.
  void read(const Output& out, void* stream = nullptr) const {
    check(rowfeed_fetch_read(get(), out.get(), stream));
  }

  // Ends it at once, unless it is over. See rowfeed_fetch_cancel.
  void cancel() const { check(rowfeed_fetch_cancel(get())); }

  // Adds 1 to an eventfd once it is over, for an event loop. See rowfeed_fetch_notify.
  void notify(int eventfd) const { check(rowfeed_fetch_notify(get(), eventfd)); }
};

// Says which of many fetches are over.
class FetchQueue : public detail::Owner<rowfeed_fetch_queue, rowfeed_fetch_queue_free> {
 public:
  using Owner::Owner;

  // A new queue, with no fetches in it.
  FetchQueue() : Owner(detail::create<rowfeed_fetch_queue>(rowfeed_fetch_queue_new)) {}

  // Has `tag` join the queue once the fetch is over.
  void add(const Fetch& fetch, uint64_t tag) const {
    check(rowfeed_fetch_queue_add(get(), fetch.get(), tag));
  }

  // Waits at most that long for the tag of a fetch that is over. Returns whether one came.
  bool take(double seconds, uint64_t& tag) const {
    int32_t found = 0;
    check(rowfeed_fetch_queue_take(get(), seconds, &tag, &found));
    return found != 0;
  }
};

}  // namespace rowfeed

#endif  // ROWFEED_FETCH_HPP
