//! Lookups in which an absent id is an answer and not an error.

use std::ops::Deref;
use std::sync::Arc;

use once_cell::race::OnceBox;

use super::Store;
use super::id_map::IdMap;
use crate::error::Result;
use crate::host::{memory, parallel};
use crate::simd::copy::prefetch;
use crate::tensor::device::Lookup;

/// Ids that one task looks up.
pub(super) const TASK: usize = 8192;
/// Ids whose entries are asked for ahead of their turn.
pub(super) const AHEAD: usize = 24;

/// A store that is asked for ids which it may not hold.
pub(crate) struct Holder {
    store: Arc<Store>,
    /// The id of row 0, if the ids count up from there, as those of a range of a table do.
    first: OnceBox<Option<i64>>,
}

impl Deref for Holder {
    type Target = Arc<Store>;

    fn deref(&self) -> &Arc<Store> {
        &self.store
    }
}

impl Holder {
    pub(crate) fn new(store: impl Into<Arc<Store>>) -> Self {
        Self { store: store.into(), first: OnceBox::new() }
    }

    /// Any other order of ids shows within a few slots.
    fn first_id(&self) -> Option<i64> {
        let slots: &[[i64; 2]] = match &self.map {
            None => return Some(0),
            Some(IdMap::Dense(_)) => return None,
            Some(map @ IdMap::Sparse(_)) => bytemuck::cast_slice(map.bytes()),
        };
        let offset = |slot: &[i64; 2]| slot[0].wrapping_sub(slot[1]).wrapping_add(1);
        let first = offset(slots.iter().find(|slot| slot[1] != 0)?);
        slots.iter().all(|slot| (slot[1] == 0) | (offset(slot) == first)).then_some(first)
    }

    /// The row of each id, or a negative number for an id that the store does not hold.
    pub(crate) fn find(&self, ids: &[i64]) -> Result<Vec<i64>> {
        let count = self.rows.len() as i64;
        if let Some(first) = *self.first.get_or_init(|| self.first_id().into()) {
            return look_up(ids, drop, |id| {
                let row = id.wrapping_sub(first);
                std::hint::select_unpredictable((row as u64) < count as u64, row, -1)
            });
        }
        let map = self.map.as_ref().expect("row numbers count up from 0");
        let map = map.over(count as usize);
        let rows = map.find(ids)?;
        match rows.iter().position(|&row| row >= count) {
            Some(damaged) => map.row(damaged.into(), ids[damaged]).map(|_| rows),
            None => Ok(rows),
        }
    }
}

/// `read(entry)` of each id's entry in a vector of `WIDTH`-byte entries, or -1 past its ends.
pub(crate) fn look_up_dense<const WIDTH: usize>(
    entries: &[u8],
    ids: &[i64],
    read: impl Fn(&[u8]) -> i64 + Sync,
) -> Result<Vec<i64>> {
    let (entries, _) = entries.as_chunks::<WIDTH>();
    let ask = |id| prefetch(entries.as_ptr().wrapping_add(id as usize).cast());
    look_up(ids, ask, |id| entries.get(id as usize).map_or(-1, |entry| read(entry)))
}

/// `answer(id)` of each id, some time after `ask(id)`, which starts the loads that it will need.
pub(crate) fn look_up(
    ids: &[i64],
    ask: impl Fn(i64) + Sync,
    answer: impl Fn(i64) -> i64 + Sync,
) -> Result<Vec<i64>> {
    let mut answers = memory::zeroed(ids.len(), "a lookup")?;
    parallel::for_each(ids.chunks(TASK).zip(answers.chunks_mut(TASK)), |(ids, answers)| {
        ids.iter().take(AHEAD).for_each(|&id| ask(id));
        for (i, (&id, out)) in ids.iter().zip(answers).enumerate() {
            if let Some(&later) = ids.get(i + AHEAD) {
                ask(later);
            }
            *out = answer(id);
        }
        Ok(())
    })?;
    Ok(answers)
}
