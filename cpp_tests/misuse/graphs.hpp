// The probes of graphs, their samples, and a loader's use of them.
#ifndef ROWFEED_TESTS_GRAPHS_HPP
#define ROWFEED_TESTS_GRAPHS_HPP

#include <sstream>

#include "probe.hpp"

namespace test {

// Four edges, from nodes 0 to 3 into nodes 4 to 7.
inline const rowfeed_graph_edges* graph_edges(World& w) {
  rowfeed_graph_edges* edges = w.keep(rowfeed_graph_edges{});
  edges->edge_index = w.array<int64_t>({2, kRows / 2});
  return edges;
}

inline const rowfeed_graph_nodes* graph_nodes(World& w) {
  return w.keep(rowfeed_graph_nodes{nullptr, kRows});
}

inline rowfeed_graph* graph(World& w) {
  return w.make(rowfeed_graph_free, rowfeed_graph_new, graph_edges(w), kOne, graph_nodes(w), kOne);
}

inline rowfeed_graph_sample* graph_sample(World& w) {
  return w.make(rowfeed_graph_sample_free, rowfeed_graph_sample_new, graph(w), w.ids(kRows),
                w.ids(), nullptr);
}

inline const char* graph_file(World& w) {
  const char* path = w.path();
  rowfeed::check(rowfeed_graph_save(graph(w), path));
  return path;
}

inline int32_t write_graph(void* stream, const void* data, size_t size) {
  return stream == nullptr ? 1 : rowfeed::detail::write_to(stream, data, size);
}

inline int32_t read_graph(void* stream, void* data, size_t size) {
  return stream == nullptr ? 1 : rowfeed::detail::read_from(stream, data, size);
}

inline void* serialized_graph(World& w) {
  std::ostringstream out;
  rowfeed::borrow<rowfeed::Graph>(graph(w)).serialize(out);
  return static_cast<std::istream*>(w.keep(std::istringstream(out.str())));
}

enum class LoaderStage : uint8_t { kHasTable, kHasGraph, kHasBatch };

inline rowfeed_loader* graph_loader(World& w, LoaderStage stage) {
  rowfeed::Loader& loader = *w.keep(rowfeed::Loader(rowfeed::GroupSampler::from_count(kRows)));
  loader.add(rowfeed::borrow<rowfeed::Tensor>(w.tensor()));
  if (stage != LoaderStage::kHasTable) {
    loader.set_graph(rowfeed::borrow<rowfeed::Graph>(graph(w)), {2});
  }
  std::vector<rowfeed::Batch> batch;
  if (stage == LoaderStage::kHasBatch) loader.next(batch);
  return loader.get();
}

// The probes cannot reach the arrays inside a rowfeed_graph_edges, so these are spoilt here.
inline void spoilt_graph_edges() {
  World w;
  const auto build = [&](const std::string& how, Expect expect, const rowfeed_graph_edges& edges) {
    judge("rowfeed_graph_new with " + how, expect, rowfeed_graph_new,
          {&edges, kOne, nullptr, size_t{0}, w.slot(rowfeed_graph_free)});
  };
  const rowfeed_graph_edges list = *graph_edges(w);
  rowfeed_graph_edges csc{};
  csc.offsets = w.ids(3);
  csc.sources = w.ids(2);
  csc.edge_ids = w.ids(2);
  for (const auto field : {&rowfeed_graph_edges::edge_index, &rowfeed_graph_edges::offsets,
                           &rowfeed_graph_edges::sources, &rowfeed_graph_edges::edge_ids}) {
    rowfeed_graph_edges edges = list.*field != nullptr ? list : csc;
    std::vector<Variant<const rowfeed_array*>> all{{"good", Expect::kSuccess, edges.*field}};
    add_arrays(w, *(edges.*field), all);
    for (const auto& variant : all) {
      edges.*field = variant.value;
      build("an array " + variant.how, variant.expect, edges);
    }
  }
  build("no arrays", Expect::kFailure, {});
  csc.edge_index = list.edge_index;
  build("both forms", Expect::kFailure, csc);
  rowfeed_graph_edges half_named = list;
  half_named.relation = "cites";
  build("one name", Expect::kFailure, half_named);
}

inline void graphs() {
  PROBE(graph_new, graph_edges(w), kOne, graph_nodes(w), kOne, w.slot(rowfeed_graph_free));
  spoilt_graph_edges();
  PROBE(graph_open, graph_file(w), w.slot(rowfeed_graph_free));
  PROBE(graph_save, graph(w), w.path());
  PROBE(graph_get_info, graph(w), w.sized<rowfeed_graph_info>());
  PROBE(graph_get_node_type, graph(w), 0, w.sized<rowfeed_node_type_info>());
  PROBE(graph_get_edge_type, graph(w), 0, w.sized<rowfeed_edge_type_info>());
  PROBE(graph_degrees, graph(w), 0, w.ids(kRows));
  PROBE(graph_presample, graph(w), w.ids(), w.ids(), 1, OPTIONS(graph_sample), w.ids(kRows));
  PROBE(graph_export, graph(w), room(w), kRoom, w.keep(kOne));
  probe("rowfeed_graph_import", rowfeed_graph_import, [](World& w) {
    const std::vector<char>& bytes = w.listed(rowfeed_graph_export, graph(w));
    return std::make_tuple(bytes.data(), bytes.size(), OPTIONS(import), w.slot(rowfeed_graph_free));
  });
  PROBE(graph_serialize, graph(w), write_graph,
        static_cast<std::ostream*>(w.keep(std::ostringstream())));
  PROBE(graph_deserialize, read_graph, serialized_graph(w), w.slot(rowfeed_graph_free));
  PROBE_FREE(graph);

  PROBE_INIT(graph_sample);
  PROBE(graph_sample_new, graph(w), w.ids(), w.ids(), OPTIONS(graph_sample),
        w.slot(rowfeed_graph_sample_free));
  PROBE(graph_sample_get_nodes, graph_sample(w), 0, w.sized<rowfeed_sampled_nodes>());
  PROBE(graph_sample_get_edges, graph_sample(w), 0, w.sized<rowfeed_sampled_edges>());
  PROBE_FREE(graph_sample);

  PROBE(loader_set_graph, graph_loader(w, LoaderStage::kHasTable), graph(w), maybe(w.ids(kRows)),
        w.ids(), OPTIONS(graph_sample));
  PROBE(loader_look_up_by_nodes, graph_loader(w, LoaderStage::kHasGraph), 0);
  PROBE(loader_look_up_by_edges, graph_loader(w, LoaderStage::kHasGraph), 0);
  PROBE(loader_take_sample, graph_loader(w, LoaderStage::kHasBatch),
        w.slot(rowfeed_graph_sample_free));
}

}  // namespace test

#endif  // ROWFEED_TESTS_GRAPHS_HPP
