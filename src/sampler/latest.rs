//! A cache of one value, such as the order of the epoch that was last asked for.
//!
//! The value is made outside the lock, since that can be long and may run an interrupt hook. A
//! forked child starts with an empty cache.

use std::sync::{Arc, Mutex};

use crate::error::Result;
use crate::host::fork::ProcessLocal;

pub(crate) struct Latest<T: Send + Sync>(ProcessLocal<Mutex<Option<Arc<T>>>>);

impl<T: Send + Sync> Latest<T> {
    pub(crate) fn new() -> Self {
        Self(ProcessLocal::new())
    }

    /// The cached value if it `fits`, and otherwise a new one, which takes its place.
    pub(super) fn get(
        &self,
        fits: impl FnOnce(&T) -> bool,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let mut cached = self.0.lock();
        // The old value goes first, so that its memory can serve the new one.
        *cached = cached.take().filter(|value| fits(value));
        if let Some(value) = &*cached {
            return Ok(value.clone());
        }
        drop(cached);
        let value = Arc::new(make()?);
        *self.0.lock() = Some(value.clone());
        Ok(value)
    }
}
