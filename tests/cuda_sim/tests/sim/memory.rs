//! The rules for contexts, peers, device memory and pinning.

use crate::support::*;

#[test]
fn contexts_stack_for_each_thread() {
    let machine = machine();
    ok(cuCtxPushCurrent_v2(machine.contexts[3]));
    assert_eq!(get(|device| cuCtxGetDevice(device)), 3);
    let elsewhere = std::thread::spawn(|| cuMemAlloc_v2(Some(&mut 0), 1)).join().unwrap();
    caught(elsewhere, INVALID_CONTEXT, "no context is current");
    assert_eq!(get(|context| cuCtxPopCurrent_v2(context)), machine.contexts[3]);
    assert_eq!(get(|context| cuCtxGetCurrent(context)), machine.contexts[0]);
    assert_eq!(cuDeviceGet(Some(&mut 0), 5), INVALID_DEVICE);
}

#[test]
fn peer_access_is_one_way_and_stays_in_an_island() {
    let machine = machine();
    let can =
        |from| Vec::from_iter((0..5).map(|to| get(|can| cuDeviceCanAccessPeer(can, from, to))));
    assert_eq!([can(0), can(4)], [[0, 1, 1, 0, 0], [0, 0, 0, 1, 0]]);
    let [first, second] = [0, 1].map(|gpu| {
        ok(cuCtxSetCurrent(machine.contexts[gpu]));
        (kernel(FAULTS, c"copy", 1, 1), upload(&[gpu as u8; 16]))
    });
    caught(second.0.run(&[first.1, second.1]), ILLEGAL_ADDRESS, "GPU 1 has no peer access");
    let enable = [0, 0, 3].map(|gpu| cuCtxEnablePeerAccess(machine.contexts[gpu], 0));
    assert_eq!(enable, [SUCCESS, PEER_ACCESS_ALREADY_ENABLED, PEER_ACCESS_UNSUPPORTED]);
    ok(second.0.run(&[first.1, second.1]));
    assert_eq!(download::<u8>(second.1, 16), [0; 16]);
    caught(first.0.queue(&[first.1, first.1]), INVALID_HANDLE, "another context");
    ok(cuCtxSetCurrent(machine.contexts[0]));
    caught(first.0.run(&[second.1, first.1]), ILLEGAL_ADDRESS, "GPU 0 has no peer access");

    // Copies need no peer access, even between islands.
    ok(cuCtxSetCurrent(machine.contexts[4]));
    let far = alloc(16);
    ok(cuMemcpyPeer(far, machine.contexts[4], first.1, machine.contexts[0], 16));
    assert_eq!(download::<u8>(far, 16), [0; 16]);
}

#[test]
fn device_memory_is_bounded_poisoned_and_addressed_past_4_gib() {
    let _machine = machine();
    let large = alloc(5 << 30);
    let small = alloc(16);
    assert_eq!(cuMemAlloc_v2(Some(&mut 0), 3 << 30), OUT_OF_MEMORY);
    assert_eq!(get(|free| cuMemGetInfo_v2(free, Some(&mut 0))), (3 << 30) - 16);
    assert_eq!(download::<u8>(small, 16), [0xff; 16]);
    let far = large + (9 << 29);
    ok(cuMemsetD8_v2(far, 3, 16));
    ok(kernel(FAULTS, c"copy", 1, 1).run(&[far, small]));
    assert_eq!(download::<u8>(small, 16), [3; 16]);
    assert_eq!(get(|base| cuMemGetAddressRange_v2(base, None, far)), large);
    caught(cuMemFree_v2(far), INVALID_VALUE, "no live Device region starts");
    caught(cuMemsetD32_v2(small, 0, 5), INVALID_VALUE, "overrun");
}

#[test]
fn pointers_tell_where_they_are() {
    let machine = machine();
    ok(cuCtxSetCurrent(machine.contexts[2]));
    let attribute = |attribute, address| {
        let mut value = 0u64;
        // SAFETY: no attribute is larger than the value.
        let status = unsafe { cuPointerGetAttribute((&raw mut value).cast(), attribute, address) };
        if status == SUCCESS { Ok(value) } else { Err(status) }
    };
    let block = alloc(100);
    let host = page(&[]);
    assert_eq!([2, 9, 11, 12].map(|which| attribute(which, block + 9)), [2, 2, block, 100].map(Ok));
    assert_eq!(attribute(2, host), Err(INVALID_VALUE));
    let mapped = pin(host, 64, 3);
    assert_eq!(
        [2, 3, 4].map(|which| attribute(which, host + 9)),
        [1, mapped + 9, host + 9].map(Ok)
    );
}

#[test]
fn registrations_neither_overlap_nor_join() {
    let _machine = machine();
    let host = page(&[]);
    let to = alloc(64);
    let first = pin(host, 32, 3);
    assert_eq!(register(host + 31, 8, 3), HOST_MEMORY_ALREADY_REGISTERED);
    pin(host + 32, 32, 3);
    // SAFETY: the page stays mapped.
    caught(unsafe { cuMemcpyHtoD_v2(to, host + 16, 32) }, INVALID_VALUE, "of a Registered region");
    caught(kernel(FAULTS, c"copy", 1, 3).run(&[first, to]), ILLEGAL_ADDRESS, "overrun");
    caught(cuMemHostUnregister(host + 1), HOST_MEMORY_NOT_REGISTERED, "no registration starts");
    caught(register(host + 64, 0, 3), INVALID_VALUE, "size is 0");
    set(c"pin_limit", 100);
    assert_eq!([37, 36].map(|size| register(host + 64, size, 3)), [OUT_OF_MEMORY, SUCCESS]);
}

#[test]
fn files_and_read_only_memory_need_leave() {
    let _machine = machine();
    let file = std::fs::File::open(std::env::current_exe().unwrap()).unwrap();
    // SAFETY: nobody writes the running program.
    let mapping = unsafe { memmap2::Mmap::map(&file) }.unwrap();
    let host = mapping.as_ptr() as u64;
    let copy = kernel(FAULTS, c"copy", 1, 1);
    assert_eq!(register(host, 16, 3 | 8), INVALID_VALUE);
    set(c"pin_files", 1);
    assert_eq!(register(host, 16, 3), INVALID_VALUE);
    set(c"pin_read_only", 0);
    assert_eq!(register(host, 16, 3 | 8), NOT_SUPPORTED);
    set(c"pin_read_only", 1);
    let mapped = pin(host, 16, 3 | 8);
    let block = alloc(16);
    ok(copy.run(&[mapped, block]));
    assert_eq!(download::<u8>(block, 16), mapping[..16]);
    caught(copy.run(&[block, mapped]), ILLEGAL_ADDRESS, "read-only");
    ok(cuMemHostUnregister(host));
}
