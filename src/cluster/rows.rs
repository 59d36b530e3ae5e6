//! One rank's rows, read as `f32`, and their place among the rows of all ranks.

use std::ops::Range;
use std::sync::Arc;

use once_cell::race::OnceBox;
use serde::{Deserialize, Serialize};

use super::weights::{self, Scale};
use super::{gpu, input};
use crate::array::Array;
use crate::comm::Communicator;
use crate::cuda::Gpu;
use crate::distance::{self, Span};
use crate::error::{Result, ensure};
use crate::host::{interrupt, memory, parallel};
use crate::random::{Shuffle, Stream};
use crate::simd::InstructionSet;
use crate::table::Tensor;

/// The binary places that exact sums must cover.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Spans {
    /// Of weight times value.
    pub(super) terms: Span,
    pub(super) weights: Span,
}

impl Spans {
    const EMPTY: Self = Self { terms: Span::EMPTY, weights: Span::EMPTY };

    fn join(self, other: Self) -> Self {
        Self { terms: self.terms.join(other.terms), weights: self.weights.join(other.weights) }
    }
}

pub(super) struct Rows {
    pub(super) tensor: Tensor,
    /// The tensor's rows that are in use, ascending, unless all are.
    pub(super) sample: Option<Vec<usize>>,
    /// Each is the caller's times `scale`.
    pub(super) weights: Option<Arc<Vec<f32>>>,
    pub(super) scale: Scale,
    /// Empty, or all the rows in use, end to end: see [`Self::gather`].
    pub(super) gathered: Vec<f32>,
    /// Those that work on the rows; none for the CPU.
    pub(super) gpus: Vec<&'static Gpu>,
    /// Made at first need.
    placement: OnceBox<gpu::Placement>,
    pub(super) set: InstructionSet,
    pub(super) dim: usize,
    pub(super) len: usize,
    /// The global number of this rank's row 0.
    pub(super) first: usize,
    /// Over all ranks, like `spans`.
    pub(super) total: usize,
    pub(super) spans: Spans,
}

impl Rows {
    /// Collective. Reads every row once, to check it.
    pub(super) fn new(
        tensor: Tensor,
        weights: Option<&Array>,
        devices: &[i32],
        comm: &dyn Communicator,
    ) -> Result<Self> {
        let mut rows = comm.agree(Self::local(tensor, devices))?;
        comm.ensure_same(&[("the number of columns", &rows.dim)])?;
        if let Some((weights, scale)) = weights::read(rows.set, weights, rows.len, comm)? {
            rows.weights = Some(Arc::new(weights));
            rows.scale = scale;
        }
        rows.spans = comm.share(rows.survey())?.into_iter().fold(Spans::EMPTY, Spans::join);
        rows.take_place(comm)?;
        Ok(rows)
    }

    /// One rank's rows, with no weights, before any has been checked.
    pub(super) fn local(tensor: Tensor, devices: &[i32]) -> Result<Self> {
        tensor.ensure_unchanged()?;
        let set = InstructionSet::chosen()?;
        let dim = input::columns(tensor.dtype(), tensor.shape())?;
        let len = tensor.len();
        let gpus = gpu::choose(&tensor, devices)?;
        Ok(Self {
            tensor,
            sample: None,
            weights: None,
            scale: Scale::NONE,
            gathered: Vec::new(),
            gpus,
            placement: OnceBox::new(),
            set,
            dim,
            len,
            first: 0,
            total: len,
            spans: Spans::EMPTY,
        })
    }

    fn take_place(&mut self, comm: &dyn Communicator) -> Result<()> {
        let lens = comm.share(Ok(self.len))?;
        (self.first, self.total) = (lens[..comm.rank()].iter().sum(), lens.iter().sum());
        Ok(())
    }

    /// Only for rows that have GPUs.
    pub(super) fn placement(&self) -> Result<&gpu::Placement> {
        self.placement.get_or_try_init(|| gpu::Placement::new(self, true).map(Box::new))
    }

    fn survey(&self) -> Result<Spans> {
        if self.tensor.has_gpu_shards() && !self.gpus.is_empty() {
            let weights = self.weights.as_ref().map(|all| distance::span(self.set, all, 1.0));
            return Ok(Spans { terms: gpu::survey(self)?, weights: weights.unwrap_or(Span::ONE) });
        }
        let start = || Ok((Spans::EMPTY, self.buffer()?));
        let parts =
            parallel::fold(parallel::ranges(self.len, self.block()), start, |state, range| {
                let values = self.read(range.clone(), &mut state.1)?;
                state.0 = state.0.join(self.check(range.start, values)?);
                Ok(())
            })?;
        Ok(parts.into_iter().map(|part| part.0).fold(Spans::EMPTY, Spans::join))
    }

    /// Checks the `values` of rows from `first` on.
    fn check(&self, first: usize, values: &[f32]) -> Result<Spans> {
        let Self { set, dim, .. } = *self;
        let span = distance::span(set, values, 1.0);
        if !span.is_within(distance::value_limit(dim))
            && let Some(at) = input::first_refused(values, dim)
        {
            let place = [self.stored(first + at / dim), at % dim];
            return Err(input::refusal("rows", place, values[at], dim));
        }
        if self.weights.is_none() {
            return Ok(Spans { terms: span, weights: Span::ONE });
        }
        let each = values.chunks(dim).zip(first..).map(|(row, i)| Spans {
            terms: distance::span(set, row, self.weight(i)),
            weights: distance::span(set, &[self.weight(i)], 1.0),
        });
        Ok(each.fold(Spans::EMPTY, Spans::join))
    }

    /// Borrowed rows can be overwritten. Fails if that would make labels, or sums, wrong.
    pub(super) fn recheck(&self, first: usize, values: &[f32], summed: bool) -> Result<()> {
        self.ensure_covered(self.check(first, values)?.terms, summed)
    }

    /// [`Self::recheck`] for rows that have passed their check, with these `terms`.
    pub(super) fn ensure_covered(&self, terms: Span, summed: bool) -> Result<()> {
        ensure!(
            !summed || self.spans.terms.join(terms) == self.spans.terms,
            InvalidArgument,
            "the rows have changed since the assigner was made; make a new one"
        );
        Ok(())
    }

    /// Collective. `count` of all ranks' rows, each as likely as any other, in their order.
    pub(super) fn sampled(
        &self,
        comm: &dyn Communicator,
        stream: Stream,
        count: usize,
    ) -> Result<Self> {
        let shuffle = Shuffle::new(stream, self.total);
        let choose = || {
            let mut words: Vec<u64> = memory::zeroed(self.len.div_ceil(64), "the sample")?;
            let tasks = words.chunks_mut(256).zip(parallel::ranges(self.len, 256 * 64));
            parallel::for_each(tasks, |(words, range)| {
                for (bit, i) in range.enumerate() {
                    words[bit / 64] |= u64::from(shuffle.at(self.first + i) < count) << (bit % 64);
                }
                Ok(())
            })?;
            let kept = words.iter().map(|word| word.count_ones() as usize).sum();
            let mut sample = memory::zeroed(kept, "the sample")?;
            let mut slots = sample.iter_mut();
            for i in 0..self.len {
                interrupt::check_at(i)?;
                if words[i / 64] >> (i % 64) & 1 == 1 {
                    *slots.next().expect("the bits were counted") = self.stored(i);
                }
            }
            Ok(sample)
        };
        self.view(comm, choose())
    }

    /// Collective. The rows with these local numbers, which ascend.
    pub(super) fn subset(&self, comm: &dyn Communicator, members: &[usize]) -> Result<Self> {
        self.view(comm, self.stored_list(members.iter().copied()))
    }

    /// The same rows. What it copies to a GPU is freed with it.
    pub(super) fn alias(&self) -> Result<Self> {
        let sample = self.sample.as_ref().map(|_| self.stored_list(0..self.len));
        Ok(self.with(sample.transpose()?))
    }

    fn stored_list(&self, rows: impl ExactSizeIterator<Item = usize>) -> Result<Vec<usize>> {
        memory::collect(rows.map(|i| self.stored(i)), "a list of rows")
    }

    fn view(&self, comm: &dyn Communicator, sample: Result<Vec<usize>>) -> Result<Self> {
        let mut rows = self.with(Some(comm.agree(sample)?));
        rows.take_place(comm)?;
        Ok(rows)
    }

    fn with(&self, sample: Option<Vec<usize>>) -> Self {
        Self {
            tensor: self.tensor.clone(),
            len: sample.as_ref().map_or(self.len, Vec::len),
            sample,
            weights: self.weights.clone(),
            gathered: Vec::new(),
            gpus: self.gpus.clone(),
            placement: OnceBox::new(),
            ..*self
        }
    }

    /// Copies scattered rows together, into `room` if that is large enough, so that later passes
    /// stream through them.
    pub(super) fn gather(&mut self, mut room: Vec<f32>) -> Result<()> {
        if room.len() < self.len * self.dim {
            drop(room);
            room = memory::zeroed(self.len * self.dim, "a group's rows")?;
        }
        let block = self.block();
        for (range, out) in parallel::ranges(self.len, block).zip(room.chunks_mut(block * self.dim))
        {
            interrupt::check()?;
            self.copy_range(range, out)?;
        }
        self.gathered = room;
        Ok(())
    }

    /// Collective. Row `i` of `out` becomes, on every rank, the row with global number `row_at(i)`.
    pub(super) fn fetch(
        &self,
        comm: &dyn Communicator,
        row_at: impl Fn(usize) -> usize + Sync,
        out: &mut [f32],
    ) -> Result<()> {
        let block = self.block();
        let tasks = out.chunks_mut(block * self.dim).enumerate();
        let copy = |(number, out): (usize, &mut [f32])| {
            let own = |position| row_at(position).checked_sub(self.first).filter(|&i| i < self.len);
            out.fill(0.0);
            let all = (number * block..).zip(out.chunks_mut(self.dim));
            self.copy_each(all.filter_map(|(position, out)| Some((own(position)?, out))))
        };
        comm.agree(self.tensor.while_unchanged(|| parallel::for_each(tasks, copy)))?;
        comm.merge(out)
    }

    /// Runs a pass over the rows, which fails if a file that it reads has been rewritten.
    pub(super) fn while_unchanged<T>(&self, pass: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.gathered.is_empty() { self.tensor.while_unchanged(pass) } else { pass() }
    }

    /// The rows in a task that only streams through them.
    pub(super) fn block(&self) -> usize {
        (1usize << 15).div_ceil(self.dim)
    }

    /// Room for [`Self::block`] rows.
    pub(super) fn buffer(&self) -> Result<Vec<f32>> {
        memory::zeroed(self.block() * self.dim, "a block of rows")
    }

    /// The rows of `range`, in place if they are stored so, and otherwise in `buffer`.
    pub(super) fn read<'a>(
        &'a self,
        range: Range<usize>,
        buffer: &'a mut [f32],
    ) -> Result<&'a [f32]> {
        if !self.gathered.is_empty() {
            return Ok(&self.gathered[range.start * self.dim..range.end * self.dim]);
        }
        if self.sample.is_none() {
            return self.tensor.block_f32(range, buffer);
        }
        let buffer = &mut buffer[..range.len() * self.dim];
        self.copy_range(range, buffer)?;
        Ok(buffer)
    }

    fn copy_range(&self, range: Range<usize>, out: &mut [f32]) -> Result<()> {
        let out = &mut out[..range.len() * self.dim];
        match &self.sample {
            Some(sample) => self.tensor.read_f32(&sample[range], out),
            None => self.tensor.read_f32(&memory::collect(range, "a block of rows")?, out),
        }
    }

    /// Where the rows of `range` are stored, if that is one stretch of memory; otherwise nothing.
    pub(super) fn bytes(&self, range: Range<usize>) -> &[u8] {
        self.tensor.in_place(range).filter(|_| self.sample.is_none()).unwrap_or_default()
    }

    /// Copies each numbered row to its place. Rows on a GPU cost one round trip for all.
    pub(super) fn copy_each<'a>(
        &self,
        wanted: impl Iterator<Item = (usize, &'a mut [f32])>,
    ) -> Result<()> {
        let wanted = memory::collect(wanted, "a block of rows")?;
        let numbers = self.stored_list(wanted.iter().map(|&(i, _)| i))?;
        let mut values = memory::zeroed(numbers.len() * self.dim, "a block of rows")?;
        self.tensor.read_f32(&numbers, &mut values)?;
        for (row, (_, out)) in values.chunks(self.dim).zip(wanted) {
            out.copy_from_slice(row);
        }
        Ok(())
    }

    pub(super) fn weight(&self, i: usize) -> f32 {
        self.weights.as_ref().map_or(1.0, |weights| weights[self.stored(i)])
    }

    /// How many rows are stored before the tensor's row `stored`.
    pub(super) fn before(&self, stored: usize) -> usize {
        self.sample.as_ref().map_or(stored, |sample| sample.partition_point(|&row| row < stored))
    }

    /// Where row `i` is in the tensor.
    pub(super) fn stored(&self, i: usize) -> usize {
        self.sample.as_ref().map_or(i, |sample| sample[i])
    }
}
