//! A place in a sampler's epochs, and the cursor that holds one.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::host::fork::ProcessLocal;

/// A place in a sampler's epochs.
///
/// ```
/// use rowfeed::{GroupOptions, Place, Sampler, SamplerOptions};
///
/// let options = SamplerOptions::new(10, 1, 0)?;
/// let sampler = Sampler::group_of_count(100, GroupOptions::default(), options)?;
/// sampler.seek(Place::new(5, 9))?;
/// sampler.next()?;
/// assert_eq!(sampler.place(), Place::new(6, 0));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug)]
#[non_exhaustive]
pub struct Place {
    /// The epoch, counted from 0.
    pub epoch: u64,
    /// The batch of that epoch, counted from 0.
    pub step: u64,
    /// This rank's samples of that batch that have been used.
    pub offset: u64,
    /// By how many items of the global stream the steps of this epoch are moved. It is 0, unless
    /// the epoch was begun with another global batch.
    pub shift: i64,
}

impl Place {
    /// The start of that batch of that epoch.
    pub fn new(epoch: u64, step: u64) -> Self {
        Self { epoch, step, ..Self::default() }
    }

    /// The start of the next batch of the same epoch.
    pub(crate) fn next(self) -> Self {
        Self { step: self.step.saturating_add(1), offset: 0, ..self }
    }
}

/// A place that threads share. A forked child keeps the place, and gets a lock of its own.
pub(super) struct Cursor {
    /// The fields of the place, which are read and written only under the lock.
    fields: [AtomicU64; 4],
    lock: ProcessLocal<Mutex<()>>,
}

impl Cursor {
    pub(super) fn new() -> Self {
        Self { fields: Default::default(), lock: ProcessLocal::new() }
    }

    /// Runs `change` on the place, while no other thread can.
    pub(super) fn with<T>(&self, change: impl FnOnce(&mut Place) -> T) -> T {
        let _turn = self.lock.lock();
        let [epoch, step, offset, shift] =
            self.fields.each_ref().map(|field| field.load(Ordering::Relaxed));
        let mut place = Place { epoch, step, offset, shift: shift as i64 };
        let outcome = change(&mut place);
        let values = [place.epoch, place.step, place.offset, place.shift as u64];
        for (field, value) in self.fields.iter().zip(values) {
            field.store(value, Ordering::Relaxed);
        }
        outcome
    }
}
