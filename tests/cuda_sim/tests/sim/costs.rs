//! The totals of launches, waits, allocations, bytes and sectors.

use crate::support::*;

#[test]
fn kernels_and_copies_count_their_bytes_and_sectors() {
    let _machine = machine();
    let host = pin(page(&[1; 1024]), 4096, 0);
    let device = upload(&[0u8; 1024]);
    assert_eq!(count(c"allocation_calls"), 2);
    assert_eq!(count(c"host_to_device_bytes"), 1024);

    // Two warps move 512 bytes each. Their reads are not aligned, and share one sector.
    let copy = kernel(FAULTS, c"copy", 1, 64);
    ok(copy.run(&[host + 16, device]));
    assert_eq!(count(c"sectors"), 33 + 32);
    assert_eq!(count(c"sector_requests"), 34 + 32);
    assert_eq!(count(c"host_to_device_bytes"), 2048);
    assert_eq!(count(c"device_to_host_bytes"), 0);

    ok(copy.run(&[device, host]));
    download::<u8>(device, 10);
    assert_eq!(count(c"device_to_host_bytes"), 1034);
    assert_eq!(count(c"launches"), 2);
}

#[test]
fn every_way_to_wait_counts_once() {
    let _machine = machine();
    let block = alloc(32);
    let copy = kernel(FAULTS, c"copy", 1, 1);
    let queue = || ok(copy.queue(&[block, block + 16]));

    // A glance between launches is no wait.
    queue();
    assert_eq!(cuStreamQuery(LEGACY), NOT_READY);
    queue();
    assert_eq!(cuStreamQuery(LEGACY), NOT_READY);
    assert_eq!(count(c"synchronizations"), 0);

    ok(cuStreamQuery(LEGACY));
    assert_eq!(count(c"synchronizations"), 1);
    ok(cuStreamSynchronize(LEGACY));
    download::<u8>(block, 1);
    ok(cuMemFree_v2(block));
    assert_eq!(count(c"synchronizations"), 4);
}
