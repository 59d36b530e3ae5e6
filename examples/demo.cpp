// The main job in one program: open a table, cluster it, use the clusters as sampler groups, and
// let two worker processes each run a loader over the same rows, shared by IPC handle.
//
//     demo [TABLE]
//
// A worker is this program started again. It shares nothing with its parent but two handles.
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <rowfeed.hpp>

namespace {

constexpr int kWorkers = 2;
constexpr int64_t kClusters = 256;
constexpr int64_t kBatchSize = 32;

class Stopwatch {
 public:
  double milliseconds() const {
    return std::chrono::duration<double, std::milli>(Clock::now() - start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

void require(bool holds, const char* otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

// Handles are plain bytes, so any channel will do. Here it is the command line.
std::string to_hex(const rowfeed::IpcHandle& handle) {
  std::string text;
  for (const uint8_t byte : handle) {
    text += {"0123456789abcdef"[byte >> 4U], "0123456789abcdef"[byte & 15U]};
  }
  return text;
}

rowfeed::Store import_store(const std::string& hex) {
  rowfeed::IpcHandle handle;
  for (size_t i = 0; i < hex.size(); i += 2) {
    handle.push_back(static_cast<uint8_t>(std::stoi(hex.substr(i, 2), nullptr, 16)));
  }
  return rowfeed::Store::from_handle(handle);
}

int64_t checksum(const void* rows, int64_t row, int64_t row_bytes) {
  const char* start = static_cast<const char*>(rows) + row * row_bytes;
  return static_cast<int64_t>(std::hash<std::string>()({start, start + row_bytes}));
}

// Rows around random centres, written block by block straight into shared memory.
rowfeed::Tensor make_table() {
  constexpr int64_t kRows = 50000, kBlock = 1000, kColumns = 64, kCentres = 200;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same table every time
  std::normal_distribution<float> normal;
  std::vector<float> centres(kCentres * kColumns), block(kBlock * kColumns);
  for (float& value : centres) value = 3 * normal(random);
  rowfeed::TensorBuilder builder({kRows, kColumns}, rowfeed::dtype_of<float>());
  for (int64_t first = 0; first < kRows; first += kBlock) {
    for (size_t i = 0; i < block.size(); ++i)
      block[i] = centres[i % centres.size()] + normal(random);
    builder.write(first, {block.data(), {kBlock, kColumns}});
  }
  return builder.finish();
}

// For each row: its cluster, and a checksum for the workers to compare with what they get.
rowfeed::Store describe(const rowfeed::Store& store, const std::vector<int64_t>& labels) {
  std::vector<int64_t> facts;
  for (int64_t id = 0; id < store.rows(); ++id) {
    const rowfeed::Rows row = store.gather({id});
    facts.push_back(labels[static_cast<size_t>(id)]);
    facts.push_back(checksum(row.data(), 0, store.row_bytes()));
  }
  return rowfeed::Store(rowfeed::Tensor({facts.data(), {store.rows(), 2}}));
}

void work(int rank, const std::string& rows_handle, const std::string& facts_handle) {
  const Stopwatch importing;
  const rowfeed::Store store = import_store(rows_handle), facts = import_store(facts_handle);
  const double import_ms = importing.milliseconds();

  std::vector<int64_t> all(static_cast<size_t>(facts.rows()));
  std::iota(all.begin(), all.end(), 0);
  const rowfeed::Rows known = facts.gather(all);

  rowfeed::GroupSampler::Options options;
  options.batch_size = kBatchSize;
  options.world_size = kWorkers;
  options.rank = rank;
  const rowfeed::Array labels(known.data(), facts.dtype(), {facts.rows()}, /*strides=*/{2});

  // Its threads look up the next batches in both tables while this one checks the present batch.
  rowfeed::Loader loader(rowfeed::GroupSampler(labels, options));
  loader.add(store).add(facts);
  const Stopwatch looping;
  for (std::vector<rowfeed::Batch> batch; loader.next(batch);) {
    const auto* fact = static_cast<const int64_t*>(batch[1].data());
    for (int64_t i = 0; i < kBatchSize; ++i) {
      require(fact[2 * i] == fact[0], "a batch mixes clusters");
      require(fact[2 * i + 1] == checksum(batch[0].data(), i, store.row_bytes()), "a row is wrong");
    }
  }
  std::printf(
      "worker %d  %8.2f ms  loaded and checked %ld batches of %ld, after an import of %.2f ms\n",
      rank, looping.milliseconds(), loader.info().steps, kBatchSize, import_ms);
}

pid_t start_worker(int rank, const rowfeed::Store& store, const rowfeed::Store& facts) {
  std::string words[] = {"demo", "--worker", std::to_string(rank), to_hex(store.export_handle()),
                         to_hex(facts.export_handle())};
  char* argv[] = {&words[0][0], &words[1][0], &words[2][0], &words[3][0], &words[4][0], nullptr};
  pid_t pid = 0;
  require(posix_spawn(&pid, "/proc/self/exe", nullptr, nullptr, argv, environ) == 0,
          "cannot start a worker");
  return pid;
}

void run(const char* path) {
  std::printf("rowfeed %s, %d threads, instruction set %s\n", rowfeed_version(),
              rowfeed::get_threads(), rowfeed::instruction_set().c_str());

  const Stopwatch opening;
  const rowfeed::Tensor table = path ? rowfeed::Tensor::open(path) : make_table();
  const rowfeed::Store store(table);
  std::printf("%-9s %8.2f ms  %ld rows of %ld bytes\n", path ? "open" : "make",
              opening.milliseconds(), store.rows(), store.row_bytes());

  const Stopwatch clustering;
  const rowfeed::KMeans kmeans(table, std::min(kClusters, table.rows()));
  const std::vector<int64_t> labels = kmeans.predict(table);
  const std::vector<rowfeed_kmeans_stats> stats = kmeans.stats();
  std::printf("k-means   %8.2f ms  %ld clusters, %zu iterations, objective %.4g to %.4g\n",
              clustering.milliseconds(), kmeans.info().k, stats.size(), stats.front().objective,
              stats.back().objective);
  std::fflush(stdout);

  const rowfeed::Store facts = describe(store, labels);
  pid_t workers[kWorkers];
  for (int rank = 0; rank < kWorkers; ++rank) workers[rank] = start_worker(rank, store, facts);
  bool succeeded = true;
  for (const pid_t pid : workers) {
    int status = -1;
    succeeded &= waitpid(pid, &status, 0) == pid && status == 0;
  }
  require(succeeded, "a worker failed");
  std::printf("every row is right, and every batch comes from one cluster\n");
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc == 5 && std::strcmp(argv[1], "--worker") == 0) {
    work(std::stoi(argv[2]), argv[3], argv[4]);
  } else {
    require(argc <= 2, "usage: demo [TABLE]");
    run(argc == 2 ? argv[1] : nullptr);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
