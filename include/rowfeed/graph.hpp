// Part of rowfeed.hpp: graphs and their samples. rowfeed.h has the contract of each call.
#ifndef ROWFEED_GRAPH_HPP
#define ROWFEED_GRAPH_HPP

#include "table.hpp"

namespace rowfeed {

/// The edges of one type, from which a Graph is built. It views the arrays that it is given.
class GraphEdges {
 public:
  /// From an array of shape [2, edges]: the sources and then the targets, in any order.
  explicit GraphEdges(const Array& edge_index) : arrays_{edge_index} {}

  /// From compressed sparse columns: the edges into node n are those from offsets[n] up to
  /// offsets[n + 1]. An edge's id is its position.
  static GraphEdges from_csc(const Array& offsets, const Array& sources) {
    GraphEdges edges(offsets);
    edges.arrays_.push_back(sources);
    return edges;
  }

  /// The same, with the id of each edge.
  static GraphEdges from_csc(const Array& offsets, const Array& sources, const Array& edge_ids) {
    GraphEdges edges = from_csc(offsets, sources);
    edges.arrays_.push_back(edge_ids);
    return edges;
  }

  /// The same edges as one type of a graph that has types.
  GraphEdges named(const std::string& source_type, const std::string& relation,
                   const std::string& target_type) const {
    GraphEdges edges = *this;
    edges.names_ = {source_type, relation, target_type};
    return edges;
  }

  /// The C struct. It is valid while this object lives.
  rowfeed_graph_edges get() const {
    rowfeed_graph_edges raw{};
    if (!names_.empty()) {
      raw.source_type = detail::text(names_[0]);
      raw.relation = detail::text(names_[1]);
      raw.target_type = detail::text(names_[2]);
    }
    if (arrays_.size() == 1) {
      raw.edge_index = arrays_[0].get();
    } else {
      raw.offsets = arrays_[0].get();
      raw.sources = arrays_[1].get();
      raw.edge_ids = arrays_.size() > 2 ? arrays_[2].get() : nullptr;
    }
    return raw;
  }

 private:
  std::vector<Array> arrays_;
  std::vector<std::string> names_;
};

/// A sampled neighbourhood. Its arrays last as long as it does.
class GraphSample : public detail::Owner<rowfeed_graph_sample, rowfeed_graph_sample_free> {
 public:
  /// How a neighbourhood is sampled.
  using Options = detail::Options<rowfeed_graph_sample_options, rowfeed_graph_sample_options_init>;
  using Owner::Owner;

  /// Its nodes of the type with that number.
  rowfeed_sampled_nodes nodes(int64_t node_type = 0) const {
    return detail::filled<rowfeed_sampled_nodes>(rowfeed_graph_sample_get_nodes, get(), node_type);
  }

  /// Its edges of the type with that number.
  rowfeed_sampled_edges edges(int64_t edge_type = 0) const {
    return detail::filled<rowfeed_sampled_edges>(rowfeed_graph_sample_get_edges, get(), edge_type);
  }
};

/// An immutable directed graph, from which to sample neighbourhoods.
class Graph : public detail::Owner<rowfeed_graph, rowfeed_graph_free> {
 public:
  using Owner::Owner;

  /// A graph without types, from an array of shape [2, edges]. It has as many nodes as those need.
  explicit Graph(const Array& edge_index) : Graph(from_edges({GraphEdges(edge_index)})) {}

  /// The same with that many nodes.
  Graph(const Array& edge_index, int64_t num_nodes)
      : Graph(from_edges({GraphEdges(edge_index)}, {{nullptr, num_nodes}})) {}

  /// A graph from the edges of each type, and the sizes of any of its node types.
  static Graph from_edges(const std::vector<GraphEdges>& edges,
                          const std::vector<rowfeed_graph_nodes>& nodes = {}) {
    std::vector<rowfeed_graph_edges> raw;
    raw.reserve(edges.size());
    for (const GraphEdges& one : edges) raw.push_back(one.get());
    return make(rowfeed_graph_new, raw.data(), raw.size(), nodes.data(), nodes.size());
  }

  /// Maps a file that save() wrote.
  static Graph open(const std::string& path) {
    return make(rowfeed_graph_open, detail::text(path));
  }

  /// Writes the graph as a .safetensors file, which appears whole or not at all.
  void save(const std::string& path) const { check(rowfeed_graph_save(get(), detail::text(path))); }

  /// Its size, and how many types it has.
  rowfeed_graph_info info() const {
    return detail::filled<rowfeed_graph_info>(rowfeed_graph_get_info, get());
  }

  /// The node type with that number.
  rowfeed_node_type_info node_type(int64_t number) const {
    return detail::filled<rowfeed_node_type_info>(rowfeed_graph_get_node_type, get(), number);
  }

  /// The edge type with that number.
  rowfeed_edge_type_info edge_type(int64_t number) const {
    return detail::filled<rowfeed_edge_type_info>(rowfeed_graph_get_edge_type, get(), number);
  }

  /// Draws incoming edges of `seeds`, then those of the nodes so reached, and so on. `fanouts` has
  /// the most edges into each node for each hop, or -1 for all. It may have a row for each edge
  /// type.
  GraphSample sample(const Array& seeds, const Array& fanouts,
                     const GraphSample::Options& options = {}) const {
    return GraphSample(detail::create<rowfeed_graph_sample>(rowfeed_graph_sample_new, get(),
                                                            seeds.get(), fanouts.get(), &options));
  }

  /// How many edges leave each node, or enter it. It has the nodes of one type after another.
  std::vector<int64_t> degrees(bool incoming = false) const {
    std::vector<int64_t> counts(static_cast<size_t>(info().num_nodes));
    check(rowfeed_graph_degrees(get(), incoming ? 1 : 0, Output(counts).get()));
    return counts;
  }

  /// How many batches of one shuffled epoch over `seeds` have each node, in the order of degrees().
  std::vector<int64_t> presample(const Array& seeds, const Array& fanouts,
                                 int64_t batch_size = 1024,
                                 const GraphSample::Options& options = {}) const {
    std::vector<int64_t> counts(static_cast<size_t>(info().num_nodes));
    check(rowfeed_graph_presample(get(), seeds.get(), fanouts.get(), batch_size, &options,
                                  Output(counts).get()));
    return counts;
  }

  /// A handle that any process of this user on this machine can import while this one holds the
  /// graph.
  IpcHandle export_handle() const { return detail::listed<uint8_t>(rowfeed_graph_export, get()); }

  /// Maps an exported graph, without a copy.
  static Graph from_handle(const IpcHandle& handle, const ImportOptions& options = {}) {
    return make(rowfeed_graph_import, handle.data(), handle.size(), &options);
  }

  /// Writes the edges, or their file's path, for any later process to deserialize.
  void serialize(std::ostream& out) const {
    check(rowfeed_graph_serialize(get(), detail::write_to, &out));
  }

  /// Reads what serialize() wrote.
  static Graph deserialize(std::istream& in) {
    return make(rowfeed_graph_deserialize, detail::read_from, &in);
  }

 private:
  template <class... Call>
  static Graph make(Call... call) {
    return Graph(detail::create<rowfeed_graph>(call...));
  }
};

}  // namespace rowfeed

#endif  // ROWFEED_GRAPH_HPP
