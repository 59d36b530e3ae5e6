//! Callers' arrays that may be on a GPU.
//!
//! An [`Input`] or an [`Output`] is on the host or on a GPU. Code that runs on the host alone reads
//! an input through a [`HostCopy`] and fills an output through a [`StagedOutput`]. Both are the
//! caller's own array where that is on the host, and a temporary copy where it is not.

use std::ops::Range;

use cudarc::driver::sys::CUmemorytype::CU_MEMORYTYPE_DEVICE;
use cudarc::driver::sys::CUpointer_attribute::{
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_IS_MANAGED,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
};

use super::gpu::{Context, Gpu};
use super::memory::DeviceMemory;
use super::stream::Stream;
use crate::array::{Array, ArrayMut, Footprint, byte_size};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::host::memory;

/// A view of an array in the memory of one GPU. Your CUDA library owns that memory.
///
/// ```
/// use rowfeed::{DType, DeviceArray};
///
/// // SAFETY: the array has no elements. GPU 99 does not exist, so there is an error and no view.
/// let array = unsafe { DeviceArray::from_raw(99, 0, DType::F32, &[0, 4]) };
/// assert!(array.is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct DeviceArray<'a> {
    pub(crate) gpu: &'static Gpu,
    /// Only for its geometry: the host cannot read it.
    view: Array<'a>,
}

impl<'a> DeviceArray<'a> {
    /// Checks that the memory is where the caller says: a kernel's fault would ruin the process's
    /// CUDA for good.
    ///
    /// While `stream` is being captured, an address that the driver does not know is believed. That
    /// of a graph's own allocation, as from `cudaMallocAsync`, has no memory until the graph runs.
    pub(crate) fn new(view: Array<'a>, ordinal: i32, stream: Option<Stream>) -> Result<Self> {
        let name = view.name;
        let context = Gpu::enter_ordinal(ordinal).map_err(|error| error.about(name))?;
        let gpu = context.gpu;
        if view.len() == 0 {
            return Ok(Self { gpu, view });
        }
        let address = view.address() as u64;
        let attribute = |attribute| context.pointer_attribute(attribute, address);
        let Some(memory_type) = attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE)? else {
            let capturing = match stream {
                Some(stream) => context.is_capturing(stream)?,
                None => false,
            };
            ensure!(
                capturing,
                InvalidArgument,
                "{name} claims GPU {ordinal}, but {address:#x} is not CUDA memory"
            );
            return Ok(Self { gpu, view });
        };
        if memory_type == CU_MEMORYTYPE_DEVICE as u64
            && let Some(home) = attribute(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)?
            && home != ordinal as u64
        {
            // Managed memory moves to whichever GPU touches it.
            let managed = attribute(CU_POINTER_ATTRIBUTE_IS_MANAGED)?.is_some_and(|is| is != 0);
            ensure!(managed, InvalidArgument, "{name} claims GPU {ordinal}, but is on GPU {home}");
        }
        Ok(Self { gpu, view })
    }

    /// A row-major array at `address` on the GPU with the ordinal `device`.
    ///
    /// # Safety
    /// The memory must stay allocated until the work that a call queues on it has run. As an
    /// output, it must be writable, and nothing else may use it meanwhile.
    pub unsafe fn from_raw(
        device: i32,
        address: u64,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        // SAFETY: the view goes straight into a `DeviceArray`.
        let view = unsafe { Array::new("the array", address as _, dtype, shape.to_vec(), None)? };
        Self::new(view, device, None)
    }

    fn named(self, name: &'static str) -> Self {
        Self { view: self.view.named(name), ..self }
    }

    /// The ordinal of the GPU.
    pub fn ordinal(&self) -> i32 {
        self.gpu.ordinal
    }

    /// The address of the first element.
    pub fn address(&self) -> u64 {
        self.view.address() as u64
    }

    /// A row-major array at the start of `memory`, which must be on that GPU and large enough.
    pub(crate) fn over(
        gpu: &'static Gpu,
        memory: &'a DeviceMemory,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        assert!(byte_size(dtype, shape)? <= memory.len);
        let start = memory.address as *const u8;
        // SAFETY: the view goes straight into a `DeviceArray`.
        let view = unsafe { Array::new("rows", start, dtype, shape.to_vec(), None)? };
        Ok(Self { gpu, view })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.view.dtype()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.view.shape()
    }

    /// The addresses from the lowest element's start to the highest one's end.
    pub(crate) fn span(&self) -> Range<u64> {
        let span = self.view.span();
        span.start as u64..span.end as u64
    }

    /// The address of row 0 and the bytes from one row to the next, if each row is contiguous.
    pub(crate) fn contiguous_rows(&self) -> Option<(u64, isize)> {
        self.view.contiguous_rows().map(|(first, stride)| (first as u64, stride))
    }

    /// The address of the first element and the bytes from each to the next, if those are even.
    pub(crate) fn flat(&self) -> Option<(u64, isize)> {
        if self.view.is_contiguous() {
            return Some((self.view.address() as u64, self.dtype().size() as isize));
        }
        let is_vector = self.shape().iter().skip(1).all(|&n| n == 1);
        self.contiguous_rows().filter(|_| is_vector)
    }

    /// See [`Array::output_stride`]. The rows start where the array's span does.
    pub(crate) fn output_stride(
        &self,
        dtype: DType,
        shape: &[usize],
        row_axes: usize,
    ) -> Result<usize> {
        self.view.output_stride(dtype, shape, row_axes)
    }

    /// See [`Array::columns`].
    pub(crate) fn columns(&self, first: usize, row_shape: &[usize]) -> Self {
        Self { gpu: self.gpu, view: self.view.columns(first, row_shape) }
    }

    pub(crate) fn footprint(&self) -> Footprint {
        self.view.footprint()
    }

    /// A copy on the host, made in the stream's order.
    pub(crate) fn download(&self, stream: Stream) -> Result<HostCopy<'a>> {
        let context = self.gpu.enter()?;
        let span = self.span();
        let name = self.view.name;
        refuse_capture(&context, stream, &format!("copying {name} to the host"))?;
        let len = (span.end - span.start) as usize;
        let mut words = memory::zeroed::<u64>(len.div_ceil(8), name)?;
        context.read(span.start, &mut bytemuck::cast_slice_mut(&mut words)[..len], stream)?;
        // SAFETY: `words` holds the whole span, and `HostCopy` lends the view only while it lives.
        let array = unsafe { self.view.moved_to(words.as_ptr().cast()) };
        Ok(HostCopy { array, _words: words })
    }
}

/// Fails if the stream is being captured, where `what` would not be part of the graph.
pub(crate) fn refuse_capture(context: &Context, stream: Stream, what: &str) -> Result<()> {
    let capturing = context.is_capturing(stream)?;
    ensure!(
        !capturing,
        InvalidArgument,
        "{what} needs the host, so it cannot be captured in a graph"
    );
    Ok(())
}

/// An array that the host can read: the caller's own, or a download.
pub(crate) struct HostCopy<'a> {
    array: Array<'a>,
    _words: Vec<u64>,
}

impl HostCopy<'_> {
    pub(crate) fn array(&self) -> &Array<'_> {
        &self.array
    }
}

/// An array that a call reads, on the host or on a GPU. Whatever converts to an [`Array`] converts
/// to this, and so does a [`DeviceArray`].
///
/// ```
/// use rowfeed::Input;
///
/// assert!(matches!(Input::from(&[3, 5]), Input::Host(_)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub enum Input<'a> {
    /// In host memory.
    Host(Array<'a>),
    /// In a GPU's memory.
    Device(DeviceArray<'a>),
}

impl<'a, A: Into<Array<'a>>> From<A> for Input<'a> {
    fn from(array: A) -> Self {
        Self::Host(array.into())
    }
}

impl<'a> From<DeviceArray<'a>> for Input<'a> {
    fn from(array: DeviceArray<'a>) -> Self {
        Self::Device(array)
    }
}

impl<'a> From<&Input<'a>> for Input<'a> {
    fn from(input: &Input<'a>) -> Self {
        input.clone()
    }
}

impl<'a> Input<'a> {
    /// The same array, which messages now call `name`.
    pub(crate) fn named(self, name: &'static str) -> Self {
        match self {
            Self::Host(array) => Self::Host(array.named(name)),
            Self::Device(array) => Self::Device(array.named(name)),
        }
    }

    /// Waits for the stream if the array is on a GPU.
    pub(crate) fn to_host(&self, stream: Stream) -> Result<HostCopy<'a>> {
        match self {
            Self::Host(array) => Ok(HostCopy { array: array.clone(), _words: Vec::new() }),
            Self::Device(array) => array.download(stream),
        }
    }

    /// [`Self::to_host`] for a call without a stream: waits for all work on the array's GPU.
    pub(crate) fn settled_on_host(&self) -> Result<HostCopy<'a>> {
        if let Self::Device(array) = self {
            array.gpu.enter()?.synchronize()?;
        }
        self.to_host(Stream::LEGACY)
    }
}

/// An array that a call fills, on the host or on a GPU. Whatever converts to an [`ArrayMut`]
/// converts to this, and so does a [`DeviceArray`].
///
/// ```
/// use rowfeed::Output;
///
/// assert!(matches!(Output::from(&mut [0.0f32; 4]), Output::Host(_)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub enum Output<'a> {
    /// In host memory.
    Host(ArrayMut<'a>),
    /// In a GPU's memory.
    Device(DeviceArray<'a>),
}

impl<'a, A: Into<ArrayMut<'a>>> From<A> for Output<'a> {
    fn from(array: A) -> Self {
        Self::Host(array.into())
    }
}

impl<'a> From<DeviceArray<'a>> for Output<'a> {
    fn from(array: DeviceArray<'a>) -> Self {
        Self::Device(array)
    }
}

impl<'a> Output<'a> {
    /// The same array, which messages now call `name`.
    pub(crate) fn named(self, name: &'static str) -> Self {
        match self {
            Self::Host(array) => Self::Host(array.named(name)),
            Self::Device(array) => Self::Device(array.named(name)),
        }
    }

    /// For a result that the host makes.
    pub(crate) fn staged(self, stream: Stream) -> Result<StagedOutput<'a>> {
        let target = match self {
            Self::Host(array) => return Ok(StagedOutput { array, upload: None }),
            Self::Device(target) => target,
        };
        let view = &target.view;
        let name = view.name;
        view.check_output(view.dtype(), view.shape())?;
        refuse_capture(&target.gpu.enter()?, stream, &format!("filling {name}"))?;
        let mut words = memory::zeroed((view.len() * view.dtype().size()).div_ceil(8), name)?;
        // SAFETY: `words` holds the whole span, and `StagedOutput` lends the view only while it
        // lives.
        let array = unsafe { ArrayMut::new(view.moved_to(words.as_mut_ptr() as *const u8)) };
        Ok(StagedOutput { array, upload: Some(PendingUpload { target, words, stream }) })
    }
}

/// An array that the host can fill: the caller's own, or a stand-in for one on a GPU.
pub(crate) struct StagedOutput<'a> {
    array: ArrayMut<'a>,
    upload: Option<PendingUpload<'a>>,
}

struct PendingUpload<'a> {
    target: DeviceArray<'a>,
    /// The memory of the stand-in.
    words: Vec<u64>,
    stream: Stream,
}

impl StagedOutput<'_> {
    pub(crate) fn array(&mut self) -> ArrayMut<'_> {
        self.array.reborrow()
    }

    /// Copies a stand-in to the GPU in the stream's order, and waits for that.
    pub(crate) fn deliver(self) -> Result<()> {
        let Some(PendingUpload { target, words, stream }) = self.upload else { return Ok(()) };
        let Range { start, end } = target.span();
        let bytes = &bytemuck::cast_slice(&words)[..(end - start) as usize];
        target.gpu.enter()?.write(start, bytes, stream)
    }
}
