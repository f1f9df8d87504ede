//! A real HAProxy before replicas. It balances each request, not each connection, so that one client's list and
//! watch part ways. It never repeats a request that it has sent.

use tempfile::TempDir;
use tokio::process::Command;

use super::{
    fleet::Replica,
    http::Client,
    pki::SERVERS,
    process::{Background, free_port},
    until,
};

pub(crate) struct Haproxy {
    pub(crate) client: Client,
    _process: Background,
    _dir: TempDir,
}

impl Haproxy {
    pub(crate) async fn before(replicas: &[Replica]) -> Self {
        let (dir, port, pair) = (TempDir::new().unwrap(), free_port(), SERVERS.server());
        let mut config = format!(
            "global
               maxconn 500
               nbthread 1
             listen gate
               mode http
               bind 127.0.0.1:{port} ssl crt server.pem alpn h2,http/1.1
               balance roundrobin
               option redispatch 1
               option httpchk GET /readyz
               timeout connect 5s
               timeout check 5s
               timeout client 1h
               timeout server 1h
               default-server ssl ca-file ca.crt check check-ssl inter 500ms rise 1 fall 1\n"
        );
        for replica in replicas {
            let (address, admin) =
                (&replica.client.url["https://".len()..], replica.admin.url.rsplit(':').next());
            config += &format!("server {} {address} port {}\n", replica.name, admin.unwrap());
        }
        for (name, content) in
            [("cfg", config), ("ca.crt", SERVERS.pem()), ("server.pem", pair.certificate + &pair.key)]
        {
            std::fs::write(dir.path().join(name), content).unwrap();
        }
        let mut command = Command::new("haproxy");
        let _process =
            Background::start(command.current_dir(&dir).args(["-db", "-f", "cfg"]), dir.path().join("log"));
        let client = Client::new(&format!("https://127.0.0.1:{port}"));
        until("HAProxy", async || client.connect().await.is_ok()).await;
        Self { client, _process, _dir: dir }
    }
}
