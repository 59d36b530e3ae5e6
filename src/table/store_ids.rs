//! A store as a list of ids with their rows, and stores joined so that each id keeps its row.
//!
//! A store whose map is `id2index` may give a row no id, or several. Listing its ids then selects
//! the rows, so that there is exactly one for each id.

use super::Table;
use super::id_map::{IdListing, IdMap, IdMapKind};
use super::ids::Ids;
use super::store::{Store, StoreOptions, StoredIds};
use super::string_ids::{StringIds, Strings};
use super::tensor::Tensor;
use crate::array::Array;
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output};
use crate::error::{Result, ensure, error};
use crate::host::{arrays, memory};

impl Table {
    /// The ids in the form in which they are saved.
    pub(crate) fn stored_ids(&self) -> Result<Option<StoredIds>> {
        let Some(ids) = &self.ids else { return Ok(None) };
        Ok(Some(match ids {
            Ids::Integers(id_map) if id_map.kind() == IdMapKind::Sparse => {
                StoredIds::Ids(id_map.ids_by_row()?.into())
            }
            Ids::Integers(id_map) => {
                StoredIds::Id2Index(Tensor::over(id_map.entries().clone(), None))
            }
            Ids::Strings(ids) => StoredIds::Strings {
                text: Tensor::over(ids.text.clone(), None),
                offsets: Tensor::over(ids.offsets.clone(), None),
            },
        }))
    }
}

impl Store {
    /// Whether an id is anything other than its row's number.
    pub fn has_ids(&self) -> bool {
        self.ids.is_some()
    }

    /// The id of each row, if the ids are strings.
    pub fn string_ids(&self) -> Option<Strings<'_>> {
        let Some(Ids::Strings(ids)) = &self.ids else { return None };
        Some(ids.strings())
    }

    fn ensure_integer_ids(&self) -> Result<()> {
        ensure!(self.string_ids().is_none(), BadDtype, "the store's ids are strings, not integers");
        Ok(())
    }

    /// Fills `rows` with the row of each id, or with -1 for one that the store does not hold.
    pub fn find<'a>(
        &self,
        ids: impl Into<Input<'a>>,
        rows: impl Into<Output<'a>>,
        stream: Stream,
    ) -> Result<()> {
        self.ensure_integer_ids()?;
        let ids = ids.into().named("ids").to_host(stream)?;
        let found = self.find_rows(&arrays::ids(ids.array())?)?;
        let mut rows = rows.into().named("rows").staged(stream)?;
        rows.array().into_slice(ids.array().shape())?.copy_from_slice(&found);
        rows.deliver()
    }

    /// [`find`](Self::find) for a store whose ids are strings. A gather from it takes these row
    /// numbers.
    pub fn find_strings(&self, ids: &Strings, rows: &mut [i64]) -> Result<()> {
        let Some(Ids::Strings(own)) = &self.ids else {
            return Err(error!(BadDtype, "ids are strings, but the store's ids are integers"));
        };
        let count = ids.len();
        ensure!(
            rows.len() == count,
            InvalidArgument,
            "rows has room for {}, but there are {count} ids",
            rows.len()
        );
        own.find(ids, rows)
    }

    /// How many ids the store holds. Only `id2index` can make that differ from its count of rows.
    pub fn id_count(&self) -> Result<usize> {
        self.ensure_integer_ids()?;
        self.id_map().map_or(Ok(self.len()), IdMap::count)
    }

    fn listing(&self) -> Result<IdListing> {
        self.ensure_integer_ids()?;
        if let Some(id_map) = self.id_map() {
            return id_map.listing();
        }
        let ids = memory::collect(0..self.len() as i64, "a store's ids")?;
        Ok(IdListing { ids, rows: None })
    }

    /// Every id that the store holds, in the order of their rows.
    pub fn ids(&self) -> Result<Vec<i64>> {
        Ok(self.listing()?.ids)
    }

    /// The row of each of [`Self::ids`].
    pub fn rows_of_ids(&self) -> Result<Tensor> {
        match self.id_map() {
            Some(id_map) if id_map.kind() != IdMapKind::Sparse => {
                listed_rows(&self.tensor(), &id_map.listing()?)
            }
            _ => Ok(self.tensor()),
        }
    }

    /// A store of the rows of `parts`, one after another. It keeps their ids, unless `options` has
    /// some, and their storage, if they share one.
    pub fn concat(parts: &[&Self], options: &StoreOptions) -> Result<Self> {
        let source = |part: &&Self| match &part.placement.resident {
            Some(resident) => {
                Tensor::selecting(resident.clone(), part.codec.clone(), part.selection.clone())
            }
            None => part.tensor(),
        };
        let mut tensors = Vec::from_iter(parts.iter().map(source));
        let count = tensors.iter().map(|tensor| tensor.len()).sum();
        let ids = match (options.ids(count)?, parts) {
            (Some(given), _) => Some(given),
            (None, [only]) => only.ids.clone(),
            (None, _) => join_ids(parts, &mut tensors)?,
        };
        Self::keeping_storage(&Tensor::concat(&Vec::from_iter(&tensors))?, ids, options)
    }
}

/// The rows of `tensor` that go with the listed ids.
fn listed_rows(tensor: &Tensor, listing: &IdListing) -> Result<Tensor> {
    match &listing.rows {
        Some(rows) => tensor.select_existing(rows),
        None => Ok(tensor.clone()),
    }
}

/// The ids of all `parts` as one. Each of their `tensors` is left with one row for each id.
fn join_ids(parts: &[&Store], tensors: &mut [Tensor]) -> Result<Option<Ids>> {
    let Some(keyed) = parts.iter().position(|part| part.has_ids()) else { return Ok(None) };
    let are_strings = parts[keyed].string_ids().is_some();
    for (i, part) in parts.iter().enumerate().filter(|(_, part)| !part.is_empty()) {
        ensure!(
            part.has_ids(),
            InvalidArgument,
            "shards[{keyed}] is a store with ids, but shards[{i}] has none; give each shard its \
             ids, pass ids for all the rows, or join them as a tensor to go by row number"
        );
        ensure!(
            part.string_ids().is_some() == are_strings,
            BadDtype,
            "of shards[{keyed}] and shards[{i}], one has strings as ids and the other integers"
        );
    }
    let joined = if are_strings { join_strings(parts) } else { join_integers(parts, tensors) };
    joined.map(Some).map_err(|error| error.about("the shards' ids, end to end"))
}

fn join_integers(parts: &[&Store], tensors: &mut [Tensor]) -> Result<Ids> {
    let mut ids = Vec::new();
    for (part, tensor) in parts.iter().zip(tensors).filter(|(part, _)| !part.is_empty()) {
        let listing = part.listing()?;
        *tensor = listed_rows(tensor, &listing)?;
        memory::reserve(&mut ids, listing.ids.len(), "the shards' ids")?;
        ids.extend(listing.ids);
    }
    IdMap::sparse(&Array::from_slice("ids", &ids, &[ids.len()]), ids.len()).map(Ids::Integers)
}

fn join_strings(parts: &[&Store]) -> Result<Ids> {
    let mut ids = Vec::new();
    for strings in parts.iter().filter_map(|part| part.string_ids()) {
        memory::reserve(&mut ids, strings.len(), "the shards' ids")?;
        for row in 0..strings.len() {
            ids.push(strings.get(row)?);
        }
    }
    StringIds::new(ids.len(), &|row| Ok(ids[row])).map(Ids::Strings)
}
