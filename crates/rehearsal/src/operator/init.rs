//! The first program in COMMAND's network namespace. It starts COMMAND, and relays connections in both directions.

use std::{
    ffi::OsString,
    net::SocketAddr,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Context;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream, UnixListener},
    process::Command,
    signal::unix::{SignalKind, signal},
};

use crate::{sandbox::connect, tunnel};

/// Serves a tunnel to COMMAND's ports at the socket `inward`, and passes connections to `forwarded` on to the host,
/// through the tunnel at `outward`. Returns COMMAND's exit status.
pub async fn run_in_pod(
    inward: &Path,
    outward: &Path,
    forwarded: &[SocketAddr],
    command: &[OsString],
) -> anyhow::Result<ExitCode> {
    // COMMAND gets the same signal, and needs its connections while it shuts down.
    let _termination = signal(SignalKind::terminate())?;
    let _ = std::fs::remove_file(inward);
    tokio::spawn(tunnel::serve(UnixListener::bind(inward)?, |target: String| async move {
        let address: SocketAddr = target.parse()?;
        connect(&address.ip().to_string(), address.port()).await
    }));
    for address in forwarded {
        // The error is ignored, because a namespace may lack IPv6.
        if let Ok(listener) = TcpListener::bind(address).await {
            tokio::spawn(forward(listener, *address, outward.into()));
        }
    }
    let (program, arguments) = command.split_first().context("there is no program to run")?;
    let status = Command::new(program).args(arguments).status().await;
    let status = status.with_context(|| format!("cannot start {}", program.display()))?;
    Ok(ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8))
}

async fn forward(listener: TcpListener, address: SocketAddr, outward: PathBuf) {
    let relay = |(mut stream, _): (TcpStream, _)| {
        let outward = outward.clone();
        async move {
            stream.set_nodelay(true)?;
            let mut host = tunnel::dial(&outward, &address.to_string()).await?;
            Ok(copy_bidirectional(&mut stream, &mut host).await.map(drop)?)
        }
    };
    let listener = &listener;
    tunnel::for_each_connection(move || listener.accept(), relay).await;
}
