//! The 8-bit codes of k-means++ change no centroid.

use super::common::{blobs, noise, tensor, vector};
use crate::cluster::dataset::Dataset;
use crate::cluster::seeding::Seeder;
use crate::comm::Alone;
use crate::random::{KeyedRng, Purpose};

#[test]
fn codes_give_the_start_that_comparing_every_row_gives() {
    const ROWS: usize = 2300;
    let weights = Vec::from_iter(noise(3, ROWS).iter().map(|weight| weight.max(0.0)));
    let tables = [
        (19, noise(1, ROWS * 19)),
        (2, Vec::from_iter(noise(2, ROWS * 2).iter().map(|x| (x * 2.0).round()))),
        (7, blobs(ROWS, 7, 5, 1e-4)),
    ];
    for (dim, values) in tables {
        for (spherical, weights) in [(false, None), (true, Some(vector("weights", &weights)))] {
            let rows = &Dataset::new(tensor(&values, dim), weights.as_ref(), &[], &Alone).unwrap();
            let start = |spare| {
                let mut centroids = vec![0.0; 40 * dim];
                let seeder = Seeder { rows, comm: &Alone, spherical };
                seeder.plus_plus(KeyedRng::new(5, Purpose::Start), spare, &mut centroids).unwrap();
                centroids
            };
            assert_eq!(start(usize::MAX), start(0), "{dim} columns, spherical is {spherical}");
        }
    }
}
