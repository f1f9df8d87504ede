//! A TCP relay that a test can cut.

use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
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

pub(crate) struct Link {
    pub(crate) url: String,
    line: watch::Sender<Line>,
    _task: AbortOnDropHandle<()>,
}

impl Link {
    pub(crate) async fn to(url: &str) -> Self {
        let (scheme, far) = url.split_once("://").unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, far) = (format!("{scheme}://{}", listener.local_addr().unwrap()), far.to_owned());
        let (line, state) = watch::channel(Line::Open);
        let task = tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                tokio::spawn(relay(near, far.clone(), state.clone()));
            }
        });
        Self { url, line, _task: AbortOnDropHandle::new(task) }
    }

    pub(crate) fn set(&self, line: Line) {
        self.line.send_replace(line);
    }
}

async fn relay(mut near: TcpStream, far: String, mut state: watch::Receiver<Line>) -> std::io::Result<()> {
    let mut far = TcpStream::connect(far).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let mut copy = std::pin::pin!(tokio::io::copy_bidirectional(&mut near, &mut far));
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
