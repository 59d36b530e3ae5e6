//! What this machine offers, and whether its GPUs read the right rows.
//!
//! These are the two halves of `rowfeed doctor`. A driver or an NCCL that is missing is part of the
//! description, and no error.

use serde_json::{Value, json};

use crate::array::Array;
use crate::comm::nccl;
use crate::cuda::{self, Gpu, device};
use crate::error::{Result, ensure};
use crate::host::parallel;
use crate::host::shared::SharedMemory;
use crate::simd::InstructionSet;
use crate::table::{GpuTarget, Tensor};

/// Rows in a test table. It is prime, so that any step visits them all.
const ROWS: usize = 251;
/// Bytes in a row: the kernel copies the first by the byte, and the second in its widest loads.
const WIDTHS: [usize; 2] = [37, 256];

pub(crate) fn describe() -> Result<Value> {
    let driver = device::driver_version();
    let nccl = nccl::version();
    let mut gpus = Vec::new();
    let mut peer_groups = Vec::new();
    if driver.is_ok() {
        gpus = (0..device::count()?).map(device::properties).collect::<Result<_>>()?;
        peer_groups = cuda::peer_groups()?;
    }
    let cause = |found: &Result<String>| found.as_ref().err().map(ToString::to_string);
    Ok(json!({
        "threads": parallel::threads()?,
        "instruction_set": InstructionSet::chosen()?.name().to_string_lossy(),
        "huge_pages": SharedMemory::gets_huge_pages()?,
        "driver": driver.as_ref().ok(),
        "driver_error": cause(&driver),
        "gpus": gpus,
        "peer_groups": peer_groups,
        "nccl": nccl.as_ref().ok(),
        "nccl_error": cause(&nccl),
    }))
}

/// Has a GPU gather from the host, from itself and from each of its peers. A link that is set up
/// wrongly may give zeros and no error.
pub(crate) fn check_gpu(ordinal: i32) -> Result<()> {
    let gpu = Gpu::get(ordinal)?;
    let group = cuda::peer_groups()?.into_iter().find(|group| group.contains(&ordinal));
    for width in WIDTHS {
        let bytes =
            Vec::from_iter((0..ROWS * width).map(|i| (i / width * 7 + i % width % 255) as u8));
        let table = Tensor::copy(&Array::from_slice("rows", &bytes, &[ROWS, width]))?;
        check_gather(gpu, &table, &bytes)
            .map_err(|error| error.about(format_args!("GPU {ordinal} reading host memory")))?;
        for &peer in group.iter().flatten() {
            let checked = table.to_device(peer).and_then(|copy| check_gather(gpu, &copy, &bytes));
            checked
                .map_err(|error| error.about(format_args!("GPU {ordinal} reading GPU {peer}")))?;
        }
    }
    Ok(())
}

fn check_gather(gpu: &'static Gpu, table: &Tensor, bytes: &[u8]) -> Result<()> {
    let context = gpu.enter()?;
    let width = table.row_bytes();
    let rows = Vec::from_iter((0..ROWS).map(|i| (i * 100 % ROWS) as i64));
    let mut found = vec![0; bytes.len()];
    let out = context.upload(&found, "a test")?;
    let stream = context.new_stream()?;
    table.read_to_gpu(&context, &rows, &GpuTarget::bytes(out.address, width), stream.get())?;
    context.read(out.address, &mut found, stream.get())?;
    let pairs = rows.iter().zip(found.chunks(width));
    let wrong = pairs.filter(|&(&row, found)| *found != bytes[row as usize * width..][..width]);
    let wrong = wrong.count();
    ensure!(wrong == 0, Device, "{wrong} of {ROWS} rows differ from the CPU's");
    Ok(())
}
