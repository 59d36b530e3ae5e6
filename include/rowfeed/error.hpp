// Part of rowfeed.hpp: the exception for a status.
#ifndef ROWFEED_ERROR_HPP
#define ROWFEED_ERROR_HPP

#include <stdexcept>
#include <string>

#include "../rowfeed.h"

namespace rowfeed {

// What a failed call throws.
class Error : public std::runtime_error {
 public:
  // An error whose what() is the message.
  Error(rowfeed_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  // The ROWFEED_ERROR_ code that the C function returned.
  rowfeed_status status() const { return status_; }

 private:
  rowfeed_status status_;
};

// Throws an Error, with the message of rowfeed_last_error(), unless the status is ROWFEED_OK.
inline void check(rowfeed_status status) {
  if (status != ROWFEED_OK) throw Error(status, rowfeed_last_error());
}

}  // namespace rowfeed

#endif  // ROWFEED_ERROR_HPP
