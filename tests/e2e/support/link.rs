//! A TCP relay that a test can cut or slow down.

use std::{sync::Arc, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::{Mutex, mpsc, watch},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Line {
    Open,
    /// Closes every connection.
    Cut,
    /// Keeps the bytes until it opens again.
    Stalled,
}

/// What a link does to each connection.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shape {
    pub(crate) round_trip: Duration,
    /// 0 is no limit.
    pub(crate) bytes_per_second: u32,
}

pub(crate) struct Link {
    pub(crate) url: String,
    line: watch::Sender<Line>,
    _task: AbortOnDropHandle<()>,
}

impl Link {
    pub(crate) async fn to(url: &str) -> Self {
        Self::shaped(url, Shape::default()).await
    }

    pub(crate) async fn shaped(url: &str, shape: Shape) -> Self {
        let (scheme, far) = url.split_once("://").unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, far) = (format!("{scheme}://{}", listener.local_addr().unwrap()), far.to_owned());
        let (line, state) = watch::channel(Line::Open);
        let task = tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                tokio::spawn(relay(near, far.clone(), shape, state.clone()));
            }
        });
        Self { url, line, _task: AbortOnDropHandle::new(task) }
    }

    pub(crate) fn set(&self, line: Line) {
        self.line.send_replace(line);
    }
}

async fn relay(
    mut near: TcpStream,
    far: String,
    shape: Shape,
    mut state: watch::Receiver<Line>,
) -> std::io::Result<()> {
    let mut far = TcpStream::connect(far).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let (from_near, to_near) = near.split();
    let (from_far, to_far) = far.split();
    let mut copy = std::pin::pin!(async {
        tokio::try_join!(pump(from_near, to_far, shape), pump(from_far, to_near, shape))
    });
    loop {
        let line = *state.borrow_and_update();
        tokio::select! {
            biased;
            () = std::future::ready(()), if line == Line::Cut => return Ok(()),
            changed = state.changed() => changed.map_err(std::io::Error::other)?,
            copied = &mut copy, if line == Line::Open => return copied.map(drop),
        }
    }
}

async fn pump(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, shape: Shape) -> std::io::Result<()> {
    let (send, mut under_way) = mpsc::channel(4096);
    let read = async move {
        let mut buffer = vec![0; 64 << 10];
        while let count @ 1.. = from.read(&mut buffer).await? {
            let _ = send.send((Instant::now() + shape.round_trip / 2, buffer[..count].to_vec())).await;
            if shape.bytes_per_second > 0 {
                sleep(Duration::from_secs(count as u64) / shape.bytes_per_second).await;
            }
        }
        Ok(())
    };
    let write = async {
        while let Some((due, bytes)) = under_way.recv().await {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            to.write_all(&bytes).await?;
        }
        to.shutdown().await
    };
    tokio::try_join!(read, write).map(drop)
}

/// A relay for plain HTTP that stops at a request which contains `part`, and keeps that connection silent from then on.
pub(crate) struct Trap {
    pub(crate) url: String,
    is_sprung: watch::Receiver<bool>,
    caught: Arc<Mutex<Option<Caught>>>,
    _task: AbortOnDropHandle<()>,
}

/// The server's side of a connection, and the request that it has not got.
type Caught = (TcpStream, Vec<u8>);

#[derive(Clone, Copy, PartialEq)]
enum Catch {
    Answer,
    Request,
    /// Only the first such request. The client's side is closed.
    RequestForLater,
}

impl Trap {
    /// With `delivers`, the server gets that request, and only its answer is lost.
    pub(crate) async fn set(url: &str, part: &'static str, delivers: bool) -> Self {
        Self::catching(url, part, if delivers { Catch::Answer } else { Catch::Request }).await
    }

    /// Breaks the connection at the first such request, which the server gets only on `deliver`.
    pub(crate) async fn delaying(url: &str, part: &'static str) -> Self {
        Self::catching(url, part, Catch::RequestForLater).await
    }

    async fn catching(url: &str, part: &'static str, catch: Catch) -> Self {
        let far = url.trim_start_matches("http://").to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (spring, is_sprung) = watch::channel(false);
        let caught = Arc::new(Mutex::new(None));
        let keep = caught.clone();
        let relay = async move |mut near: TcpStream| -> std::io::Result<()> {
            let mut far = TcpStream::connect(&far).await?;
            near.set_nodelay(true).and(far.set_nodelay(true))?;
            let mut request = vec![0; 1 << 20];
            let mut answer = vec![0; 1 << 16];
            loop {
                tokio::select! {
                    read = near.read(&mut request) => {
                        let request = &request[..read?];
                        let is_spent = catch == Catch::RequestForLater && *spring.borrow();
                        let is_caught = !is_spent && String::from_utf8_lossy(request).contains(part);
                        if catch == Catch::Answer || !is_caught {
                            far.write_all(request).await?;
                        }
                        if is_caught {
                            spring.send_replace(true);
                            *keep.lock().await = Some((far, request.to_vec()));
                            if catch != Catch::RequestForLater {
                                let _ = near.read(&mut answer).await?;
                            }
                            return Ok(());
                        } else if request.is_empty() {
                            return Ok(());
                        }
                    }
                    read = far.read(&mut answer) => match read? {
                        0 => return Ok(()),
                        count => near.write_all(&answer[..count]).await?,
                    },
                }
            }
        };
        let task = tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let relay = relay.clone();
                tokio::spawn(async move { relay(near).await });
            }
        });
        Self { url, is_sprung, caught, _task: AbortOnDropHandle::new(task) }
    }

    pub(crate) async fn sprung(&mut self) {
        super::soon("the request", self.is_sprung.wait_for(|is_sprung| *is_sprung)).await.unwrap();
    }

    /// Returns once the server has answered, and has then been silent for a moment.
    pub(crate) async fn deliver(&self) {
        let (mut far, request) = self.caught.lock().await.take().unwrap();
        let mut answer = vec![0; 1 << 20];
        while far.try_read(&mut answer).is_ok_and(|count| count > 0) {}
        far.write_all(&request).await.unwrap();
        assert_ne!(far.read(&mut answer).await.unwrap(), 0);
        while let Ok(Ok(1..)) = tokio::time::timeout(Duration::from_millis(500), far.read(&mut answer)).await
        {
        }
    }
}
