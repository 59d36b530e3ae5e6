// Part of rowfeed.hpp: references to C handles, and the ways in which C functions give results.
#ifndef ROWFEED_HANDLE_HPP
#define ROWFEED_HANDLE_HPP

#include <type_traits>
#include <vector>

#include "error.hpp"
#include "functions.h"

namespace rowfeed {

namespace detail {

// One overload of retain() for each kind of handle.
#define ROWFEED_RETAIN(kind) \
  inline void retain(const rowfeed_##kind* handle) { check(rowfeed_##kind##_retain(handle)); }
ROWFEED_FOR_EACH_HANDLE(ROWFEED_RETAIN)
#undef ROWFEED_RETAIN

// The base of each class that wraps a C handle. It holds one reference to that handle, or none. A
// copy is another reference to the same object. The library refuses a call on an empty one, as it
// refuses NULL.
template <class T, void (*Free)(T*)>
class Owner {
 public:
  // The type of the C handle, such as rowfeed_store.
  using Handle = T;

  Owner() noexcept = default;

  // Takes over a reference from the C interface. To leave it to its owner, use borrow().
  explicit Owner(T* handle) noexcept : handle_(handle) {}

  // A copy shares the object. A move leaves the other one empty.
  Owner(const Owner& other) : handle_(other.handle_) {
    if (handle_) retain(handle_);
  }

  Owner(Owner&& other) noexcept : handle_(other.release()) {}

  // Frees the reference that this one held, and shares or takes the other's.
  Owner& operator=(const Owner& other) {
    if (this != &other) *this = Owner(other);
    return *this;
  }

  Owner& operator=(Owner&& other) noexcept {
    reset(other.release());
    return *this;
  }

  ~Owner() { reset(nullptr); }

  // Whether it holds a handle.
  explicit operator bool() const noexcept { return handle_ != nullptr; }

  // The C handle, for a call of the C interface. This object still frees it.
  T* get() const noexcept { return handle_; }

  // Leaves this one empty, and its reference for the caller to free.
  T* release() noexcept {
    T* const handle = handle_;
    handle_ = nullptr;
    return handle;
  }

 private:
  void reset(T* handle) noexcept {
    T* const earlier = release();
    handle_ = handle;
    if (earlier) Free(earlier);
  }

  T* handle_ = nullptr;
};

// Calls a function whose last argument receives a new handle.
template <class T, class Function, class... Arguments>
T* create(Function function, Arguments... arguments) {
  T* handle = nullptr;
  check(function(arguments..., &handle));
  return handle;
}

// Calls a function whose last argument is a struct for it to fill.
template <class T, class Function, class... Arguments>
T filled(Function function, Arguments... arguments) {
  T value{};
  value.struct_size = sizeof value;
  check(function(arguments..., &value));
  return value;
}

// Calls a function whose last arguments are a buffer, its capacity and the length needed.
template <class T, class Function, class... Arguments>
std::vector<T> listed(Function function, Arguments... arguments) {
  size_t length = 0;
  check(function(arguments..., nullptr, 0, &length));
  std::vector<T> values(length);
  check(function(arguments..., values.data(), values.size(), &length));
  return values;
}

}  // namespace detail

// A further reference to a handle that stays its owner's: borrow<Store>(pointer).
template <class Wrapper>
Wrapper borrow(const typename Wrapper::Handle* handle) {
  detail::retain(handle);
  return Wrapper(const_cast<typename Wrapper::Handle*>(handle));
}

// The same from an address, such as a Python object's c_pointer.
template <class Wrapper, class Address,
          class = typename std::enable_if<std::is_integral<Address>::value>::type>
Wrapper borrow(Address address) {
  static_assert(sizeof(Address) >= sizeof(void*), "an address does not fit this type");
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return borrow<Wrapper>(reinterpret_cast<const typename Wrapper::Handle*>(address));
}

}  // namespace rowfeed

#endif  // ROWFEED_HANDLE_HPP
