//! Proxies that lead to loopback, whatever name they are asked for. So a made-up name is reachable only through one.

use std::sync::Arc;

use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsAcceptor;

use crate::support::pki::{SERVERS, provider};

/// Its URL, with the user and the password that it demands.
pub(super) async fn start(scheme: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("{scheme}://ann:p%40ss@{}", listener.local_addr().unwrap());
    let (chain, key) = SERVERS.server().der();
    let tls = rustls::ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap();
    let tls = TlsAcceptor::from(Arc::new(tls.with_no_client_auth().with_single_cert(chain, key).unwrap()));
    tokio::spawn(async move {
        while let Ok((tcp, _)) = listener.accept().await {
            let tls = tls.clone();
            tokio::spawn(async move {
                match scheme {
                    "https" => connect(tls.accept(tcp).await?).await,
                    "http" => connect(tcp).await,
                    _ => socks(tcp).await,
                }
            });
        }
    });
    url
}

async fn connect(client: impl AsyncRead + AsyncWrite + Unpin) -> std::io::Result<()> {
    let (mut client, mut head) = (BufReader::new(client), String::new());
    while client.read_line(&mut head).await? > 2 {}
    if !head.contains("Basic YW5uOnBAc3M=") {
        return client.write_all(b"HTTP/1.1 407 Who\r\n\r\n").await;
    }
    let port = head.split(' ').nth(1).unwrap().rsplit(':').next().unwrap().parse().unwrap();
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    relay(client, port).await
}

async fn socks(mut client: TcpStream) -> std::io::Result<()> {
    client.read_u8().await?;
    counted(&mut client).await?;
    // Ask for a password, and check it.
    client.write_all(&[5, 2]).await?;
    client.read_u8().await?;
    let is_right = [counted(&mut client).await?, counted(&mut client).await?] == [&b"ann"[..], b"p@ss"];
    client.write_all(&[1, (!is_right).into()]).await?;
    // A request to connect to a name.
    assert_eq!(client.read_u32().await?, 0x0501_0003);
    counted(&mut client).await?;
    let port = client.read_u16().await?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    relay(client, port).await
}

/// Reads a length, and then that many bytes.
async fn counted(client: &mut TcpStream) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn relay(mut client: impl AsyncRead + AsyncWrite + Unpin, port: u16) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}
