//! Graphs and samples against plain loops over the edge list.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use rand_mt::Mt64;

use super::csc::Widths;
use super::*;
use crate::array::{Array, ArrayMut};
use crate::error::{ErrorKind, Result};
use crate::fuzz::{TempFolder, assert_fails, fixture};
use crate::host::mapped_file::Access;
use crate::host::parallel;

const ONE_WORD: usize = u32::MAX as usize;

fn vector<'a>(name: &'static str, values: &'a [i64]) -> Array<'a> {
    Array::from_slice(name, values, &[values.len()])
}

/// `edge_index` has all the sources and then all the targets.
fn list<'a>(names: Option<[&'a str; 3]>, edge_index: &'a [i64]) -> GraphEdges<'a> {
    let array = Array::from_slice("edge_index", edge_index, &[2, edge_index.len() / 2]);
    GraphEdges { names, arrays: EdgeArrays::List(array) }
}

fn build(edge_index: &[i64], num_nodes: i64, word_limit: usize) -> Result<Graph> {
    let nodes = [GraphNodes { name: None, num_nodes }];
    Graph::with_word_limit(&[list(None, edge_index)], &nodes, word_limit)
}

/// Every third edge goes into one of the first nine nodes, and the last node has none.
fn uneven_edges(nodes: u64, edges: usize) -> Vec<i64> {
    let mut random = Mt64::new(edges as u64);
    let limit = |i: usize| if i >= edges && i.is_multiple_of(3) { 9 } else { nodes - 1 };
    Vec::from_iter((0..2 * edges).map(|i| (random.next_u64() % limit(i)) as i64))
}

fn sample(
    graph: &Graph,
    seeds: &[i64],
    fanouts: &[i64],
    options: GraphSampleOptions,
) -> GraphSample {
    graph.sample(vector("seeds", seeds), vector("fanouts", fanouts), &options).unwrap()
}

fn seeded(seed: u64) -> GraphSampleOptions {
    GraphSampleOptions { seed, ..GraphSampleOptions::default() }
}

fn contents(sample: &GraphSample) -> Vec<Vec<i64>> {
    let nodes = sample.nodes.iter().flat_map(|nodes| [nodes.nodes(), nodes.nodes_per_hop()]);
    let edges = sample.edges.iter();
    let edges =
        edges.flat_map(|edges| [edges.edge_index(), edges.edge_ids(), edges.edges_per_hop()]);
    nodes.chain(edges).map(<[i64]>::to_vec).collect()
}

fn on_threads<T>(threads: i64, work: impl FnOnce() -> T) -> T {
    let before = parallel::limit_threads(threads).unwrap();
    let result = work();
    parallel::limit_threads(before as i64).unwrap();
    result
}

/// For each node, the source and the id of each edge into it.
fn incoming(edge_index: &[i64], nodes: usize) -> Vec<Vec<(usize, usize)>> {
    let (sources, targets) = edge_index.split_at(edge_index.len() / 2);
    let mut lists = vec![Vec::new(); nodes];
    for (id, (&source, &target)) in sources.iter().zip(targets).enumerate() {
        lists[target as usize].push((source as usize, id));
    }
    lists
}

fn stored_incoming(graph: &Graph) -> Vec<Vec<(usize, usize)>> {
    let csc = graph.csc(&graph.edge_types()[0], Access::Sequential).unwrap();
    let edges_into =
        |node| csc.rows_into(node).unwrap().map(|row| csc.edge(row).unwrap()).collect();
    (0..graph.num_nodes()).map(edges_into).collect()
}

#[test]
fn each_node_has_its_edges_in_the_order_of_the_list_at_any_width() {
    for (nodes, edges) in [(10, 0), (10, 40), (3000, 9000), (70_000, 600_000)] {
        let edge_index = uneven_edges(nodes, edges);
        let expected = incoming(&edge_index, nodes as usize);
        for (word_limit, threads) in [(ONE_WORD, 1), (ONE_WORD, 0), (nodes as usize, 0), (0, 0)] {
            let graph = on_threads(threads, || build(&edge_index, nodes as i64, word_limit));
            assert!(stored_incoming(&graph.unwrap()) == expected, "{nodes} {word_limit}");
        }
    }
}

#[test]
fn each_kind_of_number_is_as_narrow_as_it_can_be() {
    let widths = |edge_index: &[i64], word_limit| {
        let Widths { offset, source, edge_id } =
            build(edge_index, 3, word_limit).unwrap().edge_types()[0].widths;
        [offset, source, edge_id]
    };
    let unsorted = [0, 1, 2, 2, 1, 0];
    assert_eq!(widths(&unsorted, 3), [1, 1, 1]);
    assert_eq!(widths(&unsorted, 2), [2, 1, 2]);
    assert_eq!(widths(&unsorted, 1), [2, 2, 2]);
    assert_eq!(widths(&[2, 1, 0, 0, 1, 1], 3), [1, 1, 0]);
}

#[test]
fn a_sorted_list_and_csc_arrays_give_the_same_edges() {
    let nodes = 40_000;
    let expected = incoming(&uneven_edges(nodes as u64, 300_000), nodes);
    let flat = Vec::from_iter(expected.iter().flatten().copied());
    let sources = Vec::from_iter(flat.iter().map(|&(source, _)| source as i64));
    let ids = Vec::from_iter(flat.iter().map(|&(_, id)| id as i64));
    let mut offsets = vec![0];
    let mut sorted = sources.clone();
    for (node, edges) in expected.iter().enumerate() {
        offsets.push(offsets[node] + edges.len() as i64);
        sorted.extend(edges.iter().map(|_| node as i64));
    }
    for word_limit in [ONE_WORD, 0] {
        let from_csc = |edge_ids| {
            let offsets = vector("offsets", &offsets);
            let arrays =
                EdgeArrays::Csc { offsets, sources: vector("sources", &sources), edge_ids };
            let edges = [GraphEdges { names: None, arrays }];
            stored_incoming(&Graph::with_word_limit(&edges, &[], word_limit).unwrap())
        };
        assert!(from_csc(Some(vector("edge_ids", &ids))) == expected);
        let by_position = incoming(&sorted, nodes);
        assert!(from_csc(None) == by_position);
        assert!(stored_incoming(&build(&sorted, nodes as i64, word_limit).unwrap()) == by_position);
    }
}

/// Checks a sample of a graph without types, hop by hop.
fn check(sample: &GraphSample, lists: &[Vec<(usize, usize)>], fanouts: &[i64], replace: bool) {
    let nodes = sample.nodes[0].nodes();
    let edges = &sample.edges[0];
    let (sources, targets) = edges.edge_index().split_at(edges.edge_ids().len());
    let mut frontier = 0..sample.nodes[0].nodes_per_hop()[0] as usize;
    let mut positions = HashMap::new();
    for position in frontier.clone() {
        positions.entry(nodes[position]).or_insert(position);
    }
    let mut reached = frontier.end;
    let mut edge = 0;
    for (hop, &fanout) in fanouts.iter().enumerate() {
        let first_edge = edge;
        for position in frontier.clone() {
            let real = &lists[nodes[position] as usize];
            let count = match fanout {
                -1 => real.len(),
                _ if replace && !real.is_empty() => fanout as usize,
                _ => real.len().min(fanout as usize),
            };
            let mut ids = HashSet::new();
            for _ in 0..count {
                let source = nodes[sources[edge] as usize];
                let id = edges.edge_ids()[edge] as usize;
                let found = real.binary_search_by_key(&id, |&(_, id)| id).unwrap();
                assert_eq!(real[found].0, source as usize);
                assert_eq!(targets[edge] as usize, position);
                assert!(ids.insert(id) || (replace && fanout != -1));
                let expected = *positions.entry(source).or_insert(reached);
                assert_eq!(sources[edge] as usize, expected);
                reached += usize::from(expected == reached);
                edge += 1;
            }
        }
        frontier = frontier.end..reached;
        assert_eq!(edges.edges_per_hop()[hop] as usize, edge - first_edge);
        assert_eq!(sample.nodes[0].nodes_per_hop()[hop + 1] as usize, frontier.len());
    }
    assert_eq!((edge, reached), (sources.len(), nodes.len()));
}

#[test]
fn samples_have_real_edges_and_are_the_same_at_any_width_on_any_threads() {
    let edge_index = uneven_edges(30_000, 200_000);
    let lists = incoming(&edge_index, 30_000);
    let narrow = build(&edge_index, 30_000, ONE_WORD).unwrap();
    let wide = build(&edge_index, 30_000, 0).unwrap();
    let seeds = Vec::from_iter([29_999, 3, 77, 3, 0].into_iter().chain(500..560));
    let all_fanouts: [&[i64]; 6] = [&[], &[0, 3], &[2, 2], &[9, 5, 3], &[200, -1], &[-1, 2, 70]];
    for (fanouts, seed) in all_fanouts.into_iter().zip(0..) {
        for (replace, keep_repeated_seeds) in [(false, false), (true, false), (false, true)] {
            let options = GraphSampleOptions { replace, keep_repeated_seeds, ..seeded(seed) };
            let drawn = sample(&narrow, &seeds, fanouts, options);
            let given = if keep_repeated_seeds { [29_999, 3, 77, 3] } else { [29_999, 3, 77, 0] };
            assert_eq!(drawn.nodes[0].nodes()[..4], given);
            check(&drawn, &lists, fanouts, replace);
            let other = on_threads(1, || sample(&wide, &seeds, fanouts, options));
            assert!(contents(&drawn) == contents(&other));
        }
    }
}

/// Whether the counts are as even as chance allows, within four standard deviations of chi-square.
/// `spread` is a count's variance over its mean.
fn are_even(counts: &[usize], spread: f64) -> bool {
    let mean = counts.iter().sum::<usize>() as f64 / counts.len() as f64;
    let squares: f64 = counts.iter().map(|&count| (count as f64 - mean).powi(2)).sum();
    let freedom = counts.len() as f64 - 1.0;
    (squares / (mean * spread) - freedom).abs() < 4.0 * (2.0 * freedom).sqrt()
}

/// For each of 4,000 nodes with that degree, the positions among its edges of those that are drawn.
fn draws(degree: usize, fanout: usize, replace: bool) -> Vec<Vec<usize>> {
    let seeds = Vec::from_iter(0..4000);
    let mut edge_index = vec![0; seeds.len() * degree];
    edge_index.extend(seeds.iter().flat_map(|&node| vec![node; degree]));
    let graph = build(&edge_index, 4000, ONE_WORD).unwrap();
    let options = GraphSampleOptions { replace, ..seeded(5) };
    let drawn = sample(&graph, &seeds, &[fanout as i64], options);
    let positions = |ids: &[i64]| ids.iter().map(|&id| id as usize % degree).collect();
    drawn.edges[0].edge_ids().chunks(fanout).map(positions).collect()
}

#[test]
fn every_edge_and_every_pair_of_edges_is_equally_likely() {
    for (degree, fanout, replace) in
        [(64, 9, false), (90, 30, false), (150, 99, false), (50, 70, true)]
    {
        let mut counts = vec![0; degree];
        draws(degree, fanout, replace).iter().flatten().for_each(|&edge| counts[edge] += 1);
        let spread = if replace { 1.0 } else { 1.0 - fanout as f64 / degree as f64 };
        assert!(are_even(&counts, spread), "{degree} {fanout}: {counts:?}");
    }
    let mut pairs = HashMap::new();
    for edges in draws(12, 2, false) {
        *pairs.entry((edges[0].min(edges[1]), edges[0].max(edges[1]))).or_default() += 1;
    }
    assert_eq!(pairs.len(), 66);
    assert!(are_even(&Vec::from_iter(pairs.into_values()), 1.0));
}

/// Users, of which there are more than 32 bits can number, buy items that are like each other.
fn shop(word_limit: usize) -> Graph {
    let far = 1 << 32;
    let buys = [7, far + 7, 2 * far + 7, 7, 1, 0, 0, 0];
    let edges = [
        list(Some(["user", "buys", "item"]), &buys),
        list(Some(["item", "like", "item"]), &[1, 2, 0, 1]),
    ];
    Graph::with_word_limit(&edges, &[GraphNodes { name: Some("item"), num_nodes: 4 }], word_limit)
        .unwrap()
}

fn check_shop(graph: &Graph) {
    let far = 1 << 32;
    let names = Vec::from_iter(graph.node_types().iter().map(|nodes| nodes.name.as_deref()));
    assert_eq!(names, [Some("item"), Some("user")]);
    let fanouts = Array::from_slice("fanouts", &[-1i64, -1, 5, 0], &[2, 2]);
    let drawn = graph.sample(vector("seeds", &[0]), &fanouts, &seeded(0)).unwrap();
    let expected: [&[i64]; 10] = [
        &[0, 1],
        &[1, 1, 0],
        &[far + 7, 2 * far + 7, 7],
        &[0, 3, 0],
        &[0, 1, 2, 2, 0, 0, 0, 1],
        &[1, 2, 3, 0],
        &[3, 1],
        &[1, 0],
        &[0],
        &[1, 0],
    ];
    assert_eq!(contents(&drawn), expected);
}

#[test]
fn nodes_that_differ_only_past_32_bits_stay_apart() {
    check_shop(&shop(ONE_WORD));
}

#[test]
fn the_stored_files_open_and_are_what_a_save_writes() {
    let folder = TempFolder::new();
    let files = [
        ("graph_v1.safetensors", shop(ONE_WORD)),
        ("graph_v1_wide.safetensors", shop(0)),
        ("graph_v1_plain.safetensors", build(&[0, 1, 2, 2, 2, 2, 0, 1], 4, ONE_WORD).unwrap()),
    ];
    for (name, graph) in &files {
        let path = folder.path().join(name);
        graph.save(&path).unwrap();
        assert!(std::fs::read(path).unwrap() == fixture(name));
    }
    let [narrow, wide, plain] =
        files.map(|(name, _)| Graph::open(Path::new("tests/data").join(name)).unwrap());
    check_shop(&narrow);
    check_shop(&wide);
    assert_eq!(stored_incoming(&plain), [vec![(2, 2)], vec![(2, 3)], vec![(0, 0), (1, 1)], vec![]]);
}

#[test]
fn a_damaged_array_is_an_error_when_it_is_read() {
    let folder = TempFolder::new();
    let path = folder.path().join("graph");
    build(&[0, 1, 1, 0], 2, ONE_WORD).unwrap().save(&path).unwrap();
    let bytes = std::fs::read(&path).unwrap();
    // The file ends with two rows of two words, and three offsets.
    for word in 1..=7 {
        let mut damaged = bytes.clone();
        damaged[bytes.len() - 4 * word] = 9;
        let graph = Graph::open(folder.put("damaged", &damaged)).unwrap();
        let drawn = graph.sample(vector("seeds", &[0, 1]), vector("fanouts", &[1]), &seeded(0));
        assert_fails(drawn, ErrorKind::BadFormat, &["the graph is damaged"]);
    }
}

#[test]
fn the_first_bad_node_is_named_on_any_threads() {
    let mut edge_index = uneven_edges(100, 600_000);
    edge_index[600_000 + 599_000] = 100;
    edge_index[600_000 + 300_000] = -4;
    let message = "edge_index[1, 300000] is -4, but the graph has 100 nodes";
    assert_fails(build(&edge_index, 100, ONE_WORD), ErrorKind::BadId, &[message]);
}

#[test]
fn presampling_counts_each_batch_that_has_a_node() {
    // Node 0 leads into all the others, and node 1 into node 2.
    let graph = build(&[0, 0, 0, 0, 1, 1, 2, 3, 4, 2], 6, ONE_WORD).unwrap();
    let mut counts = [9i64; 6];
    let out = ArrayMut::from_slice("counts", &mut counts, &[6]);
    let seeds = vector("seeds", &[1, 2, 3]);
    graph.presample(&seeds, vector("fanouts", &[-1]), 1, &seeded(0), out).unwrap();
    assert_eq!(counts, [3, 2, 1, 1, 0, 0]);
}

#[test]
fn hops_and_edge_types_draw_independently() {
    // Node 0 has 1,000 edges of each of two types.
    let hub = [vec![1; 1000], vec![0; 1000]].concat();
    let both = [list(Some(["n", "a", "n"]), &hub), list(Some(["n", "b", "n"]), &hub)];
    let drawn = sample(&Graph::new(&both, &[]).unwrap(), &[0], &[5], Default::default());
    assert_ne!(drawn.edges_of(0).unwrap().edge_ids(), drawn.edges_of(1).unwrap().edge_ids());

    // The seed 2 reaches that hub one hop later.
    let chain = [vec![1; 1000], vec![0], vec![0; 1000], vec![2]].concat();
    let graph = build(&chain, 3, usize::MAX).unwrap();
    let first_hop = sample(&graph, &[0], &[5], Default::default());
    let second_hop = sample(&graph, &[2], &[5, 5], Default::default());
    let later = &second_hop.edges_of(0).unwrap().edge_ids()[1..];
    assert_ne!(first_hop.edges_of(0).unwrap().edge_ids(), later);
}
