//! One named table of a partitioned store, as this process holds it: a local store with some of
//! the rows, and the book that says where the others are.

use super::book::Book;
use super::names::canonical;
use crate::error::{Error, Result, ensure, error};
use crate::table::{Form, Store};

/// One named table of a [`Partitioned`](crate::Partitioned) store: this rank's rows, and the book
/// that says where the others are.
///
/// ```
/// use rowfeed::{Book, Comm, Partitioned, PartitionedOptions, PartitionedTable};
/// use rowfeed::{Store, StoreOptions, Tensor};
///
/// let rows = Store::new(&Tensor::new(&[10, 11, 12])?, &StoreOptions::default())?;
/// let table = PartitionedTable::new("x", rows, Book::new_ranges(&[0, 3])?);
/// let parts = Partitioned::new(vec![table], &Comm::alone(), PartitionedOptions::default())?;
/// assert_eq!(parts.table("x")?.store().len(), 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct PartitionedTable {
    pub(crate) name: String,
    /// Of the whole table: the ids that the book covers, then the shape of a row. A hash covers
    /// every id, and counts as `usize::MAX`, which C reads as -1.
    pub(crate) shape: Vec<usize>,
    pub(crate) store: Store,
    pub(crate) book: Book,
}

impl PartitionedTable {
    /// `store` has this rank's rows, under their global ids.
    pub fn new(name: &str, store: Store, book: Book) -> Self {
        let shape = [&[book.id_count().unwrap_or(usize::MAX)], &store.shape()[1..]].concat();
        Self { name: canonical(name).into(), shape, store, book }
    }

    /// The table's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// This rank's rows.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Says which partition owns each id.
    pub fn book(&self) -> &Book {
        &self.book
    }

    /// Says which table an error is about.
    pub(super) fn about(&self, error: Error) -> Error {
        error.about(format_args!("table '{}'", self.name))
    }

    /// Rows cross between ranks as they are stored, so compressed ones stay compressed.
    pub(super) fn stored_row_bytes(&self) -> usize {
        self.store.row_bytes_as(Form::Stored)
    }

    /// The bytes of a reply for that many ids. If they `may_be_absent`, their rows are followed by a
    /// byte for each, which is 1 if it is held, and the row of any other is zeros.
    pub(super) fn reply_bytes(&self, ids: usize, may_be_absent: bool) -> usize {
        ids.saturating_mul(self.stored_row_bytes() + usize::from(may_be_absent))
    }

    /// The local row of each id that another rank asks for.
    pub(super) fn rows_for_peer(&self, ids: &[i64], may_be_absent: bool) -> Result<Vec<i64>> {
        let rows = self.store.find_rows(ids)?;
        match rows.iter().position(|&row| row < 0 && !may_be_absent) {
            None => Ok(rows),
            Some(i) => Err(error!(
                BadId,
                "table '{}': the asking rank's book gives id {} to this rank's partition, but its \
                 store does not hold it",
                self.name,
                ids[i]
            )),
        }
    }

    /// A partition's rows without their ids would pass for the rows of ids 0, 1, 2 and so on.
    pub(super) fn ensure_global_ids(&self, partition: usize) -> Result<()> {
        ensure!(
            self.store.string_ids().is_none(),
            BadDtype,
            "table '{}': its store's ids are strings, but a book goes by integers",
            self.name
        );
        if self.store.has_ids() {
            return Ok(());
        }
        let rows = self.store.len();
        match self.book.id_beyond_rows(partition, rows)? {
            None => Ok(()),
            Some(id) => Err(error!(
                InvalidArgument,
                "table '{}': partition {partition} owns id {id}, but its store has {rows} rows and \
                 no id map; give the store ids or id2index, so that it is looked up by global id",
                self.name
            )),
        }
    }

    /// What all ranks must agree on, in the words of a message.
    pub(super) fn describe_rows(&self) -> String {
        let rows = format!("{} rows of shape {:?}", self.store.dtype(), &self.shape[1..]);
        match self.store.storage() {
            None => rows,
            Some(storage) => format!("{rows} with storage {}", storage.name()),
        }
    }
}
