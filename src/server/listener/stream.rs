//! A connection's socket, with a bound on the size of a read and on the duration of a write.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf, Take};
use tokio::time::{Sleep, sleep};

/// hyper doubles its read buffer whenever a read fills it, and an upload holds about three such buffers
/// outside the memory budget. Shorter reads keep each buffer at 16 KiB.
const MAX_READ_BYTES: u64 = (16 << 10) - 1;
/// The timeout of a write that makes no progress, because the client has stopped reading.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct BoundedStream<S> {
    stream: Take<S>,
    /// Present while a write is blocked.
    write_timeout: Option<Pin<Box<Sleep>>>,
}

impl<S: AsyncRead> BoundedStream<S> {
    pub fn new(stream: S) -> BoundedStream<S> {
        BoundedStream { stream: stream.take(0), write_timeout: None }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for BoundedStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream.set_limit(MAX_READ_BYTES);
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for BoundedStream<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let write_result = Pin::new(self.stream.get_mut()).poll_write_vectored(context, slices);
        if write_result.is_ready() {
            self.write_timeout = None;
            return write_result;
        }
        let timeout = self.write_timeout.get_or_insert_with(|| Box::pin(sleep(WRITE_TIMEOUT)));
        timeout.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    /// Without vectored writes, hyper copies each response body into its own buffer.
    fn is_write_vectored(&self) -> bool {
        self.stream.get_ref().is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.stream.get_mut()).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.stream.get_mut()).poll_shutdown(context)
    }
}
