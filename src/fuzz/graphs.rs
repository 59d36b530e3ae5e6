//! Graph files: each is opened, sampled and counted.

use super::{TempFolder, fixture, run};
use crate::array::{Array, ArrayMut};
use crate::error::ErrorKind;
use crate::graph::{Graph, GraphSampleOptions};

#[test]
fn graphs() {
    let folder = TempFolder::new();
    let seeds = ["graph_v1.safetensors", "graph_v1_wide.safetensors", "graph_v1_plain.safetensors"];
    run(&seeds.map(fixture), |input| {
        let graph = Graph::open(folder.put("graph", input))?;
        let fanouts = Array::from_slice("fanouts", &[-1i64, 2, 1], &[3]);
        for (node_type, nodes) in (0..).zip(graph.node_types()) {
            let seeds = [0, nodes.num_nodes as i64 - 1];
            let options = GraphSampleOptions { node_type, ..GraphSampleOptions::default() };
            match graph.sample(Array::from_slice("seeds", &seeds, &[2]), &fanouts, &options) {
                Err(error) if error.kind != ErrorKind::BadId => return Err(error),
                _ => {}
            }
        }
        if graph.num_nodes() < 1 << 16 {
            let mut degrees = vec![0i64; graph.num_nodes()];
            for incoming in [false, true] {
                let out = ArrayMut::from_slice("degrees", &mut degrees, &[graph.num_nodes()]);
                graph.degrees(incoming, out)?;
            }
        }
        Ok(())
    });
}
