//! TCP connections through a Unix socket, by HTTP CONNECT. That is how an API server uses an egress proxy, and a Unix
//! socket also crosses from one network namespace to another.

use std::{io, path::Path, time::Duration};

use anyhow::{Context, ensure};
use tokio::{
    io::{
        AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, copy_bidirectional,
    },
    net::{UnixListener, UnixStream},
    task::JoinSet,
    time::sleep,
};
use wire::text::printable;

const MAX_HEAD_BYTES: u64 = 4096;
const MAX_REASON: usize = 500;
const MAX_CONNECTIONS: usize = 4096;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Duplex for S {}

pub(crate) type Connection = Box<dyn Duplex>;

/// Connects to `target`, a host and port, through the tunnel at `socket`.
pub(crate) async fn dial(socket: &Path, target: &str) -> anyhow::Result<Connection> {
    let mut stream = BufReader::new(UnixStream::connect(socket).await?);
    stream.write_all(format!("CONNECT {target} HTTP/1.1\r\n\r\n").as_bytes()).await?;
    let (code, reason) = read_head(&mut stream).await?;
    ensure!(code == "200", "{reason}");
    Ok(Box::new(stream))
}

/// Serves tunnels for ever. `open` connects to a target. Its error becomes the reason phrase, which Go's errors quote.
pub(crate) async fn serve<F>(listener: UnixListener, open: impl Fn(String) -> F + Clone + Send + 'static)
where
    F: Future<Output = anyhow::Result<Connection>> + Send,
{
    let relay = |(stream, _)| {
        let open = open.clone();
        async move {
            let mut stream = BufReader::new(stream);
            let (target, _) = read_head(&mut stream).await?;
            let mut peer = match open(target).await {
                Ok(peer) => peer,
                Err(error) => {
                    let reason = printable(format!("{error:#}").as_bytes(), MAX_REASON);
                    let refusal = format!("HTTP/1.1 502 {reason}\r\nContent-Length: 0\r\n\r\n");
                    return Ok(stream.write_all(refusal.as_bytes()).await?);
                }
            };
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            Ok(copy_bidirectional(&mut stream, &mut peer).await.map(drop)?)
        }
    };
    let listener = &listener;
    for_each_connection(move || listener.accept(), relay).await;
}

/// Handles each accepted connection in a task of its own. Dropping the future ends them all.
pub(crate) async fn for_each_connection<S, A, H>(accept: impl Fn() -> A, mut handle: impl FnMut(S) -> H)
where
    A: Future<Output = io::Result<S>>,
    H: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    let mut tasks = JoinSet::new();
    loop {
        tokio::select! {
            accepted = accept(), if tasks.len() < MAX_CONNECTIONS => match accepted {
                Ok(stream) => _ = tasks.spawn(handle(stream)),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            },
            // A connection's error is its peer's to report.
            Some(_) = tasks.join_next() => {}
        }
    }
}

/// Reads a request's or a response's head. Returns the second word of its first line, and the rest of that line.
async fn read_head(stream: &mut BufReader<UnixStream>) -> anyhow::Result<(String, String)> {
    let mut head = String::new();
    let mut limited = stream.take(MAX_HEAD_BYTES);
    while !head.ends_with("\r\n\r\n") {
        ensure!(limited.read_line(&mut head).await? > 0, "the connection was closed");
    }
    let mut words = head.lines().next().unwrap_or_default().splitn(3, ' ').skip(1);
    Ok((words.next().context("this is not HTTP")?.into(), words.next().unwrap_or_default().into()))
}
