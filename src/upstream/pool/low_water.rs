//! Lets an HTTP/2 connection sleep through packets that the gate could not forward yet.
//!
//! A busy Go server writes the headers of many responses, each as a packet of its own, and then their bodies. The gate
//! forwards a small response only with its body, and waking for a packet costs more than reading it. So while bodies are
//! awaited, the socket's low-water mark (`SO_RCVLOWAT`) has the kernel wait for a part of their bytes.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::Context,
    time::Duration,
};

use nix::{libc, setsockopt_impl, sockopt_impl, sys::socket::setsockopt};
use tokio::{
    net::TcpStream,
    time::{Instant, Sleep, sleep},
};

/// How long a raised mark can hide bytes, such as a watch event behind a response whose body is late.
const MAX_WAIT: Duration = Duration::from_millis(2);
/// The socket's default, at which any byte wakes the reader.
const NO_MARK: usize = 1;
/// A lower mark would not pay for its two system calls.
const MIN_MARK: usize = 512;
/// A higher mark saves no more, and keeps bodies waiting that could be forwarded.
const MAX_MARK: usize = 16 << 10;

sockopt_impl!(ReceiveLowWater, SetOnly, libc::SOL_SOCKET, libc::SO_RCVLOWAT, usize);

/// The bytes of one connection's response bodies that the gate awaits before it forwards their headers.
#[derive(Clone, Default)]
pub(super) struct AwaitedBodies(Arc<AtomicUsize>);

impl AwaitedBodies {
    /// Counts a body until the result is dropped.
    pub(super) fn add(&self, bytes: usize) -> AwaitedBody {
        self.0.fetch_add(bytes, Relaxed);
        AwaitedBody { all: self.clone(), bytes }
    }
}

pub(super) struct AwaitedBody {
    all: AwaitedBodies,
    bytes: usize,
}

impl Drop for AwaitedBody {
    fn drop(&mut self) {
        self.all.0.fetch_sub(self.bytes, Relaxed);
    }
}

/// Sets the low-water mark of one socket.
pub(super) struct LowWater {
    bodies: AwaitedBodies,
    /// The bytes that have been read since the connection last waited.
    batch: usize,
    /// The awaited bytes that have missed a deadline. They are not waited for again, or each message would be delayed.
    overdue: usize,
    mark: usize,
    /// When a raised mark is lowered.
    deadline: Pin<Box<Sleep>>,
}

impl LowWater {
    pub(super) fn new(bodies: AwaitedBodies) -> Self {
        Self { bodies, batch: 0, overdue: 0, mark: NO_MARK, deadline: Box::pin(sleep(MAX_WAIT)) }
    }

    pub(super) fn note_read(&mut self, bytes: usize) {
        self.batch += bytes;
    }

    /// Call this each time that a read has to wait.
    pub(super) fn before_waiting(&mut self, socket: &TcpStream, cx: &mut Context<'_>) {
        if let batch @ 1.. = std::mem::take(&mut self.batch) {
            let awaited = self.bodies.0.load(Relaxed);
            self.overdue = self.overdue.min(awaited);
            // The bytes just read may be awaited bodies, so they are subtracted. The mark is only half of the rest, because
            // rustls may already hold a part of that, and early responses should not wait for the last.
            let mark = (awaited - self.overdue).saturating_sub(batch) / 2;
            if mark < MIN_MARK {
                return self.set(socket, NO_MARK);
            }
            self.set(socket, mark.min(MAX_MARK));
            self.deadline.as_mut().reset(Instant::now() + MAX_WAIT);
        }
        if self.mark != NO_MARK && self.deadline.as_mut().poll(cx).is_ready() {
            self.overdue = self.bodies.0.load(Relaxed);
            // The kernel then reports the bytes that it has been keeping back.
            self.set(socket, NO_MARK);
        }
    }

    fn set(&mut self, socket: &TcpStream, mark: usize) {
        if mark != self.mark && setsockopt(socket, ReceiveLowWater, &mark).is_ok() {
            self.mark = mark;
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::{io::Write, task::Waker};

    use futures_util::FutureExt;
    use tokio::{task::yield_now, time::advance};

    use super::*;

    /// Both ends of a connection. Its clock stands still.
    struct Link {
        server: std::net::TcpStream,
        socket: TcpStream,
        low_water: LowWater,
    }

    impl Link {
        fn new(bodies: &AwaitedBodies) -> Self {
            let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
            let socket = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (server, _) = listener.accept().unwrap();
            socket.set_nonblocking(true).and(server.set_nodelay(true)).unwrap();
            Self { server, socket: socket.try_into().unwrap(), low_water: LowWater::new(bodies.clone()) }
        }

        fn wait(&mut self) {
            self.low_water.before_waiting(&self.socket, &mut Context::from_waker(Waker::noop()));
        }

        /// Has the server write, and returns how many bytes the reader then wakes for.
        async fn wakes_for(&mut self, written: usize) -> usize {
            self.server.write_all(&vec![0; written]).unwrap();
            for _ in 0..20 {
                yield_now().await;
                if self.socket.readable().now_or_never().is_some() {
                    while let Ok(bytes) = self.socket.try_read(&mut [0; 4096]) {
                        self.low_water.note_read(bytes);
                    }
                    break;
                }
                std::thread::sleep(Duration::from_millis(5));
            }
            let read = self.low_water.batch;
            self.wait();
            read
        }
    }

    #[tokio::test(start_paused = true)]
    async fn headers_wake_nobody_while_a_body_is_awaited() {
        let bodies = AwaitedBodies::default();
        let mut link = Link::new(&bodies);
        assert_eq!([link.wakes_for(60).await, link.wakes_for(60).await], [60, 60]);
        let _body = bodies.add(2000);
        assert_eq!([link.wakes_for(60).await, link.wakes_for(60).await], [60, 0]);
        assert_eq!([link.wakes_for(2000).await, link.wakes_for(1).await], [2060, 1]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_late_body_hides_other_bytes_once_and_only_until_the_deadline() {
        let bodies = AwaitedBodies::default();
        let (mut link, body) = (Link::new(&bodies), bodies.add(9000));
        assert_eq!([link.wakes_for(60).await, link.wakes_for(100).await], [60, 0]);
        advance(2 * MAX_WAIT).await;
        link.wait();
        assert_eq!([link.wakes_for(0).await, link.wakes_for(1).await], [100, 1]);

        drop(body);
        assert_eq!(link.wakes_for(9000).await, 9000);
        let _next = bodies.add(2000);
        assert_eq!([link.wakes_for(60).await, link.wakes_for(60).await], [60, 0]);
    }
}
