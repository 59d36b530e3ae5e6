//! Which rows of a whole table each partition gets: those that it owns, and the hottest of the rest.
//!
//! The rows are sorted by id once. Each partition then takes one pass over them with the book.

use crate::array::Array;
use crate::error::{Result, ensure, error};
use crate::host::sort::{Keyed, hottest_first, lowest};
use crate::host::{arrays, interrupt, memory, parallel};
use crate::partitioned::book::Book;
use crate::table::{Storage, Tensor};

/// Rows that are handled between two looks for an interrupt.
const BLOCK: usize = 1 << 17;

/// A whole table, for [`Partitioned::split`](crate::Partitioned::split).
///
/// ```
/// use rowfeed::{Book, Partitioned, SplitTable, Tensor};
///
/// let rows = Tensor::new(&[10, 11, 12])?;
/// let book = Book::new(&[1, 0, 1])?;
/// let folder = tempfile::tempdir()?;
/// let path = folder.path().join("parts");
/// Partitioned::split(&[SplitTable::new("x", &rows, &book)], 0, &path)?;
/// assert!(path.join("part-1").is_dir());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[non_exhaustive]
pub struct SplitTable<'a> {
    /// The table's name.
    pub name: &'a str,
    /// All of its rows.
    pub rows: &'a Tensor,
    /// The id of each row. Without them, an id is a row number.
    pub ids: Option<Array<'a>>,
    /// Says which partition owns each id.
    pub book: &'a Book,
    /// A score for each id from 0, or with a hashed or sparse book for each row. Or a row of such
    /// scores for each partition.
    pub hotness: Option<Array<'a>>,
    /// With one, the partitions' rows are compressed.
    pub storage: Option<Storage>,
}

impl<'a> SplitTable<'a> {
    /// A table whose ids are its row numbers, and which has no hotness.
    pub fn new(name: &'a str, rows: &'a Tensor, book: &'a Book) -> Self {
        Self { name, rows, ids: None, book, hotness: None, storage: None }
    }
}

/// The rows of one partition, in the order in which it holds them.
pub(super) struct PartitionRows {
    pub(super) ids: Vec<i64>,
    /// Their numbers in the whole table.
    pub(super) rows: Vec<i64>,
}

/// A table's rows in the order of their ids. A row's place in that order is its position.
pub(super) struct RowsById<'a> {
    pub(super) table: &'a SplitTable<'a>,
    /// The [`key_of`] the id, and the row, at each position, unless all three are the same.
    order: Option<Vec<Keyed>>,
}

/// A key that rises with the id, negative ones included.
fn key_of(id: i64) -> u64 {
    (id ^ i64::MIN) as u64
}

fn id_of(key: u64) -> i64 {
    key as i64 ^ i64::MIN
}

/// Fails unless the book covers the id of every row.
fn ensure_covered(book: &Book, ids: &[i64]) -> Result<()> {
    let Some(row) = book.first_uncovered(ids)? else { return Ok(()) };
    Err(error!(
        InvalidArgument,
        "row {row} has id {}, but the book covers only {}; a book gives the partition of each id, \
         not of each row",
        ids[row],
        book.describe_ids()
    ))
}

impl<'a> RowsById<'a> {
    pub(super) fn new(table: &'a SplitTable<'a>) -> Result<Self> {
        let rows = table.rows.len();
        let Some(ids) = &table.ids else {
            match table.book.ids_from_zero() {
                Some(covered) => ensure!(
                    covered == rows,
                    InvalidArgument,
                    "the book covers {covered} ids, but there are {rows} rows"
                ),
                None => ensure_covered(table.book, &memory::collect(0..rows as i64, "ids")?)?,
            }
            return Ok(Self { table, order: None });
        };
        let count = ids.vector_len()?;
        ensure!(count == rows, InvalidArgument, "there are {count} ids, but {rows} rows");
        let ids = arrays::ids(ids)?;
        ensure_covered(table.book, &ids)?;
        let mut order = memory::with_capacity(rows, "ids")?;
        for (row, &id) in ids.iter().enumerate() {
            interrupt::check_at(row + 1)?;
            order.push((key_of(id), row));
        }
        let order = lowest(order, rows)?;
        match order.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            Some(&[(key, one), (_, other)]) => Err(error!(
                InvalidArgument,
                "rows {one} and {other} both have id {}; each row needs an id of its own",
                id_of(key)
            )),
            _ => Ok(Self { table, order: Some(order) }),
        }
    }

    fn id(&self, position: usize) -> i64 {
        self.order.as_ref().map_or(position as i64, |order| id_of(order[position].0))
    }

    fn row(&self, position: usize) -> i64 {
        self.order.as_ref().map_or(position, |order| order[position].1) as i64
    }

    /// Where the score of the row at `position` is.
    fn score_index(&self, position: usize) -> usize {
        match self.table.book.ids_from_zero() {
            Some(_) => self.id(position) as usize,
            None => self.row(position) as usize,
        }
    }

    /// How much `partition` wants each id, or each row.
    fn scores(&self, hotness: &Array, partition: usize, partitions: usize) -> Result<Vec<f64>> {
        let ids = self.table.book.ids_from_zero().unwrap_or(self.table.rows.len());
        let shape = hotness.shape();
        ensure!(
            shape == [ids] || shape == [partitions, ids],
            InvalidArgument,
            "hotness has shape {shape:?}, but needs [{ids}], or [{partitions}, {ids}] for a row \
             for each partition"
        );
        if shape.len() == 1 {
            return arrays::numbers(hotness);
        }
        let mut bytes = memory::zeroed(ids * hotness.dtype().size(), "hotness")?;
        hotness.copy_rows(partition..partition + 1, &mut bytes);
        let mut row = Array::column_major(&bytes, hotness.dtype(), &[ids])?;
        row.name = hotness.name;
        arrays::numbers(&row)
    }

    /// The rows that `partition` owns, by ascending id, then those that it caches, hottest first.
    pub(super) fn rows_of(
        &self,
        partition: usize,
        partitions: usize,
        cache_rows: usize,
    ) -> Result<PartitionRows> {
        let SplitTable { rows, book, hotness, .. } = self.table;
        let scores = hotness.as_ref().map(|hotness| self.scores(hotness, partition, partitions));
        let scores = scores.transpose()?;
        let mut owned = Vec::new();
        let mut others = Vec::new();
        for block in parallel::ranges(rows.len(), BLOCK) {
            interrupt::check()?;
            let ids = memory::collect(block.clone().map(|position| self.id(position)), "ids")?;
            for ((position, owner), &id) in block.zip(book.owners(&ids)?).zip(&ids) {
                let score = scores.as_ref().map(|scores| scores[self.score_index(position)]);
                ensure!(
                    !score.is_some_and(f64::is_nan),
                    InvalidArgument,
                    "the hotness of id {id} is NaN"
                );
                if owner == partition as i64 {
                    memory::reserve(&mut owned, 1, "ids")?;
                    owned.push(position);
                } else if let Some(score) = score.filter(|_| owner >= 0) {
                    memory::reserve(&mut others, 1, "ids")?;
                    others.push((hottest_first(score), position));
                }
            }
        }
        let cached = lowest(others, cache_rows)?;
        let count = owned.len() + cached.len();
        let mut ids = memory::with_capacity(count, "ids")?;
        let mut rows = memory::with_capacity(count, "ids")?;
        let positions = owned.into_iter().chain(cached.into_iter().map(|(_, position)| position));
        for position in positions {
            interrupt::check_at(ids.len() + 1)?;
            ids.push(self.id(position));
            rows.push(self.row(position));
        }
        Ok(PartitionRows { ids, rows })
    }
}
