//! A Lloyd iteration under a cap, and the labels that a capped fit ends with.
//!
//! The engine's sums are those of the nearest centroids. They are exact, so moving the rows that
//! the auction has relabelled gives the sums of the capped labels.

use super::auction::Problem;
use crate::cluster::cpu::CpuOdds;
use crate::cluster::dataset::Dataset;
use crate::cluster::engine::Engine;
use crate::cluster::labelling::Labelling;
use crate::cluster::odds::Odds;
use crate::cluster::sums::CentroidSums;
use crate::cluster::updater::{MeanRule, Update, Updater};
use crate::comm::Communicator;
use crate::distance::CostMetric;
use crate::error::Result;
use crate::host::{interrupt, memory};

/// Collective. The labels of this rank's rows, with at most `cap` rows of all ranks in a cluster.
pub(in crate::cluster) fn label_rows(
    rows: &Dataset,
    comm: &dyn Communicator,
    metric: CostMetric,
    cap: usize,
    centroids: &[f32],
) -> Result<Labelling> {
    let nearest = || {
        let mut labelling = Labelling::zeroed(rows.len)?;
        let mut engine = rows.engine(metric, centroids.len() / rows.dim, false, 0)?;
        rows.while_unchanged(|| engine.assign(centroids, Some(&mut labelling.distances)))?;
        labelling.labels.copy_from_slice(engine.labels()?);
        Ok(labelling)
    };
    let mut labelling = comm.agree(nearest())?;
    Problem { rows, comm, metric, cap }.solve(centroids, &mut labelling)?;
    comm.agree(rows.table.ensure_unchanged())?;
    Ok(labelling)
}

pub(in crate::cluster) struct CappedUpdater<'a> {
    problem: Problem<'a>,
    rule: MeanRule,
    engine: Box<dyn Engine + 'a>,
    /// These two are of the last update.
    labelling: Labelling,
    sums: CentroidSums,
}

impl<'a> CappedUpdater<'a> {
    /// The arguments but `cap` are those of `Dataset::updater`. Not collective.
    pub(in crate::cluster) fn new(
        rows: &'a Dataset,
        comm: &'a dyn Communicator,
        metric: CostMetric,
        k: usize,
        cap: usize,
        rule: MeanRule,
        spare: usize,
    ) -> Result<Self> {
        Ok(Self {
            problem: Problem { rows, comm, metric, cap },
            rule,
            engine: rows.engine(metric, k, true, spare)?,
            labelling: Labelling::zeroed(rows.len)?,
            sums: CentroidSums::new(rows, k)?,
        })
    }

    fn label_by_nearest(&mut self, centroids: &[f32]) -> Result<()> {
        let Self { problem, engine, labelling, sums, .. } = self;
        let distances = Some(&mut labelling.distances[..]);
        let nearest = problem.rows.while_unchanged(|| engine.assign(centroids, distances))?;
        sums.centroids.copy_from_slice(&nearest.centroids);
        labelling.labels.copy_from_slice(engine.labels()?);
        Ok(())
    }

    /// Makes the sums those of the labels that the auction has left.
    fn correct_sums(&mut self) -> Result<()> {
        let Self { problem: Problem { rows, .. }, engine, labelling, sums, .. } = self;
        let format = sums.format;
        let nearest = engine.labels()?;
        let moved = (0..rows.len).filter(|&i| nearest[i] != labelling.labels[i]);
        let moved = memory::collect(moved, "a list of rows")?;
        let mut buffer = rows.buffer()?;
        for moved in moved.chunks(rows.block_rows()) {
            interrupt::check()?;
            let values = &mut buffer[..moved.len() * rows.dim];
            rows.copy(moved.iter().copied(), values)?;
            for (&i, row) in moved.iter().zip(values.chunks(rows.dim)) {
                let weight = rows.weight(i);
                for (label, weight) in [(nearest[i], -weight), (labelling.labels[i], weight)] {
                    format.add(row, weight, &mut sums.centroids[label as usize * format.width()..]);
                }
            }
        }
        let cost = |(i, &distance)| f64::from(rows.weight(i)) * f64::from(distance);
        sums.objective.fill(0);
        let costs = labelling.distances.iter().enumerate().map(cost);
        format.objective.add_costs(costs, &mut sums.objective);
        rows.table.ensure_unchanged()
    }
}

impl Updater for CappedUpdater<'_> {
    fn update(&mut self, centroids: &mut [f32]) -> Result<Update> {
        let Problem { rows, comm, .. } = self.problem;
        comm.agree(self.label_by_nearest(centroids))?;
        self.problem.solve(centroids, &mut self.labelling)?;
        let weights = memory::zeroed(centroids.len() / rows.dim, "the clusters' weights");
        let weights = comm.agree(self.correct_sums().and(weights))?;
        self.rule.move_centroids(&self.sums, comm, centroids, weights)
    }

    fn download(&mut self, _: &mut [f32]) -> Result<()> {
        Ok(())
    }

    fn agree_soon(&mut self, outcome: Result<()>) -> Result<()> {
        self.problem.comm.agree(outcome)
    }

    fn engine(&self) -> &dyn Engine {
        &*self.engine
    }

    /// By the capped labels, so that an empty cluster goes where rows have been turned away.
    fn odds(&self, spherical: bool, centroids: &[f32]) -> Result<Box<dyn Odds + '_>> {
        let mut odds = CpuOdds::new(self.problem.rows, spherical, f32::MAX)?;
        odds.lower_by_labels(centroids, Some(&self.labelling.labels))?;
        Ok(Box::new(odds))
    }
}
