//! The nodes of one type in a sample, in the order in which they were reached.
//!
//! It turns the graph's node numbers into positions in that list. A sample that may reach a good
//! part of the graph has a slot for each node. Any other has an open hash table, so that its cost
//! does not depend on the graph's size. Each slot is asked for some nodes ahead of its turn.

use std::hint::select_unpredictable;

use super::pooled_vec::PooledVec;
use crate::error::{Result, ensure};
use crate::host::interrupt;
use crate::host::scratch::Scratch;
use crate::simd::copy::prefetch;

/// The most nodes of one type in a sample, and the most edges of one.
pub(super) const MAX_SAMPLED: usize = 1 << 31;
/// There is a slot for each node if the sample may reach one in this many.
const DENSE_SHARE: usize = 8;
const AHEAD: usize = 32;
/// Nodes between two looks for an interrupt.
const BLOCK: usize = 1 << 18;

/// A slot of the hash table.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct HashSlot {
    /// The low 32 bits of the node's number.
    tag: u32,
    /// Its position plus one, or 0 in an empty slot.
    entry: u32,
}

enum Slots<'a> {
    /// For each node, its position plus one, or 0.
    Dense(&'a mut [u32]),
    /// At most half full. With `wide`, a tag does not tell all nodes apart.
    Hashed { slots: &'a mut [HashSlot], wide: bool },
}

/// The slot at which the search for a node starts.
#[inline(always)]
fn home(node: i64, slots: usize) -> usize {
    let hash = (node as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((u128::from(hash) * slots as u128) >> 64) as usize
}

impl Slots<'_> {
    #[inline(always)]
    fn prefetch(&self, node: i64) {
        prefetch(match self {
            Self::Dense(slots) => slots.as_ptr().wrapping_add(node as usize).cast(),
            Self::Hashed { slots, .. } => {
                slots.as_ptr().wrapping_add(home(node, slots.len())).cast()
            }
        });
    }

    /// The node's position in `nodes`. One that has none yet gets `next`.
    #[inline(always)]
    fn position(&mut self, node: i64, next: usize, nodes: &[i64]) -> usize {
        let entry = match self {
            Self::Dense(slots) => &mut slots[node as usize],
            Self::Hashed { slots, wide } => {
                let mut at = home(node, slots.len());
                loop {
                    let HashSlot { tag, entry } = slots[at];
                    // One branch, since whether a node is new cannot be predicted.
                    let is_other = select_unpredictable(entry == 0, 0, tag ^ node as u32) != 0;
                    if !is_other && (!*wide || entry == 0 || nodes[entry as usize - 1] == node) {
                        break;
                    }
                    at = if at + 1 == slots.len() { 0 } else { at + 1 };
                }
                slots[at].tag = node as u32;
                &mut slots[at].entry
            }
        };
        *entry = select_unpredictable(*entry == 0, next as u32 + 1, *entry);
        *entry as usize - 1
    }
}

pub(super) struct NodeSet {
    pub(super) nodes: PooledVec,
    memory: Scratch,
    /// How many nodes the slots have room for.
    room: usize,
    /// Of this type in the graph.
    num_nodes: usize,
}

impl NodeSet {
    pub(super) fn new(num_nodes: usize) -> Result<Self> {
        Ok(Self { nodes: PooledVec::new()?, memory: Scratch::new(0)?, room: 0, num_nodes })
    }

    fn is_dense(&self) -> bool {
        self.num_nodes <= DENSE_SHARE * self.room
    }

    fn parts(&mut self) -> (Slots<'_>, &mut [i64]) {
        let slots = if self.is_dense() {
            Slots::Dense(bytemuck::cast_slice_mut(&mut self.memory))
        } else {
            let wide = self.num_nodes > u32::MAX as usize;
            Slots::Hashed { slots: bytemuck::cast_slice_mut(&mut self.memory), wide }
        };
        (slots, &mut self.nodes)
    }

    /// Makes sure of slots for that many further nodes.
    fn reserve(&mut self, more: usize) -> Result<()> {
        let needed = self.nodes.len() + more;
        ensure!(
            needed <= MAX_SAMPLED,
            InvalidArgument,
            "the sample could have {needed} nodes of one type, but the limit is {MAX_SAMPLED}; use \
             fewer seeds or smaller fanouts"
        );
        if needed <= self.room || (self.room > 0 && self.is_dense()) {
            return Ok(());
        }
        self.room = needed.max(2 * self.room);
        self.memory = Scratch::new(match self.is_dense() {
            true => self.num_nodes * size_of::<u32>(),
            false => 2 * self.room * size_of::<HashSlot>(),
        })?;
        self.memory.fill(0);
        self.index_from(0)
    }

    /// Gives a slot to each node from that position on. A repeated node keeps its first position.
    fn index_from(&mut self, first: usize) -> Result<()> {
        let (mut slots, nodes) = self.parts();
        for position in first..nodes.len() {
            interrupt::check_at(position + 1)?;
            if let Some(&later) = nodes.get(position + AHEAD) {
                slots.prefetch(later);
            }
            slots.position(nodes[position], position, nodes);
        }
        Ok(())
    }

    /// Adds all of these nodes, repeats too.
    pub(super) fn append(&mut self, nodes: &[i64]) -> Result<()> {
        self.reserve(nodes.len())?;
        let first = self.nodes.len();
        self.nodes.grow(nodes.len())?.copy_from_slice(nodes);
        self.index_from(first)
    }

    /// Replaces each of these nodes by its position, and adds those that are new.
    pub(super) fn relabel(&mut self, reached: &mut [i64]) -> Result<()> {
        let most_new = reached.len().min(self.num_nodes);
        self.reserve(most_new)?;
        let mut len = self.nodes.len();
        // Each node is written after the last, and counted only if it is new.
        self.nodes.grow(most_new + 1)?;
        for block in reached.chunks_mut(BLOCK) {
            interrupt::check()?;
            // Each kind of slots gets a loop of its own.
            len = match self.parts() {
                (Slots::Dense(slots), nodes) => relabel(Slots::Dense(slots), block, nodes, len),
                (hashed, nodes) => relabel(hashed, block, nodes, len),
            };
        }
        self.nodes.truncate(len);
        Ok(())
    }
}

/// Returns how many of `nodes` are in use afterwards. Before, `len` are.
#[inline(always)]
fn relabel(mut slots: Slots, reached: &mut [i64], nodes: &mut [i64], mut len: usize) -> usize {
    for i in 0..reached.len() {
        if let Some(&later) = reached.get(i + AHEAD) {
            slots.prefetch(later);
        }
        let node = reached[i];
        let position = slots.position(node, len, nodes);
        nodes[len] = node;
        len += usize::from(position == len);
        reached[i] = position as i64;
    }
    len
}
