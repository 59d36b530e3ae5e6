//! Planted faults. Each is caught, and the same code passes once it is mended.

use crate::support::*;

#[test]
fn an_overrun_is_caught_and_sticks() {
    let _machine = machine();
    let copy = kernel(FAULTS, c"copy", 2, 4);
    let from = alloc(128);
    let to = alloc(128);
    ok(copy.run(&[from, to]));
    assert_eq!(copy.run(&[from, to + 16]), ILLEGAL_ADDRESS);
    assert!(violation().contains("copy, block [1, 0, 0]: thread 3"), "{}", violation());
    caught(cuMemAlloc_v2(Some(&mut 0), 1), ILLEGAL_ADDRESS, "overrun: offset 128 of 128 bytes");
    caught(copy.run(&[alloc(127), to]), ILLEGAL_ADDRESS, "overrun: 16 bytes at offset 112 of 127");
    caught(copy.run(&[alloc(256) + 8, to]), MISALIGNED_ADDRESS, "misaligned");
    ok(cuMemFree_v2(from));
    caught(copy.run(&[from, to]), ILLEGAL_ADDRESS, "not allocated");
    caught(kernel(FAULTS, c"trade", 1, 65).run(&[alloc(512), 1, 1]), ILLEGAL_ADDRESS, "of Shared");
}

#[test]
fn a_missing_barrier_is_caught() {
    let _machine = machine();
    // In one warp the read comes before the second write. With two, the first warp runs ahead.
    for (threads, first) in [(32, "read it"), (64, "wrote it")] {
        let reverse = kernel(FAULTS, c"reverse_twice", 1, threads);
        let values = || upload(&Vec::from_iter(0..threads));
        let mended = values();
        ok(reverse.run(&[mended, 3]));
        assert_eq!(download::<u32>(mended, threads as usize), Vec::from_iter(1..=threads));
        caught(reverse.run(&[values(), 2]), LAUNCH_FAILED, "race on shared byte");
        caught(reverse.run(&[values(), 1]), LAUNCH_FAILED, first);
    }
}

#[test]
fn a_warp_barrier_orders_its_own_warp_only() {
    let _machine = machine();
    let trade = kernel(FAULTS, c"trade", 1, 64);
    let values = upload(&Vec::from_iter(0..64u32));
    ok(trade.run(&[values, 1, 1]));
    caught(trade.run(&[values, 0, 1]), LAUNCH_FAILED, "race");
    caught(trade.run(&[values, 1, 32]), LAUNCH_FAILED, "race");
}

#[test]
fn a_shuffle_that_lacks_a_lane_is_caught() {
    let _machine = machine();
    caught(kernel(FAULTS, c"deadlock", 1, 32).run(&[alloc(8)]), LAUNCH_FAILED, "deadlock");
    caught(kernel(FAULTS, c"absent_lane", 1, 32).run(&[alloc(64)]), LAUNCH_FAILED, "reads lane 20");
}

#[test]
fn a_missing_wait_gives_stale_data() {
    let _machine = machine();
    let producer = stream();
    let consumer = stream();
    let event = get(|event| cuEventCreate(event, 2));
    let copy = Launch { stream: consumer, ..kernel(FAULTS, c"copy", 1, 1) };
    for (waits, expected) in [(false, 1), (true, 2)] {
        let from = upload(&[1u32; 4]);
        let to = alloc(16);
        ok(cuMemsetD32Async(from, 2, 4, producer));
        ok(cuEventRecord(event, producer));
        if waits {
            ok(cuStreamWaitEvent(consumer, event, 0));
        }
        ok(copy.queue(&[from, to]));
        ok(cuCtxSynchronize());
        assert_eq!(download::<u32>(to, 4), [expected; 4]);
    }
}

#[test]
fn an_unpinned_host_read_is_caught() {
    let _machine = machine();
    let copy = kernel(FAULTS, c"copy", 1, 1);
    let host = page(&[7; 16]);
    let to = alloc(16);
    caught(copy.run(&[host, to]), ILLEGAL_ADDRESS, "not pinned");
    let mapped = pin(host, 16, 3);
    caught(copy.run(&[host, to]), ILLEGAL_ADDRESS, "ask for its device pointer");
    ok(copy.run(&[mapped, to]));
    assert_eq!(download::<u8>(to, 16), [7; 16]);

    ok(copy.queue(&[mapped, to]));
    ok(cuMemHostUnregister(host));
    caught(cudasim_drain(), ILLEGAL_ADDRESS, "no longer");
    set(c"host_pointers", 1);
    assert_eq!(pin(host, 16, 3), host);
    ok(copy.run(&[host, to]));
}

#[test]
fn a_leak_is_counted_and_outlives_no_context_in_silence() {
    let _machine = machine();
    let before = count(c"live");
    let host = page(&[]);
    let block = alloc(100);
    let stream = stream();
    let event = get(|event| cuEventCreate(event, 0));
    let module = get(|module| load(module, FAULTS));
    let pinned = get(|at| cuMemHostAlloc(at, 5, 0));
    pin(host, 20, 3);
    for kind in
        [c"allocations", c"streams", c"events", c"modules", c"host_allocations", c"registrations"]
    {
        assert_eq!(count(kind), 1, "{kind:?}");
    }
    assert_eq!(
        [c"device_bytes", c"pinned_bytes", c"retains", c"typo"].map(count),
        [100, 25, 5, -1]
    );
    ok(cuStreamDestroy_v2(stream));
    ok(cuEventDestroy_v2(event));
    ok(cuModuleUnload(module));
    ok(cuMemFreeHost(pinned));
    ok(cuMemHostUnregister(host));
    assert_eq!(count(c"live"), before + 1);
    caught(cuDevicePrimaryCtxRelease_v2(0), SUCCESS, "leak: a context was destroyed with 1 live");
    caught(cuMemFree_v2(block), CONTEXT_IS_DESTROYED, "released");
}

#[test]
fn failures_are_injected_by_position_or_name() {
    let _machine = machine();
    let allocate = || cuMemAlloc_v2(Some(&mut 0), 1);
    let wait = || cuCtxSynchronize();
    // SAFETY: the names are null or C strings.
    unsafe {
        cudasim_reset();
        cudasim_fail(std::ptr::null(), 2, 1, UNKNOWN);
        assert_eq!([allocate(), wait(), allocate(), allocate()], [0, 0, UNKNOWN, 0]);
        cudasim_fail(c"cuMemAlloc".as_ptr(), 1, 2, OUT_OF_MEMORY);
        assert_eq!([allocate(), wait(), allocate(), allocate(), allocate()], [0, 0, 2, 2, 0]);
        assert_eq!(cudasim_calls(c"cuMemAlloc_v2".as_ptr()), 7);
        assert_eq!(cudasim_calls(std::ptr::null()), 9);
    }
    assert_eq!([c"allocations", c"violations"].map(count), [4, 0]);
}
