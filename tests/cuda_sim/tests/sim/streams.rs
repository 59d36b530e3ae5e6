//! What waits for what, and capture into graphs.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::support::*;

#[test]
fn the_legacy_stream_waits_for_all_but_non_blocking_streams() {
    let _machine = machine();
    let blocking = get(|stream| cuStreamCreate(stream, 0));
    for (stream, expected) in [(blocking, 1), (2, 1), (1, 1), (stream(), 0)] {
        let cell = upload(&[0u8]);
        ok(cuMemsetD8Async(cell, 1, 1, stream));
        if stream > 2 {
            ok(cuStreamDestroy_v2(stream));
        }
        assert_eq!(download::<u8>(cell, 1), [expected]);
    }
    let id = |stream| get(|id| cuStreamGetId(stream, id));
    assert!(id(0) == id(1) && id(1) != id(2));
    caught(cuStreamQuery(blocking), INVALID_HANDLE, "not a live stream");
}

#[test]
fn pageable_sources_are_read_at_once_and_pinned_ones_late() {
    let _machine = machine();
    for (pinned, expected) in [(false, 1), (true, 2)] {
        let host = page(&[1]);
        let cell = alloc(1);
        if pinned {
            pin(host, 1, 3);
        }
        // SAFETY: the page stays mapped.
        unsafe {
            ok(cuMemcpyHtoDAsync_v2(cell, host, 1, LEGACY));
            *(host as *mut u8) = 2;
        }
        assert_eq!(download::<u8>(cell, 1), [expected]);
    }
}

#[test]
fn polling_makes_progress_and_host_functions_may_not_call_cuda() {
    static SEEN: AtomicU32 = AtomicU32::new(0);
    extern "C" fn function(extra: usize) {
        SEEN.store(cuCtxSynchronize() + extra as u32, Relaxed);
    }
    let _machine = machine();
    let stream = stream();
    let event = get(|event| cuEventCreate(event, 0));
    ok(cuLaunchHostFunc(stream, Some(function), 5));
    ok(cuEventRecord(event, stream));
    assert_eq!((cuEventQuery(event), SEEN.load(Relaxed)), (NOT_READY, 0));
    assert_eq!((cuEventQuery(event), SEEN.load(Relaxed)), (SUCCESS, NOT_PERMITTED + 5));
    ok(cuStreamQuery(stream));
    assert_eq!(get(|time| cuEventElapsedTime(time, event, event)), 0.0);
}

#[test]
fn a_graph_replays_forked_work_on_new_data() {
    let _machine = machine();
    let origin = stream();
    let side = stream();
    let event = get(|event| cuEventCreate(event, 2));
    let from = alloc(16);
    let middle = alloc(16);
    let to = upload(&[0u8; 16]);
    let copy = Launch { stream: side, ..kernel(FAULTS, c"copy", 1, 1) };
    let follow = |first, second| {
        ok(cuEventRecord(event, first));
        ok(cuStreamWaitEvent(second, event, 0));
    };
    let begin = || {
        ok(cuStreamBeginCapture_v2(origin, 0));
        ok(cuMemcpyDtoDAsync_v2(middle, from, 16, origin));
        follow(origin, side);
        ok(copy.queue(&[middle, to]));
    };
    begin();
    caught(cuStreamEndCapture(origin, Some(&mut 0)), STREAM_CAPTURE_UNJOINED, "not joined");
    begin();
    follow(side, origin);
    let graph = get(|graph| cuStreamEndCapture(origin, graph));
    let executable = get(|executable| cuGraphInstantiateWithFlags(executable, graph, 0));
    ok(cuGraphDestroy(graph));
    assert_eq!(count(c"pending"), 0);
    for value in [4, 5] {
        ok(cuMemsetD8_v2(from, value, 16));
        ok(cuGraphLaunch(executable, LEGACY));
        assert_eq!(download::<u8>(to, 16), [value; 16]);
    }
    ok(cuGraphExecDestroy(executable));
}

#[test]
fn allocating_or_waiting_ruins_a_capture() {
    let _machine = machine();
    let stream = get(|stream| cuStreamCreate(stream, 0));
    let event = get(|e| cuEventCreate(e, 2));
    let block = alloc(1);
    let host = page(&[]);
    ok(cuEventRecord(event, stream));
    let calls: [(&dyn Fn() -> Status, Status); 9] = [
        (&|| cuMemAlloc_v2(Some(&mut 0), 1), STREAM_CAPTURE_UNSUPPORTED),
        (&|| cuMemFree_v2(block), STREAM_CAPTURE_UNSUPPORTED),
        (&|| register(host, 1, 3), STREAM_CAPTURE_UNSUPPORTED),
        (&|| cuStreamSynchronize(stream), STREAM_CAPTURE_UNSUPPORTED),
        (&|| cuCtxSynchronize(), STREAM_CAPTURE_UNSUPPORTED),
        (&|| cuEventQuery(event), STREAM_CAPTURE_UNSUPPORTED),
        (&|| cuStreamGetId(stream, Some(&mut 0)), STREAM_CAPTURE_UNSUPPORTED),
        (&|| cuStreamWaitEvent(stream, event, 0), STREAM_CAPTURE_ISOLATION),
        (&|| cuMemsetD8_v2(block, 0, 1), STREAM_CAPTURE_IMPLICIT),
    ];
    for (call, status) in calls {
        ok(cuStreamBeginCapture_v2(stream, 0));
        caught(call(), status, "captur");
        assert_eq!(get(|state| cuStreamIsCapturing(stream, state)), 2);
        assert_eq!(cuStreamEndCapture(stream, Some(&mut 0)), STREAM_CAPTURE_INVALIDATED);
    }

    let mut mode = 2;
    ok(cuStreamBeginCapture_v2(stream, 0));
    ok(cuThreadExchangeStreamCaptureMode(Some(&mut mode)));
    alloc(1);
    ok(cuThreadExchangeStreamCaptureMode(Some(&mut mode)));
    ok(cuGraphDestroy(get(|graph| cuStreamEndCapture(stream, graph))));
}
