//! What the integer and bit instructions compute.

use super::lanes::{Function, lift};
use super::opcode::{Opcode, Type};
use super::{Update, float};

pub fn function(op: &mut Opcode) -> Option<Function> {
    let t = *op.types.first()?;
    let width = u64::from(t.bits);
    let name = op.name;
    Some(match name {
        "add" => lift(|[a, b, ..]| a.wrapping_add(b)),
        "sub" => lift(|[a, b, ..]| a.wrapping_sub(b)),
        // A missing input reads as zero, which makes `mul` a `mad`.
        "mul" | "mad" if op.take("lo") || op.take("wide") => {
            lift(move |[a, b, c, _]| t.extend(a).wrapping_mul(t.extend(b)).wrapping_add(c))
        }
        "mul" | "mad" if op.take("hi") => lift(move |[a, b, c, _]| {
            ((t.exact(a).wrapping_mul(t.exact(b)) >> width) as u64).wrapping_add(c)
        }),
        // Division by zero has an unspecified result, and does not fault.
        "div" => lift(move |[a, b, ..]| t.exact(a).checked_div(t.exact(b)).unwrap_or(-1) as u64),
        "rem" => lift(move |[a, b, ..]| t.exact(a).checked_rem(t.exact(b)).unwrap_or(-1) as u64),
        "neg" => lift(|[a, ..]| a.wrapping_neg()),
        "abs" => lift(move |[a, ..]| (t.extend(a) as i64).unsigned_abs()),
        "min" => lift(move |[a, b, ..]| if t.rank(a) < t.rank(b) { a } else { b }),
        "max" => lift(move |[a, b, ..]| if t.rank(a) > t.rank(b) { a } else { b }),
        "and" => lift(|[a, b, ..]| a & b),
        "or" => lift(|[a, b, ..]| a | b),
        "xor" => lift(|[a, b, ..]| a ^ b),
        "not" => lift(|[a, ..]| !a),
        "shl" => lift(|[a, b, ..]| a.unbounded_shl(b as u32)),
        "shr" if t.signed() => {
            lift(move |[a, b, ..]| (t.extend(a) as i64).unbounded_shr(b as u32) as u64)
        }
        "shr" => lift(move |[a, b, ..]| t.truncate(a).unbounded_shr(b as u32)),
        "shf" => {
            let left = op.choose(&[("l", true), ("r", false)])?;
            let wrap = op.choose(&[("wrap", true), ("clamp", false)])?;
            lift(move |[low, high, by, _]| {
                let by = if wrap { by as u32 % 32 } else { (by as u32).min(32) };
                (high << 32 | t.truncate(low)) >> if left { 32 - by } else { by }
            })
        }
        "popc" => lift(move |[a, ..]| t.truncate(a).count_ones().into()),
        "clz" => lift(move |[a, ..]| u64::from(t.truncate(a).leading_zeros()) + width - 64),
        "brev" => lift(move |[a, ..]| a.reverse_bits() >> (64 - width)),
        "bfind" if !t.signed() => {
            let as_shift = op.take("shiftamt");
            lift(move |[a, ..]| match t.truncate(a).checked_ilog2() {
                Some(bit) if as_shift => width - 1 - u64::from(bit),
                Some(bit) => bit.into(),
                None => u64::MAX,
            })
        }
        "bfe" => lift(move |[a, start, length, _]| {
            let field = t.exact(a) >> (start as u8).min(64);
            let spare = 128 - u32::from(length as u8).min(64);
            match field.checked_shl(spare) {
                Some(top) if t.signed() => (top >> spare) as u64,
                Some(top) => (top as u128 >> spare) as u64,
                None => 0,
            }
        }),
        "bfi" => lift(|[field, into, start, length]| {
            let start = start as u32 % 256;
            let length = length as u32 % 256;
            let mask = (!u64::MAX.unbounded_shl(length)).unbounded_shl(start);
            into & !mask | field.unbounded_shl(start) & mask
        }),
        "prmt" => lift(move |[a, b, selectors, _]| {
            let bytes = (b << 32 | t.truncate(a)).to_le_bytes();
            let pick = |i: usize| {
                let selector = selectors as usize >> (4 * i);
                let byte = bytes[selector & 7];
                if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
            };
            u32::from_le_bytes(std::array::from_fn(pick)).into()
        }),
        "dp4a" => {
            let byte = |t: Type| Type::parse(if t.signed() { "s8" } else { "u8" });
            let x = byte(t)?;
            let y = byte(*op.types.get(1)?)?;
            lift(move |[a, b, c, _]| {
                let products =
                    [0, 8, 16, 24].map(|i| x.extend(a >> i).wrapping_mul(y.extend(b >> i)));
                products.into_iter().fold(c, u64::wrapping_add)
            })
        }
        "cvt" => {
            let from = *op.types.get(1)?;
            if op.take("sat") {
                lift(move |[a, ..]| t.saturate(from.exact(a)))
            } else {
                lift(move |[a, ..]| t.extend(from.extend(a)))
            }
        }
        _ => return None,
    })
}

/// `setp`, for integers and floats. `negated` gives its second result.
pub fn comparison(op: &mut Opcode, negated: bool) -> Option<Function> {
    // A condition is a set of outcomes: 1 is less, 2 equal, 4 greater and 8 unordered.
    #[rustfmt::skip]
    let condition = op.choose(&[
        ("lt", 1), ("eq", 2), ("le", 3), ("gt", 4), ("ne", 5), ("ge", 6), ("num", 7),
        ("nan", 8), ("ltu", 9), ("equ", 10), ("leu", 11), ("gtu", 12), ("neu", 13), ("geu", 14),
        ("lo", 1), ("ls", 3), ("hi", 4), ("hs", 6),
    ])?;
    let condition = if negated { !condition } else { condition };
    // A truth table, indexed by the comparison and the third input.
    let table = op.choose(&[("and", 0b1000), ("or", 0b1110), ("xor", 0b0110)]).unwrap_or(0b1100);
    fn compare<T: PartialOrd>(
        condition: u64,
        table: u64,
        value: impl Fn(u64) -> T + Send + Sync + 'static,
    ) -> Function {
        lift(move |[a, b, c, _]| {
            let a = value(a);
            let b = value(b);
            let outcome = u64::from(a < b) | u64::from(a == b) << 1 | u64::from(a > b) << 2;
            let holds = condition & if outcome == 0 { 8 } else { outcome } != 0;
            table >> (2 * u64::from(holds) + (c & 1))
        })
    }
    let t = *op.types.first()?;
    Some(match (t.float, t.bits) {
        (false, _) => compare(condition, table, move |a| t.rank(a)),
        (true, 32) => compare(condition, table, float::single),
        (true, 64) => compare(condition, table, f64::from_bits),
        _ => return None,
    })
}

/// `atom` and `red`.
pub fn update(op: &mut Opcode) -> Option<Update> {
    let t = *op.types.first().filter(|t| t.bits >= 32)?;
    Some(match op.modifiers.pop()? {
        "add" if t.float && t.bits == 32 => {
            Box::new(|old, b, _| (float::single(old) + float::single(b)).to_bits().into())
        }
        "add" if t.float => {
            Box::new(|old, b, _| (f64::from_bits(old) + f64::from_bits(b)).to_bits())
        }
        "add" => Box::new(|old, b, _| old.wrapping_add(b)),
        "min" => Box::new(move |old, b, _| if t.rank(old) < t.rank(b) { old } else { b }),
        "max" => Box::new(move |old, b, _| if t.rank(old) > t.rank(b) { old } else { b }),
        "inc" => Box::new(move |old, b, _| if old >= t.truncate(b) { 0 } else { old + 1 }),
        "and" => Box::new(|old, b, _| old & b),
        "or" => Box::new(|old, b, _| old | b),
        "xor" => Box::new(|old, b, _| old ^ b),
        "exch" => Box::new(|_, b, _| b),
        "cas" => Box::new(move |old, b, c| if old == t.truncate(b) { c } else { old }),
        _ => return None,
    })
}
