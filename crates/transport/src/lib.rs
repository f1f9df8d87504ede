//! How shardgate reaches a server: TLS, proxies, pools of connections, and the credentials in kubeconfigs.
//!
//! The gate, the mover and rehearsals all connect through this crate. It also reads the small files that hold keys and
//! tokens (`files`, `secret`), and counts the memory and descriptors that connections take (`budget`, `descriptors`).

pub mod budget;
pub mod credential;
pub mod descriptors;
pub mod files;
pub mod http;
pub mod kube_client;
pub mod kubeconfig;
pub mod pool;
pub mod secret;
pub mod sync;
pub mod throttle;
