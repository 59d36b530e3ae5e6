//! IPC handles. The exporters stay alive, so that a changed handle still reaches real memory.

use std::sync::Arc;

use super::{TempFolder, fixture, read_rows, run, with_checksum};
use crate::array::Array;
use crate::comm::threads;
use crate::cuda::array::Input;
use crate::partitioned::{self, Book, Partitioned, PartitionedTable};
use crate::table::{Store, StoreOptions, Tensor, ipc};

fn table(rows: usize) -> Tensor {
    Tensor::copy(&Array::from_slice("rows", &vec![1.5f32; 6 * rows], &[rows, 2, 3])).unwrap()
}

/// Both ranks of a job that maps its stores, and listens nowhere.
fn job() -> Vec<Partitioned> {
    let owners = Book::new(Input::Host(Array::from_slice("book", &[0i64, 1, 1, 0], &[4]))).unwrap();
    let books = [("a", Book::new_ranges(&[0, 2, 4]).unwrap()), ("b", owners)];
    threads::run(2, |comm| {
        let comm: Arc<dyn crate::comm::Communicator> = comm;
        let store = Store::new(&table(4), &StoreOptions::default()).unwrap();
        let tables =
            books.clone().map(|(name, book)| PartitionedTable::new(name, store.clone(), book));
        let options = partitioned::PartitionedOptions {
            partition: None,
            listen: None,
            map_same_host: true,
            encrypt: true,
        };
        Partitioned::new_or_decline(&comm, Ok((tables.into(), options))).unwrap()
    })
}

#[test]
fn handles() {
    let folder = TempFolder::new();
    let options = StoreOptions::default();
    let tensor = Tensor::concat(&[&table(3), &table(0), &table(200)]).unwrap();
    let saved =
        ["store_v1_dense.safetensors", "store_v1_sparse.safetensors", "store_v2_int8.safetensors"];
    let stores = saved.map(|name| Store::open(folder.put(name, &fixture(name)), None, &options));
    let stores = stores.map(Result::unwrap);
    let job = job();
    let seeds = stores.iter().map(|store| store.export()).chain([tensor.export(), job[0].export()]);
    run(&Vec::from_iter(seeds.map(Result::unwrap)), |input| {
        let input = &with_checksum(input);
        let listed = ipc::descriptors(input);
        // The object's kind follows the magic and the version.
        match input.get(4) {
            Some(0) => read_rows(&Store::new(&Tensor::import(input)?, &options)?)?,
            Some(1) => read_rows(&Store::import(input)?)?,
            _ => Partitioned::import(input)?.read_without_network()?,
        }
        listed.map(drop)
    });
}
