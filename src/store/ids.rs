//! A store as a list of ids with their rows, and stores joined so that each id keeps its row.

use std::sync::Arc;

use super::id_map::{IdMap, Listing};
use super::{Options, Store};
use crate::array::Array;
use crate::error::{Result, error};
use crate::host::log::fallback;
use crate::host::memory;
use crate::host::shared::SharedMemory;
use crate::tensor::Tensor;
use crate::tensor::codec::Codec;

impl Store {
    /// Whether an id is anything other than its row's number.
    pub(crate) fn has_id_map(&self) -> bool {
        self.map.is_some()
    }

    /// How many ids the store holds. Only `id2index` can make that differ from its count of rows.
    pub(crate) fn id_count(&self) -> Result<usize> {
        match &self.map {
            Some(map @ IdMap::Dense(_)) => {
                map.table().while_unchanged(|| Ok(map.dense_entries().count()))
            }
            _ => Ok(self.rows.len()),
        }
    }

    fn listing(&self) -> Result<Listing> {
        if let Some(map) = &self.map {
            return map.listing(self.rows.len());
        }
        let ids = memory::collect(0..self.rows.len() as i64, "a store's ids")?;
        Ok(Listing { ids, rows: None })
    }

    /// Every id that the store holds, in the order of their rows.
    pub(crate) fn ids(&self) -> Result<Vec<i64>> {
        Ok(self.listing()?.ids)
    }

    /// The row of each of [`Self::ids`], decoded. This is [`Self::table`], unless `id2index` gives
    /// a row no id or several: then it is a copy, without that row or with it several times.
    pub(crate) fn rows_of_ids(&self) -> Result<Arc<Tensor>> {
        match &self.map {
            Some(IdMap::Dense(_)) => self.listing()?.select(self.table()?),
            _ => self.table(),
        }
    }

    /// A store of the rows of `parts`, one after another. It keeps their ids, unless `options` has
    /// a map, and their storage, if they share one.
    pub(crate) fn concat(parts: &[&Self], options: &Options) -> Result<Self> {
        let codec = shared_codec(parts)
            .filter(|codec| options.storage.is_none_or(|wanted| wanted == codec.storage()));
        let tables = parts.iter().map(|part| match codec.is_none() && part.codec.is_some() {
            true => part.table(),
            false => Ok(part.resident.as_ref().unwrap_or(&part.rows).clone()),
        });
        let mut tables = tables.collect::<Result<Vec<_>>>()?;
        let count = tables.iter().map(|table| table.len()).sum();
        let map = match (options.id_map(count)?, parts) {
            (Some(given), _) => Some(given),
            (None, [only]) => only.map.as_ref().map(IdMap::share).transpose()?,
            (None, _) => join_maps(parts, &mut tables)?,
        };
        let rows = Tensor::concat(&Vec::from_iter(tables.iter().map(Arc::as_ref)))?;
        let codec = codec.map(|codec| Codec::from_record(&codec.record(), &rows)).transpose()?;
        Self::place(Arc::new(rows), codec, map, options)
    }
}

impl Listing {
    /// The rows of `table` that go with the ids.
    fn select(&self, table: Arc<Tensor>) -> Result<Arc<Tensor>> {
        let Some(rows) = &self.rows else { return Ok(table) };
        fallback!("id2index gives a row no id or several, so the rows of its ids are copied");
        let mut copy = SharedMemory::new(rows.len().saturating_mul(table.row_bytes()))?;
        table.copy_rows(rows, copy.bytes_mut())?;
        let shape = [&[rows.len()], table.row_shape()].concat();
        Tensor::from_shared(copy, table.dtype(), &shape).map(Arc::new)
    }
}

/// The codec of all the parts that have rows, if they have the same one.
fn shared_codec<'a>(parts: &[&'a Store]) -> Option<&'a Codec> {
    let mut filled = parts.iter().filter(|part| part.rows.len() > 0);
    let first = filled.next()?.codec()?;
    let is_same = |other: &Codec| other.record() == first.record();
    filled.all(|part| part.codec().is_some_and(is_same)).then_some(first)
}

/// One map of the ids of all `parts`. Each of their `tables` is left with one row for each id.
fn join_maps(parts: &[&Store], tables: &mut [Arc<Tensor>]) -> Result<Option<IdMap>> {
    let Some(mapped) = parts.iter().position(|part| part.has_id_map()) else { return Ok(None) };
    if let Some(plain) = parts.iter().position(|part| !part.has_id_map() && part.rows.len() > 0) {
        return Err(error!(
            InvalidArgument,
            "shards[{mapped}] is a store with ids, but shards[{plain}] has none; give each shard \
             its ids, pass ids for all the rows, or join them as a tensor to go by row number"
        ));
    }
    let mut ids = Vec::new();
    for (part, table) in parts.iter().zip(tables) {
        let listing = part.listing()?;
        *table = listing.select(table.clone())?;
        memory::reserve(&mut ids, listing.ids.len(), "the shards' ids")?;
        ids.extend(listing.ids);
    }
    let map = IdMap::sparse(&Array::from_slice("ids", &ids, &[ids.len()]), ids.len());
    map.map(Some).map_err(|error| error.about("the shards' ids, end to end"))
}
