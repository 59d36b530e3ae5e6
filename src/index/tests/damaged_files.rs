//! Index files that are cut short or contradict themselves.

use super::*;

/// A tag, an offset from the first record with it, the bytes to put there, and the error.
type Damage<'a> = (&'a [u8; 4], isize, &'a [u8], &'a str);

fn assert_each_is_refused(sound: &[u8], cases: &[Damage]) {
    for &(tag, offset, bytes, reason) in cases {
        let record = sound.windows(4).position(|window| window == tag).unwrap();
        let mut damaged = sound.to_vec();
        damaged[record.wrapping_add_signed(offset)..][..bytes.len()].copy_from_slice(bytes);
        assert_refused(open(&damaged), reason);
    }
}

#[test]
fn a_defect_is_named() {
    let sound = built(&Matrix::uniform(600, 8, 0), "IVF7_HNSW2,PQ2x4", &options(0));
    let cases: [Damage; 14] = [
        (b"IwPQ", 4, &(-8i32).to_le_bytes(), "it has a dimension of -8"),
        (
            b"IwPQ",
            4,
            &4i32.to_le_bytes(),
            "coarse quantizer is 8, but the rest of the file makes it 4",
        ),
        (b"IwPQ", 8, &599i64.to_le_bytes(), "rows is 599, but the rest of the file makes it 600"),
        (b"IwPQ", 32, &2u8.to_le_bytes(), "is trained is 2, but must be 0 or 1"),
        (b"IxF2", 33, &0i32.to_le_bytes(), "the storage of its graph has another metric"),
        (b"IwPQ", 33, &2i32.to_le_bytes(), "metric 2, but only L2 and inner product"),
        (b"IwPQ", 37, &(1i64 << 40).to_le_bytes(), "it has 1099511627776 lists"),
        (b"IHNf", 37, &(1i64 << 60).to_le_bytes(), "needed for the graph's probabilities"),
        (b"IxF2", -24, &7i32.to_le_bytes(), "links to node 7"),
        (b"IxF2", -20, &(-1i32).to_le_bytes(), "its graph is entered at node -1"),
        (b"IxF2", -16, &20i32.to_le_bytes(), "the graph's top level is 20"),
        (b"IxF2", 49, &f32::NAN.to_le_bytes(), "value 1 of the centroids is NaN"),
        (b"ilar", 12, &3i64.to_le_bytes(), "the lists' code size is 3"),
        (b"full", 12, &(-1i64).to_le_bytes(), "the number of rows is 600"),
    ];
    assert_each_is_refused(&sound, &cases);
}

#[test]
fn a_defect_of_l2norm_or_sqfp16_is_named() {
    let sound = built(&Matrix::uniform(5, 8, 0), "L2norm,SQfp16", &options(0));
    let cases: [Damage; 8] = [
        (b"VNrm", -4, &3i32.to_le_bytes(), "it has 3 transforms, but only one OPQ rotation"),
        (b"VNrm", 0, b"VCnt", "it has a transform \"VCnt\""),
        (b"VNrm", 4, &1f32.to_le_bytes(), "it scales rows by their L1 norm"),
        (b"VNrm", 8, &7i32.to_le_bytes(), "the dimension before the L2norm is 7"),
        (b"VNrm", 12, &7i32.to_le_bytes(), "the dimension after the L2norm is 7"),
        (
            b"IxSQ",
            8,
            &4i64.to_le_bytes(),
            "bytes in the rows is 80, but the rest of the file makes it 64",
        ),
        (b"IxSQ", 37, &7i32.to_le_bytes(), "of Faiss's kind 7, but only SQ8 (kind 0) and SQfp16"),
        (b"IxSQ", 57, &8i64.to_le_bytes(), "the scalar quantizer's code size is 8"),
    ];
    assert_each_is_refused(&sound, &cases);
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    for spec in [
        "IDMap,Flat",
        "IDMap,IVF3,SQ8",
        "IVF5_HNSW2,PQ3x2",
        "L2norm,IDMap2,SQfp16",
        "L2norm,IVF2,SQfp16",
    ] {
        let sound = built(&Matrix::uniform(9, 3, 0), spec, &options(0));
        faiss::read(&sound).unwrap();
        for end in 0..sound.len() {
            assert_refused(faiss::read(&sound[..end]), "cut short");
        }
    }
}
