#include <sstream>

#include "check.hpp"

namespace {

using Ids = std::vector<int64_t>;

// 3 -> 1, 1 -> 0, 4 -> 1, 2 -> 0 and 0 -> 2. Node 5 has no edges.
rowfeed::Graph tree() {
  const Ids edge_index{3, 1, 4, 2, 0, 1, 0, 1, 0, 2};
  return {rowfeed::Array(edge_index.data(), {2, 5}), 6};
}

Ids nodes_of(const rowfeed::GraphSample& sample, int64_t node_type = 0) {
  const rowfeed_sampled_nodes nodes = sample.nodes(node_type);
  return {nodes.nodes, nodes.nodes + nodes.count};
}

Ids edge_ids_of(const rowfeed::GraphSample& sample, int64_t edge_type = 0) {
  const rowfeed_sampled_edges edges = sample.edges(edge_type);
  return {edges.edge_ids, edges.edge_ids + edges.count};
}

void check_tree(const rowfeed::Graph& graph) {
  const rowfeed::GraphSample sample = graph.sample({0}, {-1, 5});
  const rowfeed_sampled_nodes nodes = sample.nodes();
  const rowfeed_sampled_edges edges = sample.edges();
  CHECK(nodes_of(sample) == Ids{0, 1, 2, 3, 4});
  CHECK(Ids(nodes.nodes_per_hop, nodes.nodes_per_hop + nodes.hops + 1) == Ids{1, 2, 2});
  CHECK(Ids(edges.edge_index, edges.edge_index + 10) == Ids{1, 2, 3, 4, 0, 0, 0, 1, 1, 2});
  CHECK(edge_ids_of(sample) == Ids{1, 3, 0, 2, 4});
  CHECK(Ids(edges.edges_per_hop, edges.edges_per_hop + edges.hops) == Ids{2, 3});
}

}  // namespace

TEST(a_graph_is_the_same_from_a_list_from_columns_from_a_file_and_from_another_process) {
  const rowfeed::Graph graph = tree();
  check_tree(graph);
  check_tree(rowfeed::Graph::from_edges(
      {rowfeed::GraphEdges::from_csc({0, 2, 4, 5, 5, 5, 5}, {1, 2, 3, 4, 0}, {1, 3, 0, 2, 4})}));
  const test::Folder folder;
  graph.save(folder / "graph.safetensors");
  check_tree(rowfeed::Graph::open(folder / "graph.safetensors"));
  check_tree(rowfeed::Graph::from_handle(graph.export_handle()));
  std::stringstream bytes;
  graph.serialize(bytes);
  check_tree(rowfeed::Graph::deserialize(bytes));
  CHECK(graph.info().num_edges == 5 && graph.node_type(0).name == nullptr);
  CHECK(graph.degrees() == Ids{1, 1, 1, 1, 1, 0});
  CHECK(graph.degrees(true) == Ids{2, 2, 1, 0, 0, 0});
  CHECK(graph.presample({0, 1}, {-1}, 1) == Ids{1, 2, 1, 1, 1, 0});
  CHECK_ERROR(ROWFEED_ERROR_BAD_ID, "seeds[1] is 6", graph.sample({0, 6}, {1}));
}

TEST(a_graph_with_types_has_fanouts_for_each) {
  const Ids writes{0, 1, 2, 2};
  const Ids cites{0, 2};
  const rowfeed::Graph graph = rowfeed::Graph::from_edges(
      {rowfeed::GraphEdges({writes.data(), {2, 2}}).named("author", "writes", "paper"),
       rowfeed::GraphEdges({cites.data(), {2, 1}}).named("paper", "cites", "paper")},
      {{"author", 9}});
  CHECK(std::string(graph.node_type(1).name) == "paper" && graph.node_type(1).num_nodes == 3);
  CHECK(std::string(graph.edge_type(0).relation) == "writes");
  rowfeed::GraphSample::Options options;
  options.node_type = 1;
  const Ids fanouts{-1, 0};
  const rowfeed::GraphSample sample = graph.sample({2}, {fanouts.data(), {2, 1}}, options);
  CHECK(nodes_of(sample, 0) == Ids{0, 1} && nodes_of(sample, 1) == Ids{2});
  CHECK(edge_ids_of(sample, 1).empty());
}

TEST(a_loader_with_a_graph_looks_tables_up_by_the_sample) {
  const rowfeed::Tensor tens(rowfeed::Array{0, 10, 20, 30, 40, 50});
  rowfeed::Loader loader([](const rowfeed::BatchIds& batch) {
    if (batch.step == 0) batch.set({1});
  });
  loader.set_graph_with_nodes(tree(), {5, 0}, {-1});
  loader.add(tens).add(tens).look_up_by_nodes().add(tens).look_up_by_edges();
  std::vector<rowfeed::Batch> batch;
  CHECK(loader.next(batch));
  const auto rows = [&](size_t table) {
    const auto* first = static_cast<const int64_t*>(batch[table].data());
    return Ids(first, first + batch[table].shape()[0]);
  };
  CHECK(rows(0) == Ids{10} && rows(1) == Ids{0, 10, 20} && rows(2) == Ids{10, 30});
  CHECK(nodes_of(loader.take_sample()) == Ids{0, 1, 2});
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "no sample", loader.take_sample());
}
