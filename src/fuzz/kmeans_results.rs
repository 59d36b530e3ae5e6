//! Saved k-means results: each is read, hands out what it holds, and predicts.

use super::{fixture, run, with_checksum};
use crate::array::ArrayMut;
use crate::cluster::KMeans;
use crate::cuda::Stream;
use crate::cuda::array::Output;
use crate::table::Tensor;

#[test]
fn kmeans_results() {
    let mut seeds =
        Vec::from(["kmeans_v1_integer_ids.result", "kmeans_v1_string_ids.result"].map(fixture));
    seeds.push(KMeans::deserialize(&seeds[0], &[]).unwrap().serialize().unwrap());
    run(&seeds, |input| {
        let result = KMeans::deserialize(&with_checksum(input), &[])?;
        let held = result.labelled_rows().unwrap_or(0);
        let mut labels = vec![0i64; held + 1];
        let (held_labels, predicted) = labels.split_at_mut(held);
        if result.labelled_rows().is_some() {
            let out = Output::Host(ArrayMut::from_slice("labels", held_labels, &[held]));
            result.get_labels(Some(out), None, Stream::LEGACY).unwrap();
        }
        let row = Tensor::from_vec(vec![1.0; result.dim], result.dim).unwrap();
        let out = Output::Host(ArrayMut::from_slice("labels", predicted, &[1]));
        result.predict_into(row, Some(out), None, Stream::LEGACY).unwrap();
        assert!(labels.iter().all(|&label| (label as usize) < result.k()));
        assert!(result.ids().is_none_or(|ids| ids.len() == held));
        if let Some(ids) = result.string_ids() {
            assert_eq!(ids.len(), held);
            for (&start, &end) in ids.starts.iter().zip(ids.ends) {
                str::from_utf8(&ids.text[start as usize..end as usize]).unwrap();
            }
        }
        Ok(())
    });
}
