//! Saves a sampler's position as a short JSON object, and restores it only to the same order.
//!
//! The object is flat: `version`, then every setting that decides the order, then the position.
//! Restoring compares each setting with the sampler's own, so that an error can name the one that
//! differs.
//!
//! Version 2 added the weighted, mixture and token samplers, and the group sampler's `shuffle` and
//! `drop_last`. A state that needs none of those is still of version 1, so any release reads it.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Map, Value};

use super::groups::InputFingerprint;
use super::options::{BatchLayout, Order, SamplerOptions};
use crate::error::{Result, ensure, error};

pub(crate) const FIRST_VERSION: u64 = 1;
const NEWEST_VERSION: u64 = 2;
/// A state of ours has about 300 bytes.
const MAX_BYTES: usize = 4096;

type Field = (&'static str, Value);

/// Everything that decides an order.
pub(super) struct OrderSettings {
    sampler: &'static str,
    options: SamplerOptions,
    /// What the caller calls the array that `input` is of.
    input_name: &'static str,
    input: InputFingerprint,
    /// Whether the order is a global stream, whose states fit any world.
    is_stream: bool,
    /// What only this kind of sampler has.
    extra_fields: Vec<Field>,
    /// Settings that version 1 lacks, each with the value that a state without it stands for.
    later_fields: Vec<(Field, Value)>,
    /// Whether the order in force is the reference order.
    is_reference: AtomicBool,
}

impl OrderSettings {
    pub(super) fn new(
        sampler: &'static str,
        options: SamplerOptions,
        flags: InputFingerprint,
    ) -> Self {
        let is_reference = AtomicBool::new(options.order == Some(Order::Reference));
        Self {
            sampler,
            options,
            input_name: "flags",
            input: flags,
            is_stream: false,
            extra_fields: Vec::new(),
            later_fields: Vec::new(),
            is_reference,
        }
    }

    /// The settings of a global stream, whose one order is elastic.
    pub(super) fn of_stream(
        sampler: &'static str,
        options: SamplerOptions,
        input_name: &'static str,
        input: InputFingerprint,
    ) -> Self {
        let options = SamplerOptions { order: Some(Order::Elastic), ..options };
        Self { input_name, is_stream: true, ..Self::new(sampler, options, input) }
    }

    /// Adds a switch that a state has only if it is not `usual`.
    pub(super) fn with_later_field(mut self, name: &'static str, value: bool, usual: bool) -> Self {
        self.later_fields.push(((name, u8::from(value).into()), u8::from(usual).into()));
        self
    }

    pub(super) fn options(&self) -> SamplerOptions {
        self.options
    }

    pub(super) fn with_field(mut self, name: &'static str, value: impl Into<Value>) -> Self {
        self.extra_fields.push((name, value.into()));
        self
    }

    pub(super) fn copy(&self) -> Self {
        let is_reference = AtomicBool::new(self.order() == Order::Reference);
        let extra_fields = self.extra_fields.clone();
        Self { extra_fields, later_fields: self.later_fields.clone(), is_reference, ..*self }
    }

    pub(super) fn order(&self) -> Order {
        if self.is_reference.load(Ordering::Relaxed) { Order::Reference } else { Order::Elastic }
    }

    /// Puts in force an order that [`Self::restore`] gave.
    pub(super) fn set_order(&self, order: Order) {
        self.is_reference.store(order == Order::Reference, Ordering::Relaxed);
    }

    fn fields(&self, order: Order) -> Vec<Field> {
        let BatchLayout { batch_size, world_size, rank, global_batch } = self.options.layout;
        let mut fields: Vec<Field> = vec![
            ("sampler", self.sampler.into()),
            ("order", order.name().into()),
            ("samples", self.input.samples.into()),
            (self.input_name, format!("{:016x}", self.input.fingerprint).into()),
            ("seed", self.options.seed.into()),
        ];
        match order {
            Order::Elastic if self.is_stream => {}
            Order::Elastic => fields.push(("global_batch", global_batch.into())),
            Order::Reference => fields.extend([
                ("world_size", world_size.into()),
                ("batch_size", batch_size.into()),
                ("rank", rank.into()),
            ]),
        }
        fields.extend_from_slice(&self.extra_fields);
        fields
    }

    pub(super) fn save(&self, place: &[(&str, u64)]) -> String {
        let mut fields = self.fields(self.order());
        let mut version = if self.is_stream { NEWEST_VERSION } else { FIRST_VERSION };
        for (field, _) in self.later_fields.iter().filter(|((_, own), usual)| own != usual) {
            fields.push(field.clone());
            version = NEWEST_VERSION;
        }
        let settings = fields.iter().map(|(name, value)| format!(",\"{name}\":{value}"));
        let place = place.iter().map(|(name, value)| format!(",\"{name}\":{value}"));
        format!("{{\"version\":{version}{}}}", settings.chain(place).collect::<String>())
    }

    /// The state in `text` and its order, if it was saved with these settings.
    pub(super) fn restore(&self, text: &[u8]) -> Result<(SavedState, Order)> {
        let state = SavedState::parse(text)?;
        let order = self.options.order.unwrap_or_else(|| state.order());
        for (name, own) in &self.fields(order) {
            self.ensure_same(name, state.field(name)?, own)?;
        }
        for ((name, own), usual) in &self.later_fields {
            self.ensure_same(name, state.field(name).unwrap_or(usual), own)?;
        }
        Ok((state, order))
    }

    fn ensure_same(&self, name: &str, saved: &Value, own: &Value) -> Result<()> {
        let advice = match name {
            "samples" | "flags" if self.input_name == "flags" => {
                "the flags must group the samples as they did"
            }
            "world_size" | "batch_size" => "only the elastic order resumes on another world",
            "rank" => "in the reference order, each rank loads its own state",
            "global_batch" => "batch_size times world_size must stay the same",
            "epoch_samples" => "the option samples must stay the same",
            _ => "make the sampler as the saved one was made",
        };
        ensure!(
            saved == own,
            InvalidArgument,
            "the state's {name} is {saved}, but this sampler's is {own}; {advice}"
        );
        Ok(())
    }
}

pub(crate) struct SavedState(Map<String, Value>);

impl SavedState {
    pub(crate) fn parse(text: &[u8]) -> Result<Self> {
        let len = text.len();
        ensure!(
            len <= MAX_BYTES,
            BadFormat,
            "the state has {len} bytes, but a sampler's has at most {MAX_BYTES}"
        );
        let state = serde_json::from_slice(text)
            .map(Self)
            .map_err(|cause| error!(BadFormat, "the state is not a sampler's: {cause}"))?;
        let version = state.number("version")?;
        ensure!(
            (FIRST_VERSION..=NEWEST_VERSION).contains(&version),
            BadFormat,
            "the state's version is {version}, but this rowfeed reads only {FIRST_VERSION} to \
             {NEWEST_VERSION}; upgrade it"
        );
        Ok(state)
    }

    /// Elastic also stands for a missing or unknown order, which the check of the fields names.
    fn order(&self) -> Order {
        let is_reference = self.field("order").is_ok_and(|name| name == Order::Reference.name());
        if is_reference { Order::Reference } else { Order::Elastic }
    }

    pub(crate) fn field(&self, name: &str) -> Result<&Value> {
        let missing = || error!(BadFormat, "the state has no {name}, so no sampler saved it");
        self.0.get(name).ok_or_else(missing)
    }

    pub(crate) fn number(&self, name: &str) -> Result<u64> {
        let value = self.field(name)?;
        value.as_u64().ok_or_else(|| {
            error!(BadFormat, "the state's {name} is {value}, but must be an integer from 0")
        })
    }
}
