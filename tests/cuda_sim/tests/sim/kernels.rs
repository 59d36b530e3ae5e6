//! The interpreter against plain loops.

use half::f16;

use crate::support::*;

#[test]
fn a_gather_reads_local_peer_and_pinned_rows_of_every_width() {
    let machine = machine();
    ok(cuCtxEnablePeerAccess(machine.contexts[1], 0));
    for width in [1, 7, 70, 24, 528] {
        let rows: Vec<u8> = random().map(|x| x as u8).take(12 * width).collect();
        ok(cuCtxPushCurrent_v2(machine.contexts[1]));
        let peer = upload(&rows[3 * width..8 * width]);
        ok(cuCtxPopCurrent_v2(None));
        let host = pin(page(&rows[8 * width..]), 4 * width, 3);
        let table = [upload(&rows[..3 * width]), peer, host, 3, 8, 12, 3 | (width as u64) << 32];
        let ids: [i64; 8] = [11, 0, 3, 8, 7, -1, 2, 12];
        let out = upload(&vec![0u8; 8 * width]);
        let bad = page(&[0xff; 8]);
        let arguments = [&table[..], &[upload(&ids)], &[out], &[pin(bad, 8, 3)]];
        ok(kernel(SAMPLES, c"gather", 2, 128).queue_words(&arguments));
        let row = |&id: &i64| rows.chunks(width).nth(id as usize).map_or(vec![0; width], Vec::from);
        assert_eq!(download::<u8>(out, 8 * width), ids.iter().flat_map(row).collect::<Vec<_>>());
        // SAFETY: the page stays mapped, and the kernel is done.
        assert_eq!(unsafe { *(bad as *const u64) }, 5);
    }
    assert_eq!(count(c"violations"), 0);
}

#[test]
fn a_counting_sort_sorts() {
    let _machine = machine();
    let mut keys: Vec<u8> = random().map(|x| x as u8 % 32).take(50_001).collect();
    let sorted = alloc(keys.len());
    ok(kernel(SAMPLES, c"counting_sort", 1, 96).run(&[upload(&keys), sorted, keys.len() as u64]));
    keys.sort();
    assert_eq!(download::<u8>(sorted, keys.len()), keys);
}

#[test]
fn tiled_distances_have_the_bits_of_a_loop() {
    let _machine = machine();
    let n = 192;
    let k = 128;
    let d = 48;
    let values: Vec<f32> = random().map(|x| x as i32 as f32 / 3e7).take((n + k) * d).collect();
    let (x, c) = values.split_at(n * d);
    let nearest = upload(&vec![u64::MAX; n]);
    let assign =
        Launch { grid: [3, 2], block: [16, 16], shared: 8192, ..kernel(SAMPLES, c"assign", 0, 0) };
    let arguments = [upload(x), upload(c), d as u64, nearest];
    ok(assign.run(&arguments));
    let best = |row: &[f32]| {
        let distance =
            |to: &[f32]| row.iter().zip(to).fold(0f32, |sum, (a, b)| (a - b).mul_add(a - b, sum));
        c.chunks(d)
            .zip(0..)
            .map(|(to, j)| u64::from(distance(to).to_bits()) << 32 | j)
            .min()
            .unwrap()
    };
    assert_eq!(download::<u64>(nearest, n), x.chunks(d).map(best).collect::<Vec<_>>());

    caught(
        Launch { shared: 8188, ..assign }.run(&arguments),
        ILLEGAL_ADDRESS,
        "8188 bytes of Shared",
    );
    caught(Launch { shared: 50_000, ..assign }.queue(&arguments), INVALID_VALUE, "dynamic shared");
    ok(cuFuncSetAttribute(assign.function, 8, 50_000));
    ok(Launch { shared: 50_000, ..assign }.run(&arguments));
    caught(Launch { block: [16, 32], ..assign }.queue(&arguments), INVALID_VALUE, "blocks of");
    caught(Launch { grid: [0, 1], ..assign }.queue(&arguments), INVALID_VALUE, "grid of");
}

#[test]
fn warp_operations_atomics_and_generic_addresses_work() {
    let _machine = machine();
    let out = alloc(48 * 9 * 4);
    let cells = upload(&[0, -100i64, 0, 0, 0, 0]);
    ok(kernel(SAMPLES, c"collectives", 1, 48).run(&[out, cells]));
    for (me, got) in (0u32..).zip(download::<u32>(out, 48 * 9).chunks(9)) {
        let mask = if me < 32 { u32::MAX } else { 0xffff };
        let expected = [
            16,
            0xaaaa_aaaa & mask,
            if me < 32 { 2 } else { 1 },
            0xf << (me % 32 / 4 * 4),
            if me % 8 < 5 { me + 3 } else { me },
            me / 4 * 4 + 1,
            [2, 3, 5, 7][me as usize % 4],
            [me + me % 4, 147 - me, 16][me as usize % 3],
            if me % 2 == 1 { 0x2222_2222 & mask } else { me ^ 2 },
        ];
        assert_eq!(got, expected, "thread {me}");
    }
    let sum = 47 * 48 / 2;
    assert_eq!(download::<u64>(cells, 6), [sum << 31, 5, (1 << 48) - 1, 24f64.to_bits(), 0, sum]);
}

/// Runs a kernel of arithmetic.cu on every pair of `edges`, and on random pairs.
fn compare<const N: usize>(
    name: &std::ffi::CStr,
    edges: &[u64],
    expected: fn(u64, u64) -> [u64; N],
) {
    let _machine = machine();
    let pairs = edges.iter().flat_map(|&a| edges.iter().flat_map(move |&b| [a, b]));
    let inputs: Vec<u64> = pairs.chain(random()).take(2 * 8192).collect();
    let out = alloc(8192 * N * 8);
    ok(kernel(ARITHMETIC, name, 64, 128).run(&[upload(&inputs), out]));
    for (pair, got) in inputs.chunks(2).zip(download::<u64>(out, 8192 * N).chunks(N)) {
        for (at, want) in expected(pair[0], pair[1]).into_iter().enumerate() {
            assert_eq!(got[at], want, "result {at} of {pair:x?}");
        }
    }
}

#[test]
fn integer_arithmetic_is_exact() {
    let edges =
        [0, 1, 31, 32, 63, 0x80, 0x8000, 1 << 31, (1 << 32) - 1, 1 << 32, 1 << 63, !0 >> 1, !0];
    compare(c"integers", &edges, |a, b| {
        let x = a as u32;
        let y = b as u32;
        let both = b << 32 | u64::from(x);
        let by = (a >> 32) % 32;
        [
            a.wrapping_mul(b).wrapping_add(7),
            ((u128::from(a) * u128::from(b)) >> 64) as u64,
            ((i128::from(a as i64) * i128::from(b as i64)) >> 64) as u64,
            a / (b | 1),
            a % (b | 1),
            (a as i64 / (b >> 1 | 1) as i64) as u64,
            (i64::from(x as i32) * i64::from(y as i32)) as u64,
            (u64::from(x) * u64::from(y)) >> 32,
            (a as i64 >> (y & 63)) as u64,
            a << (y & 63),
            (x as i32).min(y as i32) as u64,
            a.max(b),
            a.leading_zeros().into(),
            a.count_ones().into(),
            x.reverse_bits().into(),
            u64::from(x.trailing_zeros() + 1) % 33,
            u32::from_le_bytes([0, 4, 1, 6].map(|at| both.to_le_bytes()[at])).into(),
            both << by >> 32,
            both >> by & 0xffff_ffff,
            u64::from((x as i16 >> 7) as u32),
            u64::from(y & !0xfff0 | x << 4 & 0xfff0),
            x as i8 as u64,
            (((x as i16) < y as i16) != (a as i64 >= b as i64)).into(),
            (a ^ a >> 31) & !b,
            (a as i64 >> 1).unsigned_abs(),
            a % 1_000_003,
            (0..4).fold(5, |sum, i| {
                sum + i32::from((x >> (8 * i)) as i8) * i32::from((y >> (8 * i)) as u8)
            }) as u32 as u64,
            u64::from(x as i32 > y as i32 || x >= y)
                | u64::from(x as i32 <= y as i32 || x >= y) << 16,
            u64::from((a as i64).clamp(i32::MIN.into(), i32::MAX.into()) as u32),
        ]
    });
}

#[test]
fn float_arithmetic_is_exact() {
    let values = [0.0, 0.5, 1.0, 2.5, 1e-42, 1e-310, 3e38, 65520.0, 5e9, f64::INFINITY, f64::NAN];
    // The kernel reads a word both as an f64 and, in its low half, as an f32.
    let both = |v: f64| [v.to_bits(), (v as f32).to_bits().into()];
    let edges: Vec<u64> = values.into_iter().flat_map(|v| [v, -v]).flat_map(both).collect();
    compare(c"floats", &edges, |p, q| {
        let a = f64::from_bits(p);
        let b = f64::from_bits(q);
        let x = f32::from_bits(p as u32);
        let y = f32::from_bits(q as u32);
        let single = |v: f32| if v.is_nan() { 1 } else { v.to_bits().into() };
        let double = |v: f64| if v.is_nan() { 1 } else { v.to_bits() };
        let up = |v: f64| if f64::from(v as f32) < v { (v as f32).next_up() } else { v as f32 };
        // The rounded sum minus its larger term is exact.
        let (large, small) = if x.abs() > y.abs() { (x, y) } else { (y, x) };
        [
            single(x * y + x),
            single(x.mul_add(y, x)),
            single(x / y),
            single(x.sqrt()),
            single(if y.is_nan() || !x.is_nan() && x.total_cmp(&y).is_lt() { x } else { y }),
            single(-x.abs()),
            double(a * b - a),
            double(a.mul_add(b, a)),
            double(1.0 / a),
            double(if b.is_nan() || !a.is_nan() && a.total_cmp(&b).is_gt() { a } else { b }),
            single(a as f32),
            double(x.into()),
            single(p as f32),
            double(p as i64 as f64),
            single(x.round_ties_even()),
            double(a.floor()),
            x.round_ties_even() as i64 as u64,
            (a as u32).into(),
            u64::from(x < y) | u64::from(!x.ge(&y)) << 1 | u64::from(a != b) << 2,
            if x.is_nan() { 0 } else { f16::from_f32(x).to_bits().into() },
            single(f16::from_bits(p as u16).into()),
            single(x.copysign(y)),
            single(if x + y - large < small { (x + y).next_up() } else { x + y }),
            single(-up(-f64::from(x) * f64::from(y))),
            single(up(a)),
            single(if x > 0.0 { x.min(1.0) } else { 0.0 }),
            u64::from(x.is_finite()) | u64::from(a.is_infinite()) << 1,
        ]
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_host_that_flushes_denormals_does_not_change_the_device() {
    let _machine = machine();
    let denormal = 3u64;
    let out = alloc(27 * 8);
    ok(kernel(ARITHMETIC, c"floats", 1, 1).queue(&[upload(&[denormal, 0]), out]));
    let flushing = 0x9fc0u32;
    let mut after = 0u32;
    // SAFETY: this thread does no arithmetic of its own until the default mode is back.
    let status = unsafe {
        std::arch::asm!("ldmxcsr [{}]", in(reg) &flushing);
        let status = cuCtxSynchronize();
        std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut after, in(reg) &0x1f80);
        status
    };
    assert_eq!((status, after, download::<u64>(out, 1)[0]), (SUCCESS, flushing, denormal));
}

#[test]
fn an_unknown_opcode_or_modifier_is_named_at_load() {
    let _machine = machine();
    for opcode in ["frobnicate.f32", "sqrt.approx.f32", "sqrt.rn.ftz.f32", "sqrt.rz.f64"] {
        let ptx = ARITHMETIC.replace("sqrt.rn.f32", opcode);
        caught(load(Some(&mut 0), &ptx), INVALID_PTX, &format!("unknown opcode `{opcode}`"));
    }
    assert_eq!(count(c"modules"), 0);
}
