//! From one opcode and its operands to operations.

use super::lanes::lift;
use super::opcode::Opcode;
use super::{
    Access, Collective, Effect, Exchange, Function, Kernel, Operation, Register, SINK, Shuffle,
    Vote, float, integer,
};

pub enum Operand {
    /// One value, a vector `{a, b}` or a pair of results `a|b`.
    Values(Vec<Register>),
    Not(Register),
    Address(Register, u64),
}

impl Kernel {
    pub(super) fn register(&mut self) -> Register {
        self.registers += 1;
        self.registers - 1
    }

    pub(super) fn literal(&mut self, value: u64) -> Register {
        if let Some(known) = self.literals.iter().find(|literal| literal.1 == value) {
            return known.0;
        }
        let register = self.register();
        self.literals.push((register, value));
        register
    }
}

/// Returns `None` unless the opcode and every modifier of it are understood.
pub fn decode(text: &str, operands: &[Operand], kernel: &mut Kernel) -> Option<Vec<Operation>> {
    let zero = kernel.literal(0);
    let mut decoder = Decoder { op: Opcode::new(text), zero, operations: Vec::new() };
    let mut values = Vec::new();
    let mut address = None;
    for operand in operands {
        match *operand {
            Operand::Values(ref registers) => values.push(registers.clone()),
            Operand::Address(base, offset) => address = Some((base, offset)),
            Operand::Not(predicate) => {
                let negated = kernel.register();
                decoder.compute(lift(|[a, ..]| !a), &[negated, predicate])?;
                values.push(vec![negated]);
            }
        }
    }
    match (decoder.op.name, address) {
        // Accesses are already in order.
        ("membar" | "fence" | "prefetch" | "nanosleep", _) => {
            decoder.op.space();
            decoder.op.drop_hints();
        }
        (_, Some(address)) => decoder.access(address, values.concat())?,
        ("ret" | "exit", _) => decoder.operations.push(Operation::Exit),
        ("trap", _) => decoder.operations.push(Operation::Trap),
        ("activemask", _) => {
            decoder.operations.push(Operation::ActiveMask(*values.first()?.first()?))
        }
        ("bar" | "barrier", _) if !decoder.op.take("warp") => decoder.barrier(&values.concat())?,
        ("bar" | "shfl" | "vote" | "match", _) => decoder.collective(&values)?,
        ("setp", _) => decoder.comparison(&values, kernel)?,
        ("mov", _) => decoder.moves(&values)?,
        _ => decoder.arithmetic(&values.concat())?,
    }
    decoder.op.modifiers.is_empty().then_some(decoder.operations)
}

struct Decoder<'a> {
    op: Opcode<'a>,
    zero: Register,
    operations: Vec<Operation>,
}

/// Fills the operands that an instruction lacks.
fn padded<const N: usize>(registers: &[Register], filler: Register) -> Option<[Register; N]> {
    let mut all = [filler; N];
    all.get_mut(..registers.len())?.copy_from_slice(registers);
    Some(all)
}

impl Decoder<'_> {
    fn compute(&mut self, function: Function, operands: &[Register]) -> Option<()> {
        self.operations.push(Operation::Compute(function, padded(operands, self.zero)?));
        Some(())
    }

    fn arithmetic(&mut self, operands: &[Register]) -> Option<()> {
        let op = &mut self.op;
        let function = match op.name {
            "selp" => lift(|[a, b, c, _]| if c & 1 == 1 { a } else { b }),
            "cvta" => {
                let window = op.space().window();
                let shift = if op.take("to") { window.wrapping_neg() } else { window };
                lift(move |[a, ..]| a.wrapping_add(shift))
            }
            _ if op.types.iter().any(|t| t.float) => float::function(op)?,
            _ => integer::function(op)?,
        };
        self.compute(function, operands)
    }

    fn moves(&mut self, values: &[Vec<Register>]) -> Option<()> {
        let [to, from] = values else { return None };
        let width = self.op.types.first()?.bits as usize / to.len().max(from.len());
        if from.len() > 1 {
            let part = move |(i, value): (usize, u64)| {
                (value & u64::MAX >> (64 - width)).unbounded_shl((i * width) as u32)
            };
            let pack = lift(move |parts| parts.into_iter().enumerate().map(part).sum());
            return self.compute(pack, &values.concat());
        }
        to.iter().enumerate().try_for_each(|(i, &to)| {
            self.compute(lift(move |[a, ..]| a >> (i * width)), &[to, from[0]])
        })
    }

    fn comparison(&mut self, values: &[Vec<Register>], kernel: &mut Kernel) -> Option<()> {
        let (results, inputs) = values.split_first()?;
        let mut inputs = inputs.concat();
        if let (2, Some(third)) = (results.len(), inputs.get_mut(2)) {
            // The first result may overwrite the predicate that the second needs.
            let saved = kernel.register();
            self.compute(lift(|[a, ..]| a), &[saved, std::mem::replace(third, saved)])?;
        }
        let modifiers = self.op.modifiers.clone();
        results.iter().enumerate().try_for_each(|(index, &result)| {
            self.op.modifiers.clone_from(&modifiers);
            let function = integer::comparison(&mut self.op, index == 1)?;
            self.compute(function, &[&[result], &inputs[..]].concat())
        })
    }

    fn access(&mut self, (base, offset): (Register, u64), mut data: Vec<Register>) -> Option<()> {
        let op = &mut self.op;
        let ordered = ["relaxed", "acquire", "release"].iter().any(|m| op.modifiers.contains(m));
        let strong = op.take("volatile") || ordered || matches!(op.name, "atom" | "red");
        let space = op.space();
        let element = *op.types.first().filter(|t| t.bits >= 8)?;
        let count = op.choose(&[("v2", 2), ("v4", 4)]).unwrap_or(1);
        op.drop_hints();
        let effect = match op.name {
            "ld" | "ldu" if data.len() == count => Effect::Load,
            "st" if data.len() == count => Effect::Store,
            "atom" | "red" => {
                if op.name == "red" {
                    data.insert(0, SINK);
                }
                data.resize(3, self.zero);
                Effect::Atomic(integer::update(op)?)
            }
            _ => return None,
        };
        let access = Access { effect, space, element, base, offset, data, strong };
        self.operations.push(Operation::Memory(access));
        Some(())
    }

    /// Only the barrier of `__syncthreads`, which is number 0 and counts the whole block.
    fn barrier(&mut self, operands: &[Register]) -> Option<()> {
        let op = &mut self.op;
        op.take("aligned");
        let vote = op.choose(&[("and", Vote::All), ("or", Vote::Any), ("popc", Vote::Count)]);
        let reduction = match *operands {
            [id] if id == self.zero && op.take("sync") => None,
            [to, id, from] if id == self.zero && op.take("red") => Some((to, vote?, from)),
            _ => return None,
        };
        self.operations.push(Operation::Barrier(reduction));
        Some(())
    }

    fn collective(&mut self, values: &[Vec<Register>]) -> Option<()> {
        let op = &mut self.op;
        op.take("sync").then_some(())?;
        let kind = match op.name {
            "shfl" => Exchange::Shuffle(op.choose(&[
                ("up", Shuffle::Up),
                ("down", Shuffle::Down),
                ("bfly", Shuffle::Butterfly),
                ("idx", Shuffle::Index),
            ])?),
            "vote" => op.choose(&[
                ("all", Exchange::Vote(Vote::All)),
                ("any", Exchange::Vote(Vote::Any)),
                ("ballot", Exchange::Ballot),
            ])?,
            "match" => op.take("any").then_some(Exchange::Match(*op.types.first()?))?,
            _ => Exchange::Sync,
        };
        let (members, rest) = values.split_last()?;
        let (results, inputs) = rest.split_at(rest.len().min(1));
        self.operations.push(Operation::Collective(Collective {
            kind,
            members: members[0],
            results: padded(&results.concat(), SINK)?,
            inputs: padded(&inputs.concat(), self.zero)?,
        }));
        Some(())
    }
}
