//! Collects the best `k` rows for one query, from any number of threads.
//!
//! The rows are in a heap behind a lock. The cost of the worst of them is also in an atomic, so
//! most rows are turned away without the lock. The result does not depend on the order of the
//! offers.

use std::collections::BinaryHeap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::error::{Result, error};
use crate::host::fork::lock;
use crate::host::memory;
use crate::index::hnsw::OrderedCost;

pub(super) struct TopK {
    k: usize,
    /// The bits of a cost above which a row has no chance. It spares most offers the lock.
    limit: AtomicU32,
    heap: Mutex<BinaryHeap<(OrderedCost, i64)>>,
}

impl TopK {
    /// One for each of `queries`, which are offered at most `rows` rows. No offer allocates.
    pub(super) fn many(queries: usize, k: usize, rows: usize) -> Result<Vec<Self>> {
        let mut all = memory::with_capacity(queries, "the queries' results")?;
        for _ in 0..queries {
            let mut heap = BinaryHeap::new();
            if heap.try_reserve_exact(k.min(rows)).is_err() {
                // The message needs memory too.
                drop(all);
                return Err(error!(
                    OutOfMemory,
                    "cannot allocate {k} results for {queries} queries"
                ));
            }
            all.push(Self { k, limit: f32::MAX.to_bits().into(), heap: Mutex::new(heap) });
        }
        Ok(all)
    }

    pub(super) fn limit(&self) -> f32 {
        f32::from_bits(self.limit.load(Relaxed))
    }

    /// Offers rows with these costs. A cost that is NaN or infinitely bad is never taken.
    pub(super) fn offer(&self, costs: &[f32], id: impl Fn(usize) -> i64) {
        const GROUP: usize = 16;
        let mut limit = self.limit();
        let mut locked = None;
        for (group, costs) in costs.chunks(GROUP).enumerate() {
            if !costs.iter().fold(false, |any, &cost| any | (cost <= limit)) {
                continue;
            }
            let heap = locked.get_or_insert_with(|| lock(&self.heap));
            for (row, &cost) in (group * GROUP..).zip(costs) {
                if cost <= limit {
                    let entry = (OrderedCost::new(cost), id(row));
                    if heap.len() < self.k {
                        heap.push(entry);
                    } else if let Some(mut worst) = heap.peek_mut().filter(|worst| entry < **worst)
                    {
                        *worst = entry;
                    }
                    if let Some(worst) = heap.peek().filter(|_| heap.len() == self.k) {
                        limit = worst.0.get();
                    }
                }
            }
        }
        if locked.is_some() {
            self.limit.store(limit.to_bits(), Relaxed);
        }
    }

    /// Takes out the ids, in no particular order.
    pub(super) fn take_ids(&self) -> impl Iterator<Item = i64> + use<> {
        std::mem::take(&mut *lock(&self.heap)).into_iter().map(|(_, id)| id)
    }

    /// Takes out the costs and ids, best first, with ties to the lowest id.
    pub(super) fn take(&self) -> impl Iterator<Item = (f32, i64)> + use<> {
        let mut entries = std::mem::take(&mut *lock(&self.heap)).into_vec();
        entries.sort_unstable();
        entries.into_iter().map(|(cost, id)| (cost.get(), id))
    }
}
