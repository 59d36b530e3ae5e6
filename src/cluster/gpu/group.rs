//! The GPUs of one rank at work on one job, and the sums and copies between them.
//!
//! The first GPU is the *lead*. It adds up the others' arrays and sends them results, all on its
//! own main stream. Events keep the GPUs in order, so the host never has to wait in between.

use std::thread;
use std::time::{Duration, Instant};

use super::arguments::{self, AddArgs, ClusterKernel};
use super::workspace::Workspace;
use crate::cuda::{DeviceMemory, Stream};
use crate::error::Result;
use crate::host::{interrupt, parallel};

/// The most words that come to the lead from another GPU at a time.
const INBOX_WORDS: usize = 4 << 20;
/// A wait spins for this long, as one in the driver does, and then naps between its polls.
const SPIN: Duration = Duration::from_millis(100);
const NAP: Duration = Duration::from_millis(1);

/// `A` has the addresses of one GPU's arrays.
pub(super) struct GpuGroup<A> {
    /// The lead is dropped first, which waits for its copies from and to the others.
    pub(super) members: Vec<(Workspace, A)>,
    /// On the lead, if there are others.
    inbox: Option<DeviceMemory>,
}

impl<A> GpuGroup<A> {
    /// Its longest sum has `words` words. Without any, the GPUs do not reach each other.
    pub(super) fn new(
        members: impl Iterator<Item = Result<(Workspace, A)>>,
        words: usize,
    ) -> Result<Self> {
        let mut group = Self { members: members.collect::<Result<_>>()?, inbox: None };
        if group.members.len() > 1 && words > 0 {
            let lead = group.lead().0.enter()?;
            for (other, _) in group.others() {
                lead.enable_peer_access(other.gpu)?;
                other.enter()?.enable_peer_access(lead.gpu)?;
            }
            group.inbox = Some(lead.allocate(8 * words.min(INBOX_WORDS), "other GPUs' sums")?);
        }
        Ok(group)
    }

    pub(super) fn lead(&self) -> &(Workspace, A) {
        &self.members[0]
    }

    fn others(&self) -> &[(Workspace, A)] {
        &self.members[1..]
    }

    /// Makes the lead's later work wait for all that the others have queued.
    fn converge(&self) -> Result<()> {
        self.others().iter().try_for_each(|(other, _)| self.lead().0.follow(other))
    }

    /// Queues the sum of the `words` that each GPU has at `from` into `totals`, which is on the
    /// lead. That may be the lead's own `from`.
    pub(super) fn add_up(&self, from: impl Fn(&A) -> u64, words: usize, totals: u64) -> Result<()> {
        self.converge()?;
        let (lead, arrays) = self.lead();
        let context = lead.enter()?;
        if totals != from(arrays) {
            context.copy(totals, from(arrays), 8 * words, lead.stream())?;
        }
        for (other, arrays) in self.others() {
            let inbox = self.inbox.as_ref().expect("the group was made for sums");
            for piece in parallel::ranges(words, inbox.len / 8) {
                let offset = 8 * piece.start as u64;
                let source = (&**other.gpu, from(arrays) + offset);
                let target = (&**lead.gpu, inbox.address);
                context.copy_between(target, source, 8 * piece.len(), lead.stream())?;
                self.add(totals + offset, inbox.address, piece.len())?;
            }
        }
        Ok(())
    }

    /// Queues the addition of `words` at `parts` to those at `totals`. Both are on the lead.
    pub(super) fn add(&self, totals: u64, parts: u64, words: usize) -> Result<()> {
        let lead = &self.lead().0;
        let context = lead.enter()?;
        let args = AddArgs { totals, parts, count: words as u64 };
        let blocks = arguments::blocks_by_thread(&context, words);
        context.launch(ClusterKernel::Add.kernel(), blocks, &args, lead.stream())
    }

    /// Queues a copy of the `bytes` that the lead has at `array` to the same array of each other
    /// GPU.
    pub(super) fn broadcast(&self, array: impl Fn(&A) -> u64, bytes: usize) -> Result<()> {
        self.converge()?;
        let (lead, own) = self.lead();
        for (other, arrays) in self.others() {
            let source = (&**lead.gpu, array(own));
            let target = (&**other.gpu, array(arrays));
            lead.enter()?.copy_between(target, source, bytes, lead.stream())?;
            other.follow(lead)?;
        }
        Ok(())
    }

    /// Waits, once, for all that is queued on the GPUs' main streams.
    pub(super) fn wait(&self) -> Result<()> {
        self.converge()?;
        let lead = &self.lead().0;
        self.wait_for(lead, lead.stream())
    }

    /// Waits for a stream of one GPU. It polls, since a wait in the driver cannot be interrupted.
    pub(super) fn wait_for(&self, workspace: &Workspace, stream: Stream) -> Result<()> {
        let event = workspace.mark(stream)?;
        let context = workspace.enter()?;
        let began = Instant::now();
        while !context.is_reached(event)? {
            self.check_interrupt()?;
            if began.elapsed() < SPIN { thread::yield_now() } else { thread::sleep(NAP) }
        }
        Ok(())
    }

    /// Fails if the call is interrupted, and then calls off the work that is queued.
    pub(super) fn check_interrupt(&self) -> Result<()> {
        interrupt::check().inspect_err(|_| self.call_off())
    }

    /// Has the long kernels that are queued do nothing. The group is of no further use.
    pub(super) fn call_off(&self) {
        for (workspace, _) in &self.members {
            // If this fails, the work only takes longer to end.
            let _ = workspace.call_off();
        }
    }
}
