// Strict C99 that links nothing: loads the library, uses it and unloads it, several times over.
// It is also compiled as C++ without exceptions.
#include <rowfeed_dlopen.h>
#include <stdlib.h>

#if !ROWFEED_VERSION_AT_LEAST(0, 0, 999) ||                                 \
    !ROWFEED_VERSION_AT_LEAST(ROWFEED_VERSION_MAJOR, ROWFEED_VERSION_MINOR, \
                              ROWFEED_VERSION_PATCH) ||                     \
    ROWFEED_VERSION_AT_LEAST(ROWFEED_VERSION_MAJOR, ROWFEED_VERSION_MINOR + 1, 0)
#error "versions are compared wrongly"
#endif

enum { ROWS = 100000, ROUNDS = 3 };

static void require(int holds, const char* what) {
  if (!holds) {
    printf("FAILED: %s\n", what);
    exit(1);
  }
}

#define CHECK(condition) require(condition, #condition)

static void use(const rowfeed_api* api) {
  static int32_t labels[ROWS][2], ids[ROWS], found[2 * ROWS];
  rowfeed_tensor* tensor = NULL;
  rowfeed_store* store = NULL;
#ifdef __cplusplus
  const auto asked = ROWFEED_ARRAY(ids, ROWFEED_INT32, ROWS);
#else
  const rowfeed_array asked = ROWFEED_ARRAY(ids, ROWFEED_INT32, ROWS);
#endif

  for (int32_t i = 0; i < ROWS; ++i) {
    labels[i][1] = 3 * i;
    ids[i] = ROWS - 1 - i;
    found[2 * i + 1] = -1;
  }
  CHECK(strcmp(api->version(), ROWFEED_VERSION) == 0);
  CHECK(api->set_threads(2) == ROWFEED_OK);
  CHECK(api->tensor_new(&ROWFEED_ARRAY(labels, ROWFEED_INT32, ROWS, 2), &tensor) == ROWFEED_OK);
  CHECK(api->store_new(tensor, NULL, &store) == ROWFEED_OK);
  api->tensor_free(tensor);
  CHECK(api->store_retain(store) == ROWFEED_OK);
  api->store_free(store);
  CHECK(api->store_gather(store, &asked, &ROWFEED_ARRAY(found, ROWFEED_INT32, 2L * ROWS), NULL) ==
        ROWFEED_OK);
  for (int32_t i = 0; i < ROWS; ++i) CHECK(found[2 * i + 1] == 3 * ids[i]);

  ids[17] = ROWS;
  CHECK(api->store_gather(store, &asked, &ROWFEED_ARRAY(found, ROWFEED_INT32, ROWS, 2), NULL) ==
        ROWFEED_ERROR_BAD_ID);
  CHECK(strcmp(api->last_error(), "ids[17] is 100000, but the store has 100000 rows") == 0);
  api->store_free(store);
  api->store_free(NULL);
}

// The library names each dtype in a message, which shows that it knows the constant by that name.
static void check_dtype(const rowfeed_api* api, rowfeed_dtype dtype, const char* name) {
  const int64_t values[2] = {0, 0};
  int64_t out[2];
  char expected[64];
  rowfeed_tensor* tensor = NULL;
  const rowfeed_dtype other = ROWFEED_SAME_DTYPE(dtype, ROWFEED_INT8) ? ROWFEED_BOOL : ROWFEED_INT8;
  CHECK(api->tensor_new(&ROWFEED_ARRAY(values, other, 1), &tensor) == ROWFEED_OK);
  CHECK(api->tensor_gather(tensor, &ROWFEED_ARRAY(values, ROWFEED_INT64, 1),
                           &ROWFEED_ARRAY(out, dtype, 1), NULL) == ROWFEED_ERROR_BAD_DTYPE);
  snprintf(expected, sizeof expected, "out has dtype %s,", name);
  require(strstr(api->last_error(), expected) != NULL, expected);
  api->tensor_free(tensor);
}

static void check_dtypes(const rowfeed_api* api) {
  check_dtype(api, ROWFEED_BOOL, "bool");
  check_dtype(api, ROWFEED_INT8, "int8");
  check_dtype(api, ROWFEED_INT16, "int16");
  check_dtype(api, ROWFEED_INT32, "int32");
  check_dtype(api, ROWFEED_INT64, "int64");
  check_dtype(api, ROWFEED_UINT8, "uint8");
  check_dtype(api, ROWFEED_UINT16, "uint16");
  check_dtype(api, ROWFEED_UINT32, "uint32");
  check_dtype(api, ROWFEED_UINT64, "uint64");
  check_dtype(api, ROWFEED_FLOAT16, "float16");
  check_dtype(api, ROWFEED_FLOAT32, "float32");
  check_dtype(api, ROWFEED_FLOAT64, "float64");
  check_dtype(api, ROWFEED_BFLOAT16, "bfloat16");
  check_dtype(api, ROWFEED_COMPLEX64, "complex64");
  check_dtype(api, ROWFEED_COMPLEX128, "complex128");
  check_dtype(api, ROWFEED_FLOAT8_E4M3FN, "float8_e4m3fn");
  check_dtype(api, ROWFEED_FLOAT8_E4M3FNUZ, "float8_e4m3fnuz");
  check_dtype(api, ROWFEED_FLOAT8_E5M2, "float8_e5m2");
  check_dtype(api, ROWFEED_FLOAT8_E5M2FNUZ, "float8_e5m2fnuz");
  check_dtype(api, ROWFEED_FLOAT8_E8M0FNU, "float8_e8m0fnu");
}

static int is_on_gpu_3(const rowfeed_array* array) {
  return array->device.device_type == ROWFEED_DEVICE_CUDA && array->device.device_id == 3 &&
         array->ndim == 2 && array->shape[0] == 0 && array->shape[1] == 7;
}

static void check_failed_loads(void) {
  rowfeed_api api;
  CHECK(rowfeed_api_load(NULL, NULL) == ROWFEED_ERROR_INVALID_ARGUMENT);
  CHECK(rowfeed_api_load(&api, "./no such library") == ROWFEED_ERROR_NOT_FOUND);
  CHECK(strstr(api.error, "./no such library") != NULL && api.store_gather == NULL);
  CHECK(rowfeed_api_load(&api, "libm.so.6") == ROWFEED_ERROR_BAD_FORMAT);
  CHECK(strstr(api.error, "libm.so.6 has no rowfeed_") != NULL && api.library == NULL);
}

int main(int argc, char** argv) {
  require(argc == 2, "the argument is the library's path");
  check_failed_loads();
  CHECK(is_on_gpu_3(&ROWFEED_GPU_ARRAY(3, NULL, ROWFEED_FLOAT16, 0, 7)));
  for (int round = 0; round < ROUNDS; ++round) {
    rowfeed_api api;
    // Once it is loaded, it is found without a path.
    require(rowfeed_api_load(&api, round == 0 ? argv[1] : NULL) == ROWFEED_OK, api.error);
    use(&api);
    check_dtypes(&api);
    CHECK(dlclose(api.library) == 0);
  }
  printf("%d passed, 0 failed\n", ROUNDS);
  return 0;
}
