#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "check.hpp"

namespace {

class Folder {
 public:
  Folder() { CHECK(mkdtemp(&path_.front()) != nullptr); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    for (const std::string& file : files_) unlink(file.c_str());
    rmdir(path_.c_str());
  }

  const std::string& path() const { return path_; }

  // Gives the file's path.
  std::string add(const std::string& name, const std::string& bytes) {
    files_.push_back(path_ + "/" + name);
    std::ofstream(files_.back(), std::ios::binary) << bytes;
    return files_.back();
  }

 private:
  std::string path_ = "/tmp/rowfeed-test-XXXXXX";
  std::vector<std::string> files_;
};

// A .bvecs file of one row, which is one letter.
std::string row(char letter) { return {1, 0, 0, 0, letter}; }

template <class Table>
std::string letters(const Table& table) {
  std::vector<int64_t> ids(static_cast<size_t>(table.rows()));
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int64_t>(i);
  std::vector<uint8_t> out(ids.size());
  table.gather(ids, {out.data(), {table.rows(), 1}});
  return {out.begin(), out.end()};
}

}  // namespace

TEST(shards_join_in_natural_order_and_slice) {
  Folder folder;
  folder.add("part10.bvecs", row('c'));
  folder.add("part2.BVECS", row('b'));
  folder.add("part3.bvecs", "");
  folder.add("first one.bvecs", row('a'));
  const rowfeed::Tensor all = rowfeed::Tensor::open(folder.path());
  CHECK(letters(all) == "abc");
  CHECK(letters(rowfeed::Store::open(folder.path() + "/part*")) == "bc");
  CHECK(letters(all.slice(1, 2)) == "b");
  CHECK_ERROR(ROWFEED_ERROR_BAD_ID, "from 0 to 3", all.slice(1, 4));

  folder.add("part4.csv", "1,2\n3,4\n");
  CHECK_ERROR(ROWFEED_ERROR_BAD_FORMAT, "part4.csv: it is CSV",
              rowfeed::Tensor::open(folder.path()));
}

TEST(extents_and_raw_files_are_read_in_place) {
  Folder folder;
  const std::string path = folder.add("dump", "..abc.d-e-f");
  const rowfeed_dtype byte = rowfeed::dtype_of<uint8_t>();
  const auto extents = rowfeed::Tensor::open_extents(path, byte, {1}, {{6, -1, 2}, {2, 3, 0}});
  CHECK(letters(extents) == "defabc");
  CHECK(rowfeed::Store(extents).stats().file_bytes == 6);
  CHECK(letters(rowfeed::Tensor::from_handle(extents.export_handle())) == "defabc");

  const rowfeed::Tensor raw = rowfeed::Tensor::open_raw(path, byte, {1}, 8);
  int64_t stride = 0;
  CHECK(std::string(static_cast<const char*>(raw.data(stride)), 3) == "e-f" && stride == 1);
  CHECK(extents.data(stride) == nullptr);
  CHECK_ERROR(ROWFEED_ERROR_BAD_FORMAT, "1 are left over",
              rowfeed::Tensor::open_raw(path, byte, {2}));
  CHECK_ERROR(ROWFEED_ERROR_BAD_FORMAT, "dump: it is truncated",
              rowfeed::Tensor::open_extents(path, byte, {1}, {{9, 3, 0}}));
}

TEST(a_writer_streams_rows_and_string_ids_to_a_file) {
  Folder folder;
  const std::string path = folder.add("rows.safetensors", "old");
  const std::vector<uint8_t> values{'a', 'b', 'c'};
  const std::vector<std::string> ids{"doc-1", "", "doc-3", "doc-4"};
  rowfeed::TableWriter writer(path, rowfeed::dtype_of<uint8_t>(), {1});
  writer.append({values.data(), {3, 1}});
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "shape", writer.append({values.data(), {1, 3}}));
  writer.append(rowfeed::Tensor({values.data(), {3, 1}}).select(std::vector<int64_t>{1}));
  CHECK_ERROR(ROWFEED_ERROR_BAD_FORMAT, "rows.safetensors", rowfeed::Store::open(path));
  writer.finish(ids);

  const rowfeed::Store store = rowfeed::Store::open(path);
  CHECK(letters(store) == "abcb" && store.string_ids() == ids);
  CHECK(store.find_strings(std::vector<std::string>{"doc-4", "doc-2", ""}) ==
        std::vector<int64_t>{3, -1, 1});
  const rowfeed::Store some = store.select(std::vector<int64_t>{2, 0});
  CHECK(letters(some) == "ca" && some.contains_string("doc-3") && !some.contains_string("doc-4"));
}

TEST(the_system_is_described_and_a_missing_gpu_fails_its_check) {
  const std::string json = rowfeed::describe_system();
  CHECK(json.front() == '{' && json.back() == '}');
  CHECK(json.find("\"threads\":" + std::to_string(rowfeed::get_threads())) != std::string::npos);
  CHECK_ERROR(ROWFEED_ERROR_DEVICE, "GPU 9999", rowfeed::check_gpu(9999));
}
