//! Every kind of table is compared with plain bytes that a loop has made.

use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::array::{Array, ArrayMut, RowsMut};
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output};
use crate::error::ErrorKind;

fn bytes_of(rows: Range<usize>, width: usize) -> Vec<u8> {
    (rows.start * width..rows.end * width).map(|i| (i ^ (i >> 8)) as u8).collect()
}

/// Shards of these sizes, alternately shared and borrowed.
fn sharded(sizes: &[usize], width: usize) -> Tensor {
    let mut first = 0;
    let parts = Vec::from_iter(sizes.iter().enumerate().map(|(i, &size)| {
        let bytes = bytes_of(first..first + size, width).leak();
        first += size;
        let array = Array::from_slice("rows", bytes, &[size, width]);
        match i % 2 {
            0 => Tensor::copy(&array).unwrap(),
            _ => Tensor::borrow(&Input::Host(array), Arc::new(())).unwrap(),
        }
    }));
    Tensor::concat(&Vec::from_iter(&parts)).unwrap()
}

fn gather(table: &Table, ids: &[i64]) -> Result<Vec<u8>> {
    let mut out = vec![0u8; ids.len() * table.row_bytes()];
    let shape = [&[ids.len()], table.row_shape()].concat();
    let target = ArrayMut::from_bytes(&mut out, table.dtype(), &shape)?;
    let ids = Input::Host(Array::from_slice("ids", ids, &[ids.len()]));
    table.lookup(&ids, &GatherOptions::default(), Output::Host(target), Stream::LEGACY)?;
    Ok(out)
}

fn block(table: &Table, rows: Range<usize>) -> Vec<u8> {
    let mut buffer = vec![0; rows.len() * table.row_bytes()];
    table.block(rows, Form::Decoded, &mut buffer).unwrap().to_vec()
}

fn serialized(table: &Table) -> Vec<u8> {
    let mut bytes = Vec::new();
    table.serialize(&mut bytes).unwrap();
    bytes
}

fn with_checksum(mut handle: Vec<u8>) -> Vec<u8> {
    handle.truncate(handle.len() - 4);
    handle.extend(crc32fast::hash(&handle).to_le_bytes());
    handle
}

/// A file that holds the `plain` rows as the extent says.
fn file_of(plain: &[u8], extent: &Extent) -> Place {
    let size = extent.dtype.size();
    let number = if extent.dtype == DType::C128 { 8 } else { size };
    let mut stored = vec![0; plain.len()];
    for (position, value) in plain.chunks(size).enumerate() {
        let [rows, height, width] = extent.shape[..] else { unreachable!() };
        let [i, j, k] = [position / (height * width), position / width % height, position % width];
        let at = if extent.column_major { i + rows * (j + height * k) } else { position };
        stored[at * size..][..size].copy_from_slice(value);
    }
    if extent.big_endian {
        stored.chunks_mut(number).for_each(<[u8]>::reverse);
    }
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&[vec![7; extent.offset], stored].concat()).unwrap();
    Place::File(Arc::new(MappedFile::open(file.path()).unwrap()))
}

/// Rows whose values differ in size, so that each storage rounds them.
fn floats(rows: usize, dim: usize) -> Tensor {
    let values = (0..rows * dim).map(|i| (i as f32 * 0.37).sin() * (1 + i / dim) as f32);
    Tensor::from_vec(values.collect(), dim).unwrap()
}

fn compressed(tensor: &Tensor, storage: Storage) -> Store {
    Store::new(tensor, &StoreOptions { storage: Some(storage), ..Default::default() }).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), cases: 96, ..Default::default() })]

    #[test]
    fn shards_read_as_one_table_here_and_through_a_handle(
        sizes in prop::collection::vec(0usize..9, 1..7),
        width in prop_oneof![0usize..70, 1000usize..1100],
        picks in prop::collection::vec(any::<prop::sample::Index>(), 0..300),
    ) {
        let tensor = sharded(&sizes, width);
        let rows = tensor.len();
        let ids = Vec::from_iter(picks.iter().filter(|_| rows > 0).map(|pick| pick.index(rows)));
        let expected = Vec::from_iter(ids.iter().flat_map(|&id| bytes_of(id..id + 1, width)));
        let imported = Tensor::import(&tensor.export().unwrap()).unwrap();
        for tensor in [&tensor, &imported] {
            prop_assert_eq!(&gather(tensor, bytemuck::cast_slice(&ids)).unwrap(), &expected);
            let middle = rows / 3..rows - rows / 4;
            let expected = bytes_of(middle.clone(), width);
            prop_assert_eq!(&block(tensor, middle.clone()), &expected);
            let slice = tensor.slice(middle.start as i64..middle.end as i64).unwrap();
            prop_assert_eq!(&block(&slice, 0..middle.len()), &expected);
        }
    }

    #[test]
    fn an_extent_in_any_order_is_scanned_in_place_and_copied_for_lookups(
        dtype in prop::sample::select(vec![DType::U8, DType::F16, DType::F32, DType::I64, DType::C128]),
        shape in (1usize..150, 1usize..4, 1usize..5),
        column_major in any::<bool>(),
        big_endian in any::<bool>(),
    ) {
        let (rows, height, width) = shape;
        let plain_extent = Extent::row_major(dtype, vec![rows, height, width], 3);
        let extent = Extent { column_major, big_endian, ..plain_extent };
        let row_bytes = height * width * dtype.size();
        let plain = bytes_of(0..rows, row_bytes);
        let file = file_of(&plain, &extent);
        let mut in_memory = file.bytes()[extent.offset..].to_vec();
        extent.make_plain(&mut in_memory).unwrap();
        prop_assert_eq!(&in_memory, &plain);

        let whole = Tensor::from_extents(&file, std::slice::from_ref(&extent)).unwrap();
        let halves = [0..rows as i64 / 2, rows as i64 / 2..rows as i64].map(|half| whole.slice(half).unwrap());
        let tensor = Tensor::concat(&[&halves[0], &halves[1]]).unwrap();
        let store = Store::new(&tensor, &StoreOptions::default()).unwrap();
        prop_assert_eq!(&block(&store, 0..rows), &plain);
        let mut merged = vec![0; 2 * row_bytes];
        let sources = [MergeSource::Packed(&plain), MergeSource::Table(&store)];
        let slots = [1 << ROW_BITS | (rows as i64 - 1), 0];
        let format = store.format(&GatherOptions::default()).unwrap();
        store.merge(&sources, &slots, &format, RowsMut::packed(&mut merged, 2)).unwrap();
        prop_assert_eq!(merged, [bytes_of(rows - 1..rows, row_bytes), bytes_of(0..1, row_bytes)].concat());
        let revived = Store::deserialize(serialized(&store).as_slice()).unwrap();
        prop_assert_eq!(&block(&revived, 0..rows), &plain);
        prop_assert_eq!(store.stats().unwrap().shared_bytes, 0);

        prop_assert_eq!(&gather(&store, &Vec::from_iter(0..rows as i64)).unwrap(), &plain);
        let copied = if column_major || big_endian { plain.len() } else { 0 };
        prop_assert_eq!(store.stats().unwrap().shared_bytes, copied);
    }

    /// A checksum stops accidents. Behind it, each field is checked too.
    #[test]
    fn an_inconsistent_handle_is_refused_or_stays_inside_its_memory(
        position in any::<prop::sample::Index>(),
        byte in any::<u8>(),
    ) {
        let tensor = sharded(&[3, 200, 5], 40);
        let mut handle = tensor.export().unwrap();
        *position.get_mut(&mut handle) = byte;
        match Tensor::import(&with_checksum(handle)) {
            Ok(imported) => {
                let read = block(&imported, 0..imported.len()).len();
                prop_assert_eq!(read, imported.len() * imported.row_bytes());
            }
            Err(error) => prop_assert!(error.message.contains("handle"), "{}", error),
        }
    }
}

#[test]
fn a_handle_of_a_later_version_says_so() {
    let mut handle = sharded(&[1], 1).export().unwrap();
    handle[3] = 3;
    let error = Tensor::import(&with_checksum(handle)).err().unwrap();
    assert!(error.message.contains("version 3"), "{error}");
}

#[test]
fn a_compressed_stores_tensor_gives_its_rows_and_stays_compressed() {
    for storage in STORAGES {
        let store = compressed(&floats(40, 5), storage);
        let expected = gather(&store, &Vec::from_iter(0..40)).unwrap();
        let tensor = store.tensor();
        let halves = [tensor.slice(0..13).unwrap(), tensor.slice(13..40).unwrap()];
        let forms = [
            Tensor::concat(&[&halves[0], &halves[1]]).unwrap(),
            Tensor::import(&tensor.export().unwrap()).unwrap(),
            Tensor::deserialize(serialized(&tensor).as_slice()).unwrap(),
            tensor.select_existing(&Vec::from_iter(0..40)).unwrap(),
        ];
        for form in forms {
            assert_eq!(form.storage(), Some(storage));
            assert!(form.in_place(0..40).is_none());
            assert_eq!(block(&form, 0..40), expected);
            let mut buffer = vec![0.0; 200];
            let values = form.block_f32(0..40, &mut buffer).unwrap();
            assert_eq!(bytemuck::cast_slice::<f32, u8>(values), expected);
        }
    }
}

#[test]
fn compressed_rows_are_decoded_where_their_storage_is_not_kept() {
    let source = floats(6, 4);
    let stores = [Storage::F16, Storage::Int8].map(|storage| compressed(&source, storage));
    let expected = stores.each_ref().map(|store| block(store, 0..6));
    let mixed = Store::concat(&[&stores[0], &stores[1]], &StoreOptions::default()).unwrap();
    assert_eq!(mixed.storage(), None);
    assert_eq!(block(&mixed, 0..12), expected.concat());
    let plain = Store::new(&stores[1].tensor(), &StoreOptions::default()).unwrap();
    assert_eq!(plain.storage(), None);
    assert_eq!(plain.in_place(0..6), Some(&expected[1][..]));
}

#[test]
fn reads_past_the_end_are_errors() {
    let tensor = floats(3, 2);
    let mut room = [0.0; 8];
    assert_eq!(tensor.block_f32(1..4, &mut room).unwrap_err().kind, ErrorKind::BadId);
    assert_eq!(tensor.read_f32(&[0, 1, 2, 3], &mut room).unwrap_err().kind, ErrorKind::BadId);
    assert_eq!(tensor.read(&[-1], Form::Stored, &mut [0; 8]).unwrap_err().kind, ErrorKind::BadId);
    assert!(tensor.in_place(1..4).is_none());
}

#[test]
fn each_kind_of_id_map_finds_its_rows_and_names_a_bad_id() {
    let tensor = sharded(&[2, 2], 1);
    let vector = |values: &'static [i64]| Some(Array::from_slice("map", values, &[values.len()]));
    let cases = [
        (StoreOptions::default(), [0, 1, 2, 3], "ids[1] is 7, but the store has 4 rows"),
        (
            StoreOptions { ids: vector(&[10, 11, 12, 13]), ..Default::default() },
            [10, 11, 12, 13],
            "ids[1] is 7, which is absent from the store's ids",
        ),
        (
            StoreOptions { ids: vector(&[i64::MAX, -5, 0, i64::MIN]), ..Default::default() },
            [i64::MAX, -5, 0, i64::MIN],
            "ids[1] is 7, which is absent from the store's ids",
        ),
        (
            StoreOptions { id2index: vector(&[3, -1, 0, 2, 1]), ..Default::default() },
            [2, 4, 3, 0],
            "ids[1] is 7, but id2index covers only the 5 ids from 0",
        ),
    ];
    for (options, ids, message) in cases {
        let made = Store::new(&tensor, &options).unwrap();
        let imported = Store::import(&made.export().unwrap()).unwrap();
        let revived = Store::deserialize(serialized(&made).as_slice()).unwrap();
        for store in [made, imported, revived] {
            assert_eq!(store.ids().unwrap(), ids);
            assert_eq!(gather(&store, &ids).unwrap(), bytes_of(0..4, 1));
            assert_eq!(store.find_rows(&[ids[2], 7]).unwrap(), [2, -1]);
            assert_eq!(gather(&store, &[ids[0], 7]).unwrap_err().message, message);
            assert_eq!(store.stats().unwrap().host_hits, 4);
        }
    }
}

#[test]
fn an_output_over_any_borrowed_shard_is_refused() {
    let tensor = sharded(&[2; 40], 8);
    let spans = Vec::from_iter(tensor.borrowed_spans());
    assert_eq!(spans.len(), 20);
    for span in spans {
        assert!(tensor.ensure_apart(span.end - 1..span.end + 8, "out").is_err());
    }
    assert!(tensor.ensure_apart(1..9, "out").is_ok());
}
