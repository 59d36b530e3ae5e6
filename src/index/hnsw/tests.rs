//! The graph over centroids, built and walked on made-up points.

use super::graph::NodeCost;
use super::*;
use crate::distance::{self, CostMetric};
use crate::random::mix;
use crate::simd::InstructionSet;

const DIM: usize = 19;

fn values(count: usize, seed: u64) -> Vec<f32> {
    (0..(count * DIM) as u64).map(|i| (mix(seed << 32 | i) >> 40) as f32 / 8e6 - 1.0).collect()
}

fn points(metric: CostMetric, values: &[f32]) -> Points<'_> {
    Points { set: InstructionSet::chosen().unwrap(), metric, dim: DIM, values }
}

#[test]
fn the_graph_is_the_same_on_any_threads_and_instructions() {
    let values = values(2500, 1);
    let points = points(CostMetric::L2, &values);
    let graph = Hnsw::build(points, 4).unwrap();
    for set in InstructionSet::available() {
        // A thread of the library's own keeps its tasks to itself.
        let alone = || {
            crate::host::thread::on_start();
            Hnsw::build(Points { set, ..points }, 4).unwrap()
        };
        assert!(std::thread::scope(|scope| scope.spawn(alone).join().unwrap()) == graph, "{set:?}");
    }
}

#[test]
fn rows_are_assigned_almost_as_a_plain_loop_assigns_them() {
    let centroids = values(3000, 2);
    let rows = values(300, 3);
    for metric in [CostMetric::L2, CostMetric::InnerProduct] {
        let points = points(metric, &centroids);
        let mut labels = [0; 300];
        Hnsw::build(points, 8).unwrap().assign(points, &rows, 48, &mut labels).unwrap();
        let is_best = |(row, label): &(&[f32], u32)| {
            let cost = |node| distance::cost_of(points.set, metric, row, points.get(node));
            (0..3000).all(|node| cost(*label) <= cost(node))
        };
        let right = rows.chunks(DIM).zip(labels).filter(is_best).count();
        assert!(right >= 290, "{metric:?}: {right}");
    }
}

#[test]
fn every_distinct_point_can_be_found_from_the_entry_even_among_copies_and_short_vectors() {
    let mut uneven = values(900, 4);
    uneven.iter_mut().enumerate().for_each(|(i, value)| *value *= (i / DIM % 30) as f32);
    // Thirty of the uneven points are zero.
    let cases =
        [(values(1, 5), 1), (values(2, 5), 2), (values(3, 5).repeat(300), 3), (uneven, 871)];
    for (values, distinct) in cases {
        for (metric, links) in
            [(CostMetric::L2, 2), (CostMetric::L2, 32), (CostMetric::InnerProduct, 3)]
        {
            let points = points(metric, &values);
            let graph = Hnsw::build(points, links).unwrap();
            let nodes = points.len();
            graph.check().unwrap();
            let mut searcher = HnswSearcher::new(nodes).unwrap();
            let entry = NodeCost::new(0.0, graph.entry);
            let found =
                searcher.explore(&graph, points, points.get(0), entry, 0, nodes).unwrap().len();
            assert_eq!(found, distinct, "{metric:?}, {links} links");
        }
    }
}
