//! Looks up a batch of ids in a large map, asking for each entry some time before it is read.
//!
//! Id maps and partition books are far larger than the cache, so a plain loop would wait for memory
//! once for each id.

use crate::error::Result;
use crate::host::{memory, parallel};
use crate::simd::copy::prefetch;

/// Ids that one task looks up.
pub(super) const TASK: usize = 8192;
/// Ids whose entries are asked for ahead of their turn.
pub(super) const AHEAD: usize = 24;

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
