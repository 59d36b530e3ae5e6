//! Work that is queued but not yet run. Nothing runs until the host waits for it, and then only
//! what it depends on, so a missing wait always gives stale data.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Driver, Gpu};
use crate::error::*;

/// What a task does. A graph runs the same work many times, and work that waits for another
/// process gives `NOT_READY` until it is done.
pub(super) type Work = Arc<dyn Fn(&mut Driver) -> Result + Send + Sync>;
/// A task's number. They rise from 1, so 0 is a task that is always done.
pub(super) type TaskId = u64;

struct Task {
    gpu: Gpu,
    work: Work,
    after: Vec<TaskId>,
    polled: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    tasks: BTreeMap<TaskId, Task>,
    last: TaskId,
    /// What the last poll found unfinished, until more work is queued.
    awaited: Vec<TaskId>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.tasks.len()
    }

    pub fn push(&mut self, gpu: Gpu, work: Work, after: Vec<TaskId>) -> TaskId {
        self.awaited.clear();
        self.last += 1;
        self.tasks.insert(self.last, Task { gpu, work, after, polled: false });
        self.last
    }

    /// The unfinished tasks that these need, themselves included. Each comes after those that it
    /// needs, and otherwise the newest come first: the order that a missing wait likes least.
    fn needed(&self, mut goals: Vec<TaskId>) -> Vec<TaskId> {
        let mut order = Vec::new();
        let mut seen = BTreeSet::new();
        goals.sort_unstable();
        let mut stack: Vec<_> = goals.into_iter().map(|task_id| (task_id, false)).collect();
        while let Some((task_id, expanded)) = stack.pop() {
            if expanded {
                order.push(task_id);
            } else if let Some(task) = self.tasks.get(&task_id).filter(|_| seen.insert(task_id)) {
                stack.push((task_id, true));
                let mut after = task.after.clone();
                after.sort_unstable();
                stack.extend(after.into_iter().map(|task_id| (task_id, false)));
            }
        }
        order
    }
}

impl Driver {
    fn run(&mut self, task_id: TaskId) -> Result {
        let Some(task) = self.queue.tasks.remove(&task_id) else { return Ok(()) };
        (task.work)(self).map_err(|error| {
            if error.status == NOT_READY {
                self.queue.tasks.insert(task_id, task);
                return error;
            }
            self.controls.report(error.violation.unwrap_or_default());
            self.fault = Some(error.status);
            self.queue.tasks.clear();
            error.status.into()
        })
    }

    pub(super) fn finish(&mut self, goals: Vec<TaskId>) -> Result {
        self.controls.costs.call_has_waited = true;
        self.queue.needed(goals).into_iter().try_for_each(|task_id| {
            loop {
                match self.run(task_id) {
                    Err(error) if error.status == NOT_READY => std::thread::yield_now(),
                    outcome => return outcome,
                }
            }
        })
    }

    pub(super) fn finish_where(&mut self, wanted: impl Fn(Gpu) -> bool) -> Result {
        let tasks = self.queue.tasks.iter().filter(|(_, task)| wanted(task.gpu));
        self.finish(tasks.map(|(&task_id, _)| task_id).collect())?;
        match self.fault {
            Some(fault) => Err(fault.into()),
            None => Ok(()),
        }
    }

    /// A task is never ready at the first poll that concerns it, and is run at the second.
    pub(super) fn poll(&mut self, goals: Vec<TaskId>) -> Result {
        // A host that asks again and again, and queues nothing meanwhile, is waiting.
        let is_spinning = self.queue.awaited == goals;
        self.queue.awaited.clone_from(&goals);
        let mut ready = true;
        for task_id in self.queue.needed(goals) {
            // What a polled task needs was polled with it, so it has run by now.
            if self
                .queue
                .tasks
                .get_mut(&task_id)
                .is_some_and(|t| std::mem::replace(&mut t.polled, true))
            {
                self.run(task_id)?;
            } else {
                ready = false;
            }
        }
        if !ready {
            return Err(NOT_READY.into());
        }
        self.queue.awaited.clear();
        self.controls.costs.call_has_waited = is_spinning;
        Ok(())
    }
}
