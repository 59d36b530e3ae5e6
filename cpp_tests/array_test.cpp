// What serves as an input or an output, and results that a lookup allocates.
#include <array>

#include "check.hpp"

namespace {

using Ids = std::vector<int64_t>;
using Values = std::vector<float>;
using Four = std::array<float, 4>;
using rowfeed::Shape;

constexpr rowfeed_status kInvalid = ROWFEED_ERROR_INVALID_ARGUMENT;

// Row i is {2i, 2i + 1}.
rowfeed::Store three_rows() {
  const Values values{0, 1, 2, 3, 4, 5};
  return rowfeed::Store(rowfeed::Tensor({values.data(), {3, 2}}));
}

}  // namespace

static_assert(rowfeed::dtype_of<float>() == ROWFEED_FLOAT32, "dtypes compare");
static_assert(ROWFEED_FLOAT16 != ROWFEED_BFLOAT16, "by their code too");
static_assert(std::is_convertible<Four&, rowfeed::Output>::value, "a std::array is an output");
static_assert(!std::is_convertible<const Four&, rowfeed::Output>::value, "a const one is not");
static_assert(!std::is_convertible<Four, rowfeed::Output>::value, "nor is a temporary");
static_assert(!std::is_convertible<const float (&)[4], rowfeed::Output>::value, "nor const memory");

TEST(a_gather_returns_rows_that_outlive_their_store) {
  const auto rows = three_rows().gather(Ids{2, 0});
  CHECK(rows.shape() == Shape{2, 2} && rows.dtype() == ROWFEED_FLOAT32 && rows.size() == 4);
  CHECK(rows.to_vector<float>() == Values{4, 5, 0, 1} && rows.data<const float>()[1] == 5);
  CHECK_ERROR(ROWFEED_ERROR_BAD_DTYPE, "code 2 and 32 bits", rows.data<int32_t>());
  CHECK(three_rows().tensor().gather<float>({1}) == Values{2, 3});
  CHECK_ERROR(ROWFEED_ERROR_BAD_DTYPE, "float64", three_rows().gather<double>({1}));
  CHECK_ERROR(ROWFEED_ERROR_BAD_ID, "ids[1] is 3", three_rows().gather({0, 3}));
}

TEST(returned_rows_have_the_shape_of_their_ids_and_the_dtype_of_their_options) {
  const rowfeed::Store store = three_rows();
  const Ids ids{2, 7, 1};
  CHECK(store.gather(Ids{}).shape() == Shape{0, 2} && store.gather<float>(Ids{}).empty());
  CHECK(store.gather({ids.data(), Shape{}}).shape() == Shape{2});
  const auto options = rowfeed::GatherOptions().convert_to(ROWFEED_FLOAT64).fill_with(-1);
  const rowfeed::Rows rows = store.lookup({ids.data(), {3, 1}}, options);
  CHECK(rows.shape() == Shape{3, 1, 2});
  CHECK(rows.to_vector<double>() == std::vector<double>{4, 5, -1, -1, 2, 3});
  CHECK_ERROR(kInvalid, "negative", store.gather({ids.data(), {-1}}));
  CHECK_ERROR(ROWFEED_ERROR_OUT_OF_MEMORY, "2^63", store.gather({ids.data(), {INT64_MAX}}));
}

TEST(rows_serve_as_inputs_and_outputs) {
  const rowfeed::Store store = three_rows();
  rowfeed::Rows rows;
  CHECK(rows.size() == 0);
  rows = store.gather({0, 0});
  store.gather({2, 1}, rows);
  const rowfeed::Tensor borrowed = rowfeed::Tensor::borrow(rows);
  rows = rowfeed::Rows();
  rows = store.gather({0, 0});  // would get the same memory
  CHECK(borrowed.gather<float>({0, 1}) == Values{4, 5, 2, 3});
}

TEST(a_flat_output_takes_a_result_of_its_size) {
  const rowfeed::Store store = three_rows();
  Values out(4);
  store.gather(Ids{2, 1}, out);
  CHECK(out == Values{4, 5, 2, 3});
  store.gather_async(Ids{0, 2}).read(out);
  CHECK(out == Values{0, 1, 4, 5});
  rowfeed::Assigner(store.tensor()).subset(Ids{1, 0}, out);
  CHECK(out == Values{2, 3, 0, 1});

  CHECK_ERROR(kInvalid, "out has shape [4], but the result has shape [1, 2]",
              store.gather({0}, out));
  CHECK_ERROR(kInvalid, "out has shape [4, 1]", store.gather({0, 1}, {out.data(), {4, 1}}));
  CHECK_ERROR(kInvalid, "out has shape [2]",
              store.gather({0}, {out.data(), ROWFEED_FLOAT32, {2}, /*strides=*/{2}}));
  CHECK(out == Values{2, 3, 0, 1});
}

TEST(fixed_arrays_are_inputs_and_outputs) {
  const rowfeed::Store store = three_rows();
  const std::array<uint8_t, 2> ids{{2, 0}};
  Four out{};
  store.gather(ids, out);
  CHECK(out == Four{{4, 5, 0, 1}});

  const int32_t plain_ids[] = {1};
  float plain_out[2] = {};
  store.gather(plain_ids, plain_out);
  CHECK(plain_out[0] == 2 && plain_out[1] == 3);

  const rowfeed::Array kept = std::array<int64_t, 2>{{1, 2}};
  CHECK(store.gather<float>(kept) == Values{2, 3, 4, 5});
}

TEST(a_copy_of_a_c_array_has_a_shape_of_its_own) {
  const float values[6] = {};
  auto array = ROWFEED_ARRAY(values, ROWFEED_FLOAT32, size_t{3}, 2);
  const auto copy = array;
  array = ROWFEED_ARRAY(values, ROWFEED_FLOAT32, 1, 6);
  CHECK(rowfeed::Tensor(*&copy).shape() == Shape{3, 2});
  CHECK(rowfeed::Tensor(*&array).shape() == Shape{1, 6});
}
