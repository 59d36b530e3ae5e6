//! Adds rows: encodes the blocks of one add that the work folder lacks.
//!
//! The rows are cut into blocks of `block_rows`. Ranks take the missing blocks in turn, and save
//! each as a sorted run. A manifest of the rows and ids keeps a rerun from mixing in other ones.

use std::borrow::Cow;
use std::ops::Range;

use super::context::BuildContext;
use super::encode::BlockEncoder;
use super::fingerprint::Fingerprint;
use super::input::{self, FloatRows};
use super::manifest::StageManifest;
use super::record::RecordKey;
use super::sorted_run::{self, MAX_ROWS, RunHeader};
use super::source::{self, AddSource};
use super::spot_check::{self, SpotCheck};
use super::stage::BuildStage;
use crate::array::Array;
use crate::error::{Result, ensure, error};
use crate::host::{interrupt, memory, parallel};
use crate::index::model::Model;
use crate::table::Tensor;

/// A block without ids, and one with them, if there is any.
type IdPresence = [Option<usize>; 2];

/// One call that adds rows, and the blocks into which it cuts them.
#[derive(Clone, Copy)]
pub(super) struct AddCall {
    /// Its number among the builder's adds.
    pub(super) number: usize,
    /// The rows in the index before it.
    pub(super) first: usize,
    pub(super) block_rows: usize,
    pub(super) count: usize,
    /// Whether its ids are the user's, and not row numbers.
    pub(super) has_given_ids: bool,
    pub(super) key: RecordKey,
    /// The key of its spot checks. Unlike `key`, it is the same once the base index holds the add.
    pub(super) rows_key: RecordKey,
}

impl AddCall {
    pub(super) fn blocks(&self) -> usize {
        self.count.div_ceil(self.block_rows)
    }

    fn range(&self, block: usize) -> Range<usize> {
        block * self.block_rows..self.count.min((block + 1) * self.block_rows)
    }

    pub(super) fn block(&self, block: usize) -> (String, RecordKey) {
        (format!("add-{}-block-{block:06}", self.number), self.key.with(block))
    }

    /// Collective. Encodes the blocks that the work folder lacks, and returns the finished add.
    ///
    /// `self` comes without a count, and with the model's key. The build's first `held` adds are in
    /// the base index, and are only compared. `ensure_free` fails if an id in a range is in use.
    pub(super) fn run(
        mut self,
        context: &BuildContext,
        model: &Model,
        source: &AddSource,
        ids: Option<&Array>,
        held: usize,
        ensure_free: &dyn Fn(Range<usize>) -> Result<()>,
    ) -> Result<Self> {
        let comm = context.comm;
        self.count = source.count();
        let table = if let AddSource::Table { rows, .. } = source { Some(rows) } else { None };
        let prepare = || {
            let ids = self.check(ids)?;
            let encoder = BlockEncoder::new(context.set, model, context.gpus(table)?)?;
            Ok((ids, encoder))
        };
        let (ids, encoder) = comm.agree(prepare())?;
        comm.ensure_same(&[("having a table", &table.is_some()), ("having ids", &ids.is_some())])?;
        let manifest = self.manifest(context, source, ids.as_deref(), model.dim)?;
        self.rows_key = manifest.key(self.key);
        self.key = manifest.key(self.key.with(self.first));
        if self.number < held {
            return self.compare(context, model, source, &manifest, held);
        }
        // An add that has not finished a block has nothing to lose.
        let binding = comm.rank() == 0 && context.folder.has_any(&format!("{}-", self.name()));
        comm.agree(context.folder.save_manifest(&self.name(), &manifest, binding))?;

        let (missing, mut seen) = self.missing(context)?;
        let finished = (0..self.blocks()).filter(|block| missing.binary_search(block).is_err());
        self.spot_check(context, source, model.dim, finished, self.blocks() - missing.len())?;
        let ensure_free = || ensure_free(self.first..self.first + self.count);
        let [without_ids, _] = seen;
        comm.agree(if without_ids.is_some() { ensure_free() } else { Ok(()) })?;
        let mut done = self.count - missing.iter().map(|&b| self.range(b).len()).sum::<usize>();
        context.with_heartbeats(BuildStage::Add, &mut done, self.count, |heartbeat| {
            for &block in missing.iter().skip(comm.rank()).step_by(comm.size()) {
                interrupt::check()?;
                let range = self.range(block);
                let (rows, own_ids) =
                    source::read(context.set, source, range.clone(), range.len(), model.dim)?;
                ensure!(
                    own_ids.is_none() || ids.is_none(),
                    InvalidArgument,
                    "read_block gave ids, but so did the call; leave out either"
                );
                let ids = own_ids.as_deref().or(ids.as_ref().map(|ids| &ids[range.clone()]));
                self.note(&mut seen, block, ids.is_some())?;
                if ids.is_none() {
                    ensure_free()?;
                }
                if table.is_none() {
                    let name = spot_check::name(self.number, block);
                    let file = context.folder.record_file(&name, self.rows_key.with(block));
                    let values = FloatRows::of(rows.clone(), None)?;
                    SpotCheck::save(&file, values.values(), own_ids.as_deref(), model.dim)?;
                }
                self.write_block(context, &encoder, block, rows, ids)?;
                heartbeat(range.len())?;
            }
            Ok(())
        })?;
        let [_, with_ids] = self.join(comm.share(Ok(seen))?)?;
        self.has_given_ids = with_ids.is_some();
        Ok(self)
    }

    /// The name of its manifest, with which the names of its blocks start.
    fn name(&self) -> String {
        format!("add-{}", self.number)
    }

    /// Collective. Names what is added. On the way it checks a table that has not been checked yet.
    fn manifest(
        &self,
        context: &BuildContext,
        source: &AddSource,
        ids: Option<&[i64]>,
        dim: usize,
    ) -> Result<StageManifest> {
        let of_rows = match source {
            AddSource::Table { checked: Some(fingerprint), .. } => format!("{fingerprint:?}"),
            AddSource::Table { rows, .. } => {
                format!("{:?}", input::check_table(context, rows, dim)?)
            }
            AddSource::Callback { fingerprint: Some(text), .. } => format!("{text:?}"),
            AddSource::Callback { .. } => "none".into(),
        };
        let of_ids = match ids {
            Some(ids) => {
                format!("{:?}", Fingerprint::of_bytes(context, "ids", bytemuck::cast_slice(ids))?)
            }
            None => "none".into(),
        };
        StageManifest::new(
            context.comm,
            &[
                (&format!("the number of rows in add {}", self.number + 1), &self.count),
                ("the fingerprint of the added rows", &format_args!("{of_rows}")),
                ("the fingerprint of their ids", &format_args!("{of_ids}")),
                ("block_rows", &self.block_rows),
            ],
        )
    }

    /// Encodes the `rows` of a block, and saves them in the work folder.
    fn write_block(
        &self,
        context: &BuildContext,
        encoder: &BlockEncoder,
        block: usize,
        rows: Tensor,
        ids: Option<&[i64]>,
    ) -> Result<()> {
        rows.ensure_unchanged()?;
        let start = self.range(block).start;
        let encoded = encoder.encode(rows.clone(), &|row| start + row)?;
        let (name, key) = self.block(block);
        let file = context.folder.record_file(&name, key);
        let writer = sorted_run::write_block(&file, &encoded, ids, self.first + start)?;
        // Flat codes are the table's own bytes, and have only now been read.
        rows.ensure_unchanged()?;
        writer.commit()
    }

    /// Collective. Asks a callback again for the first rows of some of its `count` finished blocks,
    /// the first and the last among them. Returns whether there was anything to compare.
    fn spot_check(
        &self,
        context: &BuildContext,
        source: &AddSource,
        dim: usize,
        finished: impl Iterator<Item = usize>,
        count: usize,
    ) -> Result<bool> {
        let AddSource::Callback { .. } = source else { return Ok(false) };
        let step = count.div_ceil(spot_check::BLOCKS - 1);
        let chosen = finished.enumerate().filter(|(i, _)| i % step == 0 || i + 1 == count);
        let mut compared = false;
        let compare = |(_, block): (usize, usize)| {
            let whole = self.range(block);
            let range = whole.start..whole.end.min(whole.start + spot_check::ROWS);
            let name = spot_check::name(self.number, block);
            let key = self.rows_key.with(block);
            let Some(saved) = SpotCheck::load(&context.folder, &name, key, range.len(), dim)?
            else {
                return Ok(());
            };
            let (rows, ids) = source::read(context.set, source, range, whole.len(), dim)?;
            let rows = FloatRows::of(rows, None)?;
            compared = true;
            saved.compare(&context.folder, whole.start, rows.values(), ids.as_deref(), dim)
        };
        let outcome = chosen.filter(|_| context.comm.rank() == 0).try_for_each(compare);
        Ok(context.comm.share(outcome.map(|()| compared))?[0])
    }

    /// Collective. Fails unless this is the add that the base index holds.
    fn compare(
        self,
        context: &BuildContext,
        model: &Model,
        source: &AddSource,
        manifest: &StageManifest,
        held: usize,
    ) -> Result<Self> {
        let is_there = context.comm.agree(context.folder.compare(&self.name(), manifest))?;
        let compared =
            self.spot_check(context, source, model.dim, 0..self.blocks(), self.blocks())?;
        let check = || {
            // With nothing to compare and nothing to resume, this may well be the next job's add.
            let unknown = matches!(source, AddSource::Callback { fingerprint: None, .. })
                && !compared
                && context.folder.manifest(&format!("add-{held}"))?.is_none();
            ensure!(
                is_there && !unknown,
                InvalidArgument,
                "the index file already holds add {} of this work folder, and nothing tells whether \
                 these are the same rows; if so leave out the call, and if not use another folder",
                self.number + 1
            );
            Ok(self)
        };
        context.comm.agree(check())
    }

    /// Fails once one block has ids and another has none.
    fn note(&self, seen: &mut IdPresence, block: usize, has_ids: bool) -> Result<()> {
        seen[usize::from(has_ids)].get_or_insert(block);
        let [Some(without), Some(with)] = seen.map(|block| block.map(|block| self.range(block)))
        else {
            return Ok(());
        };
        Err(error!(
            InvalidArgument,
            "read_block gave ids for rows {with:?}, but none for rows {without:?}, in this run or \
             an earlier one; give them for all or for none, in another work folder if need be"
        ))
    }

    fn join(&self, each: impl IntoIterator<Item = IdPresence>) -> Result<IdPresence> {
        let mut all = IdPresence::default();
        for (block, has_ids) in
            each.into_iter().flat_map(|seen| seen.into_iter().zip([false, true]))
        {
            if let Some(block) = block {
                self.note(&mut all, block, has_ids)?;
            }
        }
        Ok(all)
    }

    fn check<'a>(&self, ids: Option<&Array<'a>>) -> Result<Option<Cow<'a, [i64]>>> {
        let Self { first, count, .. } = *self;
        ensure!(
            first.saturating_add(count) <= MAX_ROWS,
            InvalidArgument,
            "the index has {first} rows and would get {count} more, but the limit is {MAX_ROWS}"
        );
        ids.map(|ids| input::ids(ids, 0, count)).transpose()
    }

    /// Collective. The blocks that are absent or damaged. Ranks share the reading of the others.
    fn missing(&self, context: &BuildContext) -> Result<(Vec<usize>, IdPresence)> {
        let own = context.part(self.blocks());
        let folder = &context.folder;
        let local = || {
            let mut found = memory::zeroed::<[bool; 2]>(own.len(), "a list of blocks")?;
            parallel::for_each(own.clone().zip(&mut found), |(block, found)| {
                let (name, key) = self.block(block);
                if let Some(header) = folder.load(&name, key, RunHeader::of)? {
                    found[usize::from(header.given_ids != 0)] = true;
                }
                Ok(())
            })?;
            let those =
                |kind| own.clone().zip(&found).filter(move |it| *it.1 == kind).map(|it| it.0);
            let seen = [those([true, false]).next(), those([false, true]).next()];
            Ok((memory::collect(those([false, false]), "a list of blocks")?, seen))
        };
        let (missing, seen): (Vec<_>, Vec<_>) = context.comm.share(local())?.into_iter().unzip();
        let missing = memory::collect(missing.into_iter().flatten(), "a list of blocks");
        Ok((context.comm.agree(missing)?, self.join(seen)?))
    }
}
