//! k-means checkpoints: each is read, and the fit goes on from it.

use std::fs;

use super::{TempFolder, run, with_checksum};
use crate::array::Array;
use crate::cluster::{KMeans, KMeansOptions};
use crate::comm::Alone;
use crate::table::Tensor;

#[test]
fn checkpoints() {
    let values = Vec::from_iter((0..48).map(|i| (i * i % 37) as f32));
    let rows = Tensor::copy(&Array::from_slice("rows", &values, &[24, 2])).unwrap();
    let folder = TempFolder::new();
    let path = folder.put("checkpoint", &[]);
    let fit = |hierarchical, mut steps: usize| {
        let checkpoint = Some(path.as_path());
        let options = KMeansOptions {
            iterations: 2,
            restarts: 2,
            hierarchical,
            checkpoint,
            ..KMeansOptions::DEFAULT
        };
        KMeans::fit(rows.clone(), 4, &options, &Alone, &mut |_| {
            steps -= 1;
            steps > 0
        })
    };
    // The first byte picks the mode.
    let seeds = [(false, 1), (false, 3), (true, 1), (true, 2)].map(|(hierarchical, steps)| {
        fs::remove_file(&path).unwrap();
        assert!(fit(hierarchical, steps).is_err(), "it is cancelled");
        [vec![u8::from(hierarchical)], fs::read(&path).unwrap()].concat()
    });
    run(&seeds, |input| {
        let (&mode, saved) = input.split_first().unwrap_or((&0, &[]));
        folder.put("checkpoint", &with_checksum(saved));
        let result = fit(mode % 2 == 1, usize::MAX)?;
        assert!(result.centroids.len() == 8 && result.centroids.iter().all(|x| x.is_finite()));
        Ok(())
    });
}
