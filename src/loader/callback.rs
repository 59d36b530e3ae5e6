//! A function of the caller's as a source of ids.
//!
//! The function is told the epoch and the step of each batch, and those two numbers are the whole
//! state. So a loader resumes exactly if the function's ids depend on nothing else.

use std::sync::Arc;

use super::source::{BatchIds, BatchPlace, IdSource};
use crate::error::{Result, ensure, error};
use crate::sampler::state::{FIRST_VERSION, SavedState};

const NAME: &str = "callback";

/// Given an epoch and a step, it sets the ids for every table, or at the epoch's end for none.
type IdCallback = dyn FnMut(u64, u64, &mut [Option<Arc<BatchIds>>]) -> Result<()>;

pub(crate) struct CallbackSource(pub(crate) Box<IdCallback>);

impl IdSource for CallbackSource {
    fn ids(&mut self, place: BatchPlace, tables: usize) -> Result<Option<Vec<Arc<BatchIds>>>> {
        let mut ids = vec![None; tables];
        self.0(place.epoch, place.step, &mut ids)?;
        if ids.iter().all(Option::is_none) {
            return Ok(None);
        }
        match ids.iter().position(Option::is_none) {
            None => Ok(Some(ids.into_iter().flatten().collect())),
            Some(table) => Err(error!(
                InvalidArgument,
                "the source has set ids for some tables, but not for table {table}; set an empty \
                 array for no rows"
            )),
        }
    }

    fn save(&self, BatchPlace { epoch, step, .. }: BatchPlace) -> Result<String> {
        Ok(format!(
            r#"{{"version":{FIRST_VERSION},"sampler":"{NAME}","epoch":{epoch},"step":{step}}}"#
        ))
    }

    fn restore(&mut self, state: &[u8]) -> Result<BatchPlace> {
        let state = SavedState::parse(state)?;
        let saved = state.field("sampler")?;
        ensure!(
            saved == NAME,
            InvalidArgument,
            "the state's sampler is {saved}, but this loader's ids come from a callback"
        );
        let step = state.number("step")?;
        ensure!(
            i64::try_from(step).is_ok(),
            BadFormat,
            "the state's step is {step}, which no loader reaches"
        );
        Ok(BatchPlace::new(state.number("epoch")?, step))
    }
}
