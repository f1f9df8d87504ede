//! A TCP relay that a test can cut.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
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

/// A relay for plain HTTP that stops at a request which contains `part`, and keeps that connection silent from then on.
pub(crate) struct Trap {
    pub(crate) url: String,
    is_sprung: watch::Receiver<bool>,
    _task: AbortOnDropHandle<()>,
}

impl Trap {
    /// With `delivers`, the server gets that request, and only its answer is lost.
    pub(crate) async fn set(url: &str, part: &'static str, delivers: bool) -> Self {
        let far = url.trim_start_matches("http://").to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (spring, is_sprung) = watch::channel(false);
        let relay = async move |mut near: TcpStream| -> std::io::Result<()> {
            let mut far = TcpStream::connect(&far).await?;
            let (mut request, mut answer) = ([0; 4096], [0; 4096]);
            loop {
                tokio::select! {
                    read = near.read(&mut request) => {
                        let request = &request[..read?];
                        let is_caught = String::from_utf8_lossy(request).contains(part);
                        if delivers || !is_caught {
                            far.write_all(request).await?;
                        }
                        if is_caught {
                            spring.send_replace(true);
                            return near.read(&mut answer).await.map(drop);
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
        Self { url, is_sprung, _task: AbortOnDropHandle::new(task) }
    }

    pub(crate) async fn sprung(&mut self) {
        super::soon("the request", self.is_sprung.wait_for(|is_sprung| *is_sprung)).await.unwrap();
    }
}
