//! The bytes of one connection: a TCP stream, with or without TLS over it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::net::TcpStream;

use crate::host::sockets::RegisteredSocket;

/// rustls reads 4 KiB at a time, and a system call for each would cost more than the decryption.
const READ_AHEAD: usize = 128 << 10;

pub(super) trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for T {}

/// A TCP stream that fails, and does not touch its descriptor, once the program has closed that.
pub(super) struct GuardedTcp(pub(super) RegisteredSocket<TcpStream>);

impl GuardedTcp {
    /// The stream as TLS should read it.
    pub(super) fn buffered(self) -> BufReader<Self> {
        BufReader::with_capacity(READ_AHEAD, self)
    }

    fn stream(self: Pin<&mut Self>) -> io::Result<Pin<&mut TcpStream>> {
        self.get_mut().0.get_mut().map(Pin::new)
    }
}

impl AsyncRead for GuardedTcp {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        to: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.stream()?.poll_read(context, to)
    }
}

impl AsyncWrite for GuardedTcp {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        from: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream()?.poll_write(context, from)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        from: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.stream()?.poll_write_vectored(context, from)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// A TCP stream holds nothing back.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.stream()?.poll_shutdown(context)
    }
}
